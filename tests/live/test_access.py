"""Who gets which routes."""

import asyncio
import re
import socket

import aiohttp
import pytest
from aiohttp import web

from rankwatch.agent.host import Host
from rankwatch.agent.scheduling import Clock
from rankwatch.agent.web.app import make_app
from rankwatch.agent.web.connections import Connections
from rankwatch.options import Address
from rankwatch.records.journal import Settings
from rankwatch.runtime import AgentDir
from tests.harness import needs

OPEN = ["/", "/live", "/metrics", "/-/healthy", "/health"]
GUARDED = ["/trace", "/stacks", "/wait-counters", "/store", "/sources", "/incidents", "/doctor"]


def from_elsewhere(tmp_path, path, settings, headers=None):
    """Over a Unix socket the client has no loopback address, and nothing leaves the machine."""

    async def ask():
        runner = web.AppRunner(make_app(Host(AgentDir(tmp_path, Address()), settings, Clock())))
        await runner.setup()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(tmp_path / "s"))
        listener.listen()
        serving = asyncio.create_task(Connections(runner.server, None).serve(listener))
        connector = aiohttp.UnixConnector(str(tmp_path / "s"))
        try:
            async with aiohttp.ClientSession(connector=connector) as session:
                reply = await session.get(f"http://localhost{path}", headers=headers)
                return reply.status, await reply.text()
        finally:
            serving.cancel()
            await runner.cleanup()

    return asyncio.run(ask())


@pytest.mark.parametrize("path", OPEN)
def test_anyone_gets_what_is_in_memory(tmp_path, path):
    assert from_elsewhere(tmp_path, path, Settings())[0] == 200


@pytest.mark.parametrize("path", GUARDED)
def test_a_stranger_is_told_how_to_get_in(tmp_path, path):
    status, text = from_elsewhere(tmp_path, path, Settings(), {"X-Forwarded-For": "127.0.0.1"})
    assert status == 403
    assert all(way in text for way in ("--token-file", "ssh", "kubectl exec"))


def test_the_token_admits_a_stranger(tmp_path):
    (tmp_path / "token").write_text("sesame\n")
    settings = Settings(token_file=str(tmp_path / "token"))
    assert from_elsewhere(tmp_path, "/trace", settings, {"Authorization": "Bearer sesame"}) == (
        404,
        "no worker has reported to this agent yet\n",
    )


def test_once_a_token_is_set_loopback_needs_it_too(site):
    token = site.directory / "token"
    token.write_text("sesame\n")
    site.puppets(1, f"--token-file={token}")
    assert [site.get(path).status for path in OPEN] == [200] * len(OPEN)
    for path in GUARDED:
        assert site.get(path).status == 401
        assert site.get(path, {"Authorization": "Bearer sesam"}).status == 401
        is_lacking = path == "/store" and needs.torch_release() < (2, 10)
        status = site.get(path, {"Authorization": "Bearer sesame"}).status
        assert status == (503 if is_lacking else 200)
    token.write_text("rotated")
    assert site.get("/stacks", {"Authorization": "Bearer sesame"}).status == 401
    assert site.get("/stacks", {"Authorization": "Bearer rotated"}).status == 200
    token.unlink()
    assert site.get("/stacks", {"Authorization": "Bearer "}).status == 401


def test_a_foreign_host_header_on_loopback_is_refused(site):
    site.agent()
    assert site.get("/stacks", {"Host": "rebound.example"}).status == 403
    assert site.get("/stacks", {"Host": "localhost:1"}).status == 404


def protected_routes(tmp_path):
    """Read the routes from the app, so that a new one is covered unless it is exempted here."""

    async def table():
        return make_app(Host(AgentDir(tmp_path, Address()), Settings(), Clock())).router.routes()

    public = {*OPEN, "/diagnosis", "/runbooks/{alert}"}
    found = [(route.method, route.resource.canonical) for route in asyncio.run(table())]
    assert {*public, *GUARDED} < {path for _, path in found}
    return [(method, re.sub(r"{\w+}", "x", path)) for method, path in found if path not in public]


def test_every_route_that_is_not_public_refuses_strangers(site, other_site):
    (site.directory / "token").write_text("sesame")
    site.agent(f"--token-file={site.directory / 'token'}")
    other_site.agent()
    wrong = ["", "Bearer", "Bearer sesam", "Bearer sésame", "sesame", "Basic !", "Basic é"]
    for method, route in protected_routes(site.directory):
        is_for_peers = route.startswith("/peer/")
        for path in (route, f"{route}?run=other"):
            for offered in wrong:
                status = site.get(path, {"Authorization": offered}, method).status
                assert status == (403 if is_for_peers else 401), (method, path, offered)
            for name in ("rebound.example", "localhost.example", "127.0.0.1.example:80"):
                assert other_site.get(path, {"Host": name}, method).status == 403, (method, path)
        status = site.get(route, {"Authorization": "Bearer sesame"}, method).status
        assert status in ((403,) if is_for_peers else (200, 404)), (method, route)


def test_no_path_leaves_the_incident_directory(site):
    name, linked = (f"20260101T000000Z-llm-request-{end}" for end in ("aaaaaa", "bbbbbb"))
    (site.incidents / name).mkdir(parents=True)
    (site.incidents / name / "rank_0").write_text("inside")
    (site.directory / "secret").write_text("outside")
    (site.incidents / name / "link").symlink_to(site.directory / "secret")
    (site.incidents / linked).symlink_to(site.directory)
    site.agent()
    assert site.get(f"/incidents/{name}/rank_0").text == "inside"
    archive = site.get(f"/incidents/{name}").body
    assert b"inside" in archive
    assert b"outside" not in archive
    absolute = str(site.directory / "secret").replace("/", "%2f")
    for path in (
        *("../secret", "%2e%2e/secret", "..%2fsecret", "%252e%252e/secret", absolute, "%00"),
        *(f"{name}/{file}" for file in ("link", "..%2f..%2fsecret", absolute, "rank_0%00")),
        *(linked, f"{linked}/secret", f"{name}%2f..%2f../secret"),
    ):
        assert site.get(f"/incidents/{path}").status == 404, path
