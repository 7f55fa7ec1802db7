"""The incidents that this agent serves, and asking for a new one."""

import asyncio
from pathlib import Path

from aiohttp import web

from rankwatch.access import is_from_browser
from rankwatch.agent.host import Host
from rankwatch.agent.web import access, queries
from rankwatch.agent.web.replies import as_json
from rankwatch.incidents import index, routes
from rankwatch.incidents.reader import Scope
from rankwatch.options import default_incident_dir


class IncidentRoutes(routes.IncidentRoutes):
    def __init__(self, host: Host) -> None:
        super().__init__(self._scope_of)
        self._host = host

    async def capture(self, request: web.Request) -> web.Response:
        if _is_from_another_site(request):
            raise web.HTTPForbidden(text="another site's page may not ask for an incident\n")
        found = queries.select(self._host, queries.parse(request, more=()))
        incident = await found.incidents.on_request()
        if (path := incident.path) is None:
            raise web.HTTPInsufficientStorage(text=f"{incident.problem}\n")
        if is_from_browser(request):  # the status page's button, without JavaScript
            query = f"?{request.rel_url.raw_query_string}".rstrip("?")
            raise web.HTTPSeeOther(f"./{query}#incidents")
        return as_json(await asyncio.to_thread(_described, path), 201)

    def _scope_of(self, run: str | None, is_list: bool) -> Scope:
        """A list is of the running jobs' directories. A link may be to any job's that was here."""
        host = self._host
        current = [host.jobs[name].job.incident_dir for name in queries.intended_runs(host, run)]
        own = Path(host.defaults.incident_dir or default_incident_dir())
        directories = current if current and is_list else [*host.past_incident_dirs, own]
        runs = (None, *host.runs, *host.ended.jobs)
        tokens = {name: access.token_files(host, name) for name in runs}
        return Scope(list(dict.fromkeys(directories)), host.defaults.token_file, tokens)


def _is_from_another_site(request: web.Request) -> bool:
    """A proxy may replace ``Host``. Another site's page can set neither of the other headers."""
    headers = request.headers
    if "X-Requested-With" in headers or headers.get("Sec-Fetch-Site") == "same-origin":
        return False
    return headers.get("Origin", f"//{request.host}").partition("//")[2] != request.host


def _described(path: Path) -> object:
    try:
        return routes.describe(index.look_up(str(path)).entry)
    except OSError:  # it has already made way for another
        return None
