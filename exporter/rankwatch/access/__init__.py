"""The access rule of the agent and of the incidents' server: a token, or else this host's user."""

import base64
import contextlib
import functools
import hmac
import logging
import os
import socket
from collections.abc import Collection
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.http import HttpProcessingError

from rankwatch.access.socket_owner import owner
from rankwatch.options import is_loopback, read_token

_FROM_ELSEWHERE = (
    "This route answers only on its own host, or to the holder of the token. "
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


def is_allowed(request: web.Request, token_files: Collection[str]) -> bool:
    if token_files:
        return any(matches(path, bearer(request)) for path in token_files)
    return is_local(request)


def refusal(
    request: web.Request, *, needs_token: bool, to_other_user: str = _OTHER_USER
) -> web.HTTPException:
    """It says how to get in."""
    if needs_token:
        challenge = 'Basic realm="rankwatch token"' if is_from_browser(request) else "Bearer"
        return web.HTTPUnauthorized(text=_NEEDS_TOKEN, headers={"WWW-Authenticate": challenge})
    if is_loopback(request.remote or "") and _is_another_user(request):
        return web.HTTPForbidden(text=to_other_user.format(os.geteuid()))
    return web.HTTPForbidden(text=_FROM_ELSEWHERE)


def is_from_browser(request: web.Request) -> bool:
    return "text/html" in request.headers.get("Accept", "")


def is_local(request: web.Request) -> bool:
    is_here = is_loopback(request.remote or "") and _names_this_host(request)
    return is_here and not _is_another_user(request)


def bearer(request: web.Request) -> str:
    scheme, _, offered = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":  # a browser can send it only as a password
        with contextlib.suppress(ValueError):
            return base64.b64decode(offered).decode().partition(":")[2]
    return offered.strip() if scheme.lower() == "bearer" else ""


def matches(token_file: str, offered: str) -> bool:
    """The file is read each time: a rotated secret works at once, and a lost one admits nobody."""
    if not offered:
        return False
    try:
        token = read_token(Path(token_file))
    except ValueError as error:
        _warn_once(f"refusing requests: --token-file {token_file}: {error}")
        return False
    return hmac.compare_digest(token.encode(), offered.encode(errors="replace"))


def log_no_bad_requests() -> None:
    """Or any client could fill the disk with them."""

    def is_our_fault(record: logging.LogRecord) -> bool:
        error = record.exc_info and record.exc_info[1]
        return not isinstance(error, HttpProcessingError | ConnectionError)

    logging.getLogger("aiohttp.server").addFilter(is_our_fault)


@functools.lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    logging.getLogger("rankwatch").warning("%s", message)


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
