"""Who gets which routes."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from rankwatch.agent.clock import Clock
from rankwatch.agent.host import Host
from rankwatch.agent.web.app import make_app
from rankwatch.options import Address
from rankwatch.records.journal import Settings
from rankwatch.runtime import Place

OPEN = ["/", "/metrics", "/-/healthy", "/health"]
GUARDED = ["/trace", "/stacks", "/wait-counters", "/store", "/sources", "/incidents", "/doctor"]


def from_elsewhere(tmp_path, path, settings, headers=None):
    """Over a Unix socket the client has no loopback address, and nothing leaves the machine."""

    async def ask():
        runner = web.AppRunner(make_app(Host(Place(tmp_path, Address()), settings, Clock())))
        await runner.setup()
        await web.UnixSite(runner, str(tmp_path / "s")).start()
        connector = aiohttp.UnixConnector(str(tmp_path / "s"))
        try:
            async with aiohttp.ClientSession(connector=connector) as session:
                reply = await session.get(f"http://localhost{path}", headers=headers)
                return reply.status, await reply.text()
        finally:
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
        assert site.get(path, {"Authorization": "Bearer sesame"}).status == 200
    token.write_text("rotated")
    assert site.get("/stacks", {"Authorization": "Bearer sesame"}).status == 401
    assert site.get("/stacks", {"Authorization": "Bearer rotated"}).status == 200
    token.unlink()
    assert site.get("/stacks", {"Authorization": "Bearer "}).status == 401


def test_a_foreign_host_header_on_loopback_is_refused(site):
    site.agent()
    assert site.get("/stacks", {"Host": "rebound.example"}).status == 403
    assert site.get("/stacks", {"Host": "localhost:1"}).status == 404
