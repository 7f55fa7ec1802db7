"""Who may use the routes that read from a worker."""

from __future__ import annotations

import hmac
import socket
from collections.abc import Collection
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from rankwatch.agent import logs
from rankwatch.options import is_loopback, read_token

_FROM_ELSEWHERE = (
    "This route answers only on the worker's own host, or to the holder of the token. "
    "Run the same request against localhost through `ssh` or `kubectl exec`, or start rankwatch "
    "with --token-file and send the header `Authorization: Bearer <token>`.\n"
)
_NEEDS_TOKEN = (
    "This route needs the job's token, also on localhost. Send the header "
    "`Authorization: Bearer <token>`. The token is in the file given as --token-file, which you "
    "can read through `ssh` or `kubectl exec`.\n"
)


def require(request: web.Request, token_files: Collection[str]) -> None:
    """Raise a refusal that says how to get in, unless the client may go on."""
    if token_files:
        scheme, _, offered = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not any(_matches(f, offered.strip()) for f in token_files):
            raise web.HTTPUnauthorized(text=_NEEDS_TOKEN, headers={"WWW-Authenticate": "Bearer"})
    elif not is_loopback(request.remote or "") or not _names_this_host(request):
        raise web.HTTPForbidden(text=_FROM_ELSEWHERE)


def _matches(token_file: str, offered: str) -> bool:
    """The file is read each time: a rotated secret works at once, and a lost one admits nobody."""
    try:
        token = read_token(Path(token_file))
    except ValueError as error:
        logs.warn_once(f"refusing requests: --token-file {token_file}: {error}")
        return False
    return hmac.compare_digest(token.encode(), offered.encode(errors="replace"))


def _names_this_host(request: web.Request) -> bool:
    """A web page in a local browser, or a local proxy, also connects from loopback."""
    try:
        name = urlsplit("//" + request.headers.get("Host", "localhost")).hostname or ""
    except ValueError:
        return False
    return is_loopback(name) or name in ("0.0.0.0", "::", socket.gethostname().lower())
