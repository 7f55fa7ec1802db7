"""Listing, downloading and asking for incidents."""

import asyncio
import os
import tempfile
from pathlib import Path
from typing import IO, Any

from aiohttp import web

from rankwatch.agent.host import Host
from rankwatch.agent.sinks.incidents import storage
from rankwatch.agent.web import access, queries
from rankwatch.agent.web.replies import PIECE, as_json
from rankwatch.options import default_incident_dir

_NO_SUCH = "there is no such incident or file; /incidents lists them"


class IncidentRoutes:
    def __init__(self, host: Host) -> None:
        self._host = host

    async def listing(self, request: web.Request) -> web.Response:
        run = queries.parse(request, more=()).run
        return as_json({"incidents": await described(self._host, run)})

    async def capture(self, request: web.Request) -> web.Response:
        if request.headers.get("Origin", f"//{request.host}").partition("//")[2] != request.host:
            raise web.HTTPForbidden(text="another site's page may not ask for an incident\n")
        found = queries.select(self._host, queries.parse(request, more=()))
        incident = await found.incidents.on_request()
        if incident.path is None:
            raise web.HTTPInsufficientStorage(text=f"{incident.problem}\n")
        if "text/html" in request.headers.get("Accept", ""):  # the status page's button
            raise web.HTTPSeeOther(f"{request.rel_url.with_path('/', keep_query=True)}#incidents")
        stored = await asyncio.to_thread(storage.look_up, incident.path.parent, incident.path.name)
        return as_json(stored and _describe(stored), 201)

    async def download(self, request: web.Request) -> web.StreamResponse:
        name, file = request.match_info["id"].removesuffix(".tar"), request.match_info.get("file")
        directories = _directories(self._host, queries.parse(request, more=()).run)
        found = await asyncio.to_thread(lambda: [storage.look_up(d, name) for d in directories])
        stored = next(filter(None, found), None)
        if stored is None or (file and file not in stored.files):
            raise queries.not_found(_NO_SUCH)
        if stored.manifest and stored.manifest.run in self._host.runs:
            access.require(request, self._host, stored.manifest.run)
        try:
            opened = await asyncio.to_thread(_open, stored, file)
        except FileNotFoundError:  # it has just made way for a newer one
            raise queries.not_found(_NO_SUCH) from None
        except OSError as error:
            text = f"cannot read {stored.path} ({error.strerror}); copy it from there\n"
            raise web.HTTPInsufficientStorage(text=text) from None
        with opened:
            return await _send(request, opened, file or f"{name}.tar")


def _open(stored: storage.Stored, file: str | None) -> IO[bytes]:
    if file:
        return open(os.open(stored.path / file, os.O_RDONLY | os.O_NOFOLLOW), "rb")
    archive = tempfile.SpooledTemporaryFile(4 << 20)  # noqa: SIM115
    storage.pack(stored, archive)
    return archive


async def _send(request: web.Request, file: IO[bytes], name: str) -> web.StreamResponse:
    """In chunks, since sendfile would hide a client that has stopped reading."""
    response = web.StreamResponse(headers={"Content-Disposition": f'attachment; filename="{name}"'})
    response.content_type = "application/octet-stream"
    response.content_length = file.seek(0, os.SEEK_END)
    file.seek(0)
    await response.prepare(request)
    while request.method == "GET" and (chunk := await asyncio.to_thread(file.read, 4 * PIECE)):
        await response.write(chunk)
    return response


async def described(host: Host, run: str | None) -> list[dict[str, Any]]:
    """Newest first. Without ``run``, those of earlier jobs too."""
    directories = _directories(host, run)
    stored = await asyncio.to_thread(lambda: [s for d in directories for s in storage.listing(d)])
    return [_describe(s) for s in stored if run is None or (s.manifest and s.manifest.run == run)]


def _directories(host: Host, run: str | None) -> list[Path]:
    current = [host.jobs[name].job.incident_dir for name in queries.intended_runs(host, run)]
    own = Path(host.defaults.incident_dir) if host.defaults.incident_dir else default_incident_dir()
    return list(dict.fromkeys(current or [*host.past_incident_dirs, own]))


def _describe(stored: storage.Stored) -> dict[str, Any]:
    known = ("run", "trigger", "created", "summary", "complete")
    return {
        "id": stored.path.name,
        **{name: getattr(stored.manifest, name, None) for name in known},
        "bytes": stored.size,
        "files": stored.files,
        "path": str(stored.path),
        "url": f"/incidents/{stored.path.name}",
    }
