"""The agent's own HTTP client, against a server on loopback that says what the test wants."""

import asyncio
import functools

import pytest

from rankwatch.agent.transport.exchange import exchange


async def answered_with(*pieces):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\nhello")
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        port, loop = server.sockets[0].getsockname()[1], asyncio.get_running_loop()
        connect = functools.partial(loop.create_connection, host="127.0.0.1", port=port)
        return await exchange(connect, "POST", "/peer/ask", {"Host": "here"}, b"hello")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (b"HTTP/1.1 200 OK\r\ncontent-LENGTH: 4\r\n\r\n\r\n\r\n", (200, b"\r\n\r\n")),
        (b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n", (403, b"")),
        (b"HTTP/1.0 200 OK\r\nX-Content-Length: 1\r\n\r\nto the end", (200, b"to the end")),
    ],
)
def test_a_reply_is_read_however_it_is_cut_up(reply, expected):
    assert asyncio.run(answered_with(reply)) == expected
    assert asyncio.run(answered_with(*(bytes([byte]) for byte in reply))) == expected


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (b"", "closed before"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nshort", "closed before"),
        (b"SSH-2.0\r\n\r\n", "not HTTP"),
        (b"HTTP/1.1 200 OK\r\n" + b"x" * 70_000, "not HTTP"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 99999999999\r\n\r\n", "over 512 MB"),
    ],
    ids=["nothing", "cut short", "another protocol", "endless head", "huge"],
)
def test_anything_else_is_an_error_that_says_why(reply, why):
    with pytest.raises(ConnectionError, match=why):
        asyncio.run(answered_with(reply))
