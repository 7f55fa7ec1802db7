"""Who may use the routes that read from a worker."""

import base64
import contextlib
import hmac
import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from rankwatch.agent import logs
from rankwatch.agent.host import Host
from rankwatch.agent.web import queries
from rankwatch.agent.web.socket_owner import owner
from rankwatch.options import is_loopback, read_token

_FROM_ELSEWHERE = (
    "This route answers only on the worker's own host, or to the holder of the token. "
    "Run the same request against localhost through `ssh` or `kubectl exec`, or start rankwatch "
    "with --token-file and send the header `Authorization: Bearer <token>`.\n"
)
_OTHER_USER = (
    "This agent and its jobs belong to another user of this host (uid {}). For a job of your own, "
    "give it another port with --listen. For theirs, run the request as that user, which for a "
    "container means through `docker exec` or `kubectl exec`, or have them "
    "start rankwatch with --token-file.\n"
)
_NEEDS_TOKEN = (
    "This route needs the job's token, also on localhost. Send the header "
    "`Authorization: Bearer <token>`. The token is in the file given as --token-file, which you "
    "can read through `ssh` or `kubectl exec`.\n"
)


def require(request: web.Request, host: Host, run: str | None) -> None:
    """Raise a refusal that says how to get in, unless the client may go on."""
    if not is_allowed(request, host, run):
        raise refusal(request, host, run)


def refusal(request: web.Request, host: Host, run: str | None) -> web.HTTPException:
    if _token_files(host, run):
        in_browser = "text/html" in request.headers.get("Accept", "")
        challenge = 'Basic realm="rankwatch token"' if in_browser else "Bearer"
        return web.HTTPUnauthorized(text=_NEEDS_TOKEN, headers={"WWW-Authenticate": challenge})
    if is_loopback(request.remote or "") and _is_another_user(request):
        return web.HTTPForbidden(text=_OTHER_USER.format(os.geteuid()))
    return web.HTTPForbidden(text=_FROM_ELSEWHERE)


def is_allowed(request: web.Request, host: Host, run: str | None) -> bool:
    if token_files := _token_files(host, run):
        return any(_matches(path, bearer(request)) for path in token_files)
    is_local = is_loopback(request.remote or "") and _names_this_host(request)
    return is_local and not _is_another_user(request)


def has_token(host: Host, run: str | None) -> bool:
    return bool(_token_files(host, run))


def bearer(request: web.Request) -> str:
    scheme, _, offered = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":  # a browser can send it only as a password
        with contextlib.suppress(ValueError):
            return base64.b64decode(offered).decode().partition(":")[2]
    return offered.strip() if scheme.lower() == "bearer" else ""


def _token_files(host: Host, run: str | None) -> set[str]:
    """The agent's own token, and that of the job which the request is about."""
    # A request for a run that is not here needs the tokens of the runs that are.
    runs = queries.intended_runs(host, run) or list(host.runs)
    settings = [worker.info.settings for name in runs for worker in host.runs[name].values()]
    settings = settings or [launcher.settings for launcher in host.discovery.launchers.values()]
    return {found.token_file for found in [host.defaults, *settings] if found.token_file}


def _matches(token_file: str, offered: str) -> bool:
    """The file is read each time: a rotated secret works at once, and a lost one admits nobody."""
    if not offered:
        return False
    try:
        token = read_token(Path(token_file))
    except ValueError as error:
        logs.warn_once(f"refusing requests: --token-file {token_file}: {error}")
        return False
    return hmac.compare_digest(token.encode(), offered.encode(errors="replace"))


def _is_another_user(request: web.Request) -> bool:
    """Another user whose own job found the port taken must not get this job's stacks."""
    client, server = request.get_extra_info("peername"), request.get_extra_info("sockname")
    if not client or not server:  # it has hung up
        return True
    return owner(client[:2], server[:2]) not in (None, 0, os.geteuid())


def _names_this_host(request: web.Request) -> bool:
    """Any site in a local browser, or a local proxy, connects from loopback under another name."""
    try:
        name = urlsplit("//" + request.headers.get("Host", "localhost")).hostname or ""
    except ValueError:
        return False
    return is_loopback(name) or name in ("0.0.0.0", "::", socket.gethostname().lower())
