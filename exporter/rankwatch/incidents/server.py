"""``rankwatch incidents --serve``: a directory of incidents as web pages, with no job running."""

import logging
import socket
import ssl
from pathlib import Path

from aiohttp import web

from rankwatch import access, log
from rankwatch.incidents.reader import Scope
from rankwatch.incidents.routes import IncidentRoutes
from rankwatch.webui import runbook


def make_app(directory: Path, token_file: Path | None) -> web.Application:
    scope = Scope([directory], str(token_file) if token_file else None)
    routes, app = IncidentRoutes(lambda *_: scope), web.Application()
    routes.add_to(app.router)
    app.router.add_get("/", routes.list_page)
    app.router.add_get("/runbooks/{alert}", runbook.answer)
    app.router.add_get("/-/healthy", _liveness)
    return app


def serve(app: web.Application, listener: socket.socket, context: ssl.SSLContext | None) -> None:
    """Until SIGINT or SIGTERM."""
    logging.basicConfig(format=log.line("warning", "%(message)s"))
    access.log_no_bad_requests()
    web.run_app(
        app, sock=listener, ssl_context=context, shutdown_timeout=2, print=None, access_log=None
    )


async def _liveness(request: web.Request) -> web.Response:
    return web.Response(text="rankwatch is running\n")
