"""The table of routes."""

from aiohttp import web
from aiohttp.typedefs import Handler

from rankwatch.agent.host import Host
from rankwatch.agent.web import queries
from rankwatch.agent.web.admission import Admission
from rankwatch.agent.web.evidence import EvidenceRoutes
from rankwatch.agent.web.incidents import IncidentRoutes
from rankwatch.agent.web.open_routes import OpenRoutes
from rankwatch.agent.web.peers import PeerRoutes
from rankwatch.agent.web.status_page import StatusPage
from rankwatch.webui import runbook

_MAX_REQUEST = 16 << 20


def make_app(host: Host) -> web.Application:
    state, evidence, incidents = OpenRoutes(host), EvidenceRoutes(host), IncidentRoutes(host)
    status = StatusPage(host, incidents)
    routes: dict[str, Handler] = {
        "/metrics": state.metrics,
        "/health": state.health,
        "/diagnosis": state.diagnosis,
        "/trace": evidence.trace,
        "/stacks": evidence.stacks,
        "/wait-counters": evidence.wait_counters,
        "/profile": evidence.profile,
        "/store": evidence.store,
        "/sources": evidence.sources,
        "/doctor": evidence.doctor,
        "/-/healthy": state.liveness,
        "/": status.show,
    }

    @web.middleware
    async def explain_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
        error = request.match_info.http_exception
        if isinstance(error, web.HTTPNotFound):
            known = " ".join([*routes, "/incidents"])
            raise queries.not_found(f"there is no route {request.path!r}; routes: {known}")
        if isinstance(error, web.HTTPMethodNotAllowed):
            allowed = " or ".join(sorted(error.allowed_methods - {"HEAD"}))
            text = f"{request.path} answers {allowed}, not {request.method}\n"
            raise web.HTTPMethodNotAllowed(request.method, error.allowed_methods, text=text)
        return await handler(request)

    app = web.Application(client_max_size=_MAX_REQUEST)
    app.middlewares.extend([Admission(host).admit, explain_refusals])
    for path, handler in routes.items():
        app.router.add_get(path, handler)
    app.router.add_get("/live", status.live)
    app.router.add_post("/incidents", incidents.capture)
    incidents.add_to(app.router)
    app.router.add_get("/sources/{name}", evidence.sources)
    app.router.add_get("/runbooks/{alert}", runbook.answer)
    app.router.add_post("/peer/{verb}", PeerRoutes(host).answer)
    return app
