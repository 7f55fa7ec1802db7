import asyncio
import socket
from unittest import mock

import pytest
from aiohttp.test_utils import make_mocked_request

from rankwatch.agent.host import Host
from rankwatch.agent.web.open_routes import OpenRoutes
from rankwatch.options import Address
from rankwatch.records.journal import Settings
from rankwatch.runtime import AgentDir
from tests.harness.client import PROMETHEUS


@pytest.mark.parametrize("waits_for_the_reply", [True, False])
def test_a_scrape_that_was_given_up_does_not_count_as_seen(tmp_path, waits_for_the_reply):
    async def is_counted():
        host = Host(AgentDir(tmp_path, Address()), Settings(), lambda: 0.0)
        transport = mock.Mock(get_extra_info={"socket": ours, "peername": ("::1", 1)}.get)
        request = make_mocked_request("GET", "/metrics", PROMETHEUS, transport=transport)
        await OpenRoutes(host).metrics(request)
        return host.scrapers.is_monitored(0.0)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        if not waits_for_the_reply:
            theirs.close()
        assert asyncio.run(is_counted()) == waits_for_the_reply
