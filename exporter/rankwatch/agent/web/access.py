"""Who may use the routes that read from a worker: which tokens the access rule asks for."""

from aiohttp import web

from rankwatch import access
from rankwatch.agent.host import Host
from rankwatch.agent.web import queries


def require(request: web.Request, host: Host, run: str | None) -> None:
    """Raise a refusal that says how to get in, unless the client may go on."""
    if not is_allowed(request, host, run):
        raise refusal(request, host, run)


def refusal(request: web.Request, host: Host, run: str | None) -> web.HTTPException:
    return access.refusal(request, needs_token=has_token(host, run))


def is_allowed(request: web.Request, host: Host, run: str | None) -> bool:
    return access.is_allowed(request, token_files(host, run))


def has_token(host: Host, run: str | None) -> bool:
    return bool(token_files(host, run))


def token_files(host: Host, run: str | None) -> set[str]:
    """The agent's own token, and that of the job which the request is about."""
    if run is not None and (ended := host.ended.find(run)):
        return {*filter(None, [host.defaults.token_file]), *ended.token_files}
    # A request for a run that is not here needs the tokens of the runs that are.
    runs = queries.intended_runs(host, run) or list(host.runs)
    settings = [worker.info.settings for name in runs for worker in host.runs[name].values()]
    settings = settings or [launcher.settings for launcher in host.discovery.launchers.values()]
    return {found.token_file for found in [host.defaults, *settings] if found.token_file}
