"""``rankwatch incidents --serve``: a directory of incidents as web pages, with no job running."""

import logging
import socket
import ssl
from pathlib import Path

from aiohttp import web

from rankwatch import access, log, pages, runbooks
from rankwatch.incidents.reader import Scope
from rankwatch.incidents.routes import IncidentRoutes
from rankwatch.pages import runbook


def make_app(directory: Path, token_file: Path | None) -> web.Application:
    scope = Scope([directory], str(token_file) if token_file else None)
    routes, app = IncidentRoutes(lambda *_: scope), web.Application()
    routes.add_to(app.router)
    app.router.add_get("/", routes.list_page)
    app.router.add_get("/runbooks/{alert}", _runbook)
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


async def _runbook(request: web.Request) -> web.Response:
    name = request.match_info["alert"].removesuffix(".md")
    if name not in runbooks.every():
        raise web.HTTPNotFound(
            text=f"there is no such runbook; there are: {', '.join(runbooks.every())}\n"
        )
    return web.Response(text=runbook.page(name), content_type="text/html", headers=pages.HEADERS)
