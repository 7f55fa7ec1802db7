"""The routes that list and show incidents, for an agent and for ``rankwatch incidents --serve``."""

import asyncio
import contextlib
import datetime
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlencode

import msgspec
from aiohttp import web

from rankwatch import webui
from rankwatch.access import is_from_browser
from rankwatch.incidents import index, report, timeline
from rankwatch.incidents.folder import Folder
from rankwatch.incidents.reader import Reader, Scope, Shown
from rankwatch.records.incident import REPORT

PAGE_SIZE = 50
_FILTERS = ("run", "host", "origin")
_PARAMETERS = (*_FILTERS, "offset", "limit")
_MAX_LIMIT = 1000
_CHUNK = 1 << 18
_NO_SUCH = (
    "there is no such incident or file; /incidents lists them. Unless --incident-dir is shared, "
    "an incident is only on the host that saved it. The oldest are deleted beyond --incident-keep "
    "and --incident-bytes\n"
)


class IncidentRoutes:
    """Each checks for itself who asks, since every incident may have a token of its own."""

    def __init__(self, scope: Callable[[str | None, bool], Scope]) -> None:
        """``scope`` is given the run that a request names, and whether it asks for a list."""
        self._scope, self._index = scope, index.Index()
        self._rendering = asyncio.Lock()

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_get("/incidents", self.listing)
        router.add_get("/incidents/{id}", self.download)
        router.add_get("/incidents/{id}/{file}", self.download)

    async def newest(self, request: web.Request, run: str | None, limit: int) -> Shown:
        """Those that the client may read. It is never refused."""
        reader = Reader(request, self._scope(run, True))
        return await asyncio.to_thread(reader.page, self._index, index.Filter(run), 0, limit)

    async def listing(self, request: web.Request) -> web.Response:
        if is_from_browser(request):
            return await self.list_page(request)
        wanted, offset, limit = _query(request)
        shown = await self._page(request, wanted, offset, limit)
        _refuse_unknown(request, _PARAMETERS)
        listed = await asyncio.to_thread(lambda: list(map(describe, shown.entries)))
        more = {
            name: getattr(shown, name) for name in ("total", "next_offset", "locked", "warnings")
        }
        body = msgspec.json.encode({"incidents": listed, **more}) + b"\n"
        return web.Response(body=body, content_type="application/json")

    async def list_page(self, request: web.Request) -> web.Response:
        wanted, offset, limit = _query(request)
        shown = await self._page(request, wanted, offset, limit or PAGE_SIZE)

        def link(**changed: object) -> str:
            query = vars(wanted) | {"offset": offset, "limit": limit} | changed
            return f"./incidents?{urlencode({k: v for k, v in query.items() if v})}".rstrip("?")

        text = await asyncio.to_thread(
            webui.render,
            "list.html",
            __package__,
            shown=shown,
            wanted=wanted,
            offset=offset,
            limit=limit or PAGE_SIZE,
            link=link,
            origins=index.ORIGINS,
            saved_at=timeline.saved_at,
            now=datetime.datetime.now(datetime.timezone.utc),
        )
        return _html(text.encode(errors="replace"))

    async def download(self, request: web.Request) -> web.StreamResponse:
        asked, file = request.match_info["id"], request.match_info.get("file")
        name, run = asked.removesuffix(".tar"), request.query.get("run")
        path = await asyncio.to_thread(Reader(request, self._scope(run, False)).find, name, run)
        if not (is_from_browser(request) or file == REPORT):
            _refuse_unknown(request, ["run"])
        if path is None:
            raise web.HTTPNotFound(text=_NO_SUCH)
        if file is None and asked == name and is_from_browser(request):
            raise web.HTTPSeeOther(f"./{name}/{REPORT}")
        try:
            if file == REPORT:  # never the stored one, whose owner could have put a script into it
                async with self._rendering:
                    return _html(await asyncio.to_thread(report.render, path, is_served=True))
            opened = await asyncio.to_thread(_open, path, file)
        except FileNotFoundError:
            raise web.HTTPNotFound(text=_NO_SUCH) from None
        except OSError as error:
            text = f"cannot read {name} ({error.strerror}); copy it from its directory\n"
            raise web.HTTPInsufficientStorage(text=text) from None
        with opened:
            return await _send(request, opened, file or f"{name}.tar")

    async def _page(
        self, request: web.Request, wanted: index.Filter, offset: int, limit: int | None
    ) -> Shown:
        reader = Reader(request, self._scope(wanted.run, True))
        shown = await asyncio.to_thread(reader.page, self._index, wanted, offset, limit)
        reader.check(shown, wanted.run, signs_in="login" in request.query)
        return shown


def describe(entry: index.Entry) -> dict[str, Any]:
    """It blocks."""
    sizes: dict[str, int] = {}
    with contextlib.suppress(OSError), Folder(entry.path) as folder:
        sizes = folder.sizes()
    url = f"/incidents/{entry.id}"
    more = {"bytes": sum(sizes.values()), "files": list(sizes), "url": url}
    return msgspec.structs.asdict(entry) | more | {"report_url": f"{url}/{REPORT}"}


def _query(request: web.Request) -> tuple[index.Filter, int, int | None]:
    """An empty value is no filter, since a form sends those."""
    for name in _PARAMETERS:
        if len(request.query.getall(name, ())) > 1:
            raise _bad(f"{name} is given more than once; give one value")
    try:
        wanted = index.Filter(*(request.query.get(name) or None for name in _FILTERS))
    except ValueError as error:
        raise _bad(str(error)) from None
    return (
        wanted,
        _number(request, "offset", 0, 10**9) or 0,
        _number(request, "limit", 1, _MAX_LIMIT),
    )


def _refuse_unknown(request: web.Request, known: Sequence[str]) -> None:
    """Only for programs, since a chat tool adds a parameter of its own to a person's link."""
    if unknown := [n for n in request.query if n not in known and not n.startswith("utm_")]:
        raise _bad(f"unknown parameter {unknown[0]!r}: {request.path} takes {', '.join(known)}")


def _number(request: web.Request, name: str, low: int, high: int) -> int | None:
    if not (text := request.query.get(name)):
        return None
    if not (re.fullmatch(r"[0-9]{1,10}", text) and low <= int(text) <= high):
        raise _bad(f"{name} must be a whole number from {low} to {high}, not {text!r}")
    return int(text)


def _bad(why: str) -> web.HTTPBadRequest:
    return web.HTTPBadRequest(text=why + "\n")


def _html(body: bytes) -> web.Response:
    return web.Response(body=body, content_type="text/html", charset="utf-8", headers=webui.HEADERS)


def _open(path: Path, file: str | None) -> IO[bytes]:
    with Folder(path) as folder:
        if file is None:
            archive = tempfile.SpooledTemporaryFile(4 << 20)  # noqa: SIM115
            folder.pack(path.name, archive)
            return archive
        if file not in folder.sizes():
            raise FileNotFoundError
        return folder.open(file)


async def _send(request: web.Request, file: IO[bytes], name: str) -> web.StreamResponse:
    """In chunks, since sendfile would hide a client that has stopped reading."""
    response = web.StreamResponse(headers={"X-Content-Type-Options": "nosniff"})
    if is_from_browser(request) and name.endswith((".txt", ".json")):  # a phone opens no download
        response.content_type, response.charset = "text/plain", "utf-8"
    else:
        response.content_type = "application/octet-stream"
        plain = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
        response.headers["Content-Disposition"] = f'attachment; filename="{plain}"'
    response.content_length = file.seek(0, os.SEEK_END)
    file.seek(0)
    await response.prepare(request)
    while request.method == "GET" and (chunk := await asyncio.to_thread(file.read, _CHUNK)):
        await response.write(chunk)
    return response
