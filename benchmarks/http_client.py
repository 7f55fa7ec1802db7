"""The agent's own HTTP client beside aiohttp's, making the calls of a large job's diagnosis."""

import asyncio
import functools
import statistics
import time

import aiohttp

from benchmarks.figure import Figure
from rankwatch.agent.transport.exchange import exchange
from rankwatch.options import parse_address

CALLS, AT_ONCE, ROUNDS = 2000, 32, 7
PATH, HEADERS, BODY = "/-/healthy", {"Host": "localhost", "Authorization": "Bearer key"}, b"x" * 40
TIMEOUT = 10


async def microseconds(call):
    """The CPU time of this process alone, so the server's share does not count."""

    async def caller():
        for _ in range(CALLS // AT_ONCE):
            assert await asyncio.wait_for(call(), TIMEOUT) == 200

    began = time.process_time()
    await asyncio.gather(*(caller() for _ in range(AT_ONCE)))
    return 1e6 * (time.process_time() - began) / (CALLS // AT_ONCE * AT_ONCE)


async def compare(address):
    loop = asyncio.get_running_loop()
    connect = functools.partial(loop.create_connection, host=address.host, port=address.port)

    async def ours():
        status, _ = await exchange(connect, "GET", PATH, HEADERS, BODY)
        return status

    # At its cheapest: one session, no cookies and no timer. Each host gets a new connection.
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(force_close=True, limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
    ) as session:

        async def theirs():
            async with session.get(f"http://{address}{PATH}", headers=HEADERS, data=BODY) as reply:
                await reply.read()
                return reply.status

        rounds = [(await microseconds(ours), await microseconds(theirs)) for _ in range(ROUNDS)]
    return map(statistics.median, zip(*rounds, strict=True))


def run(site):
    site.agent()
    ours, theirs = asyncio.run(compare(parse_address(site.address)))
    what = "CPU time of one call to another agent"
    yield Figure(what, ours, "µs", 0.8 * theirs, ("aiohttp's client", theirs))
