"""Calling the job's other agents."""

from __future__ import annotations

import asyncio
from typing import TypeVar

import aiohttp
import msgspec

from rankwatch.agent.channels import Unavailable

_T = TypeVar("_T")
_MOST_CONNECTIONS = 512


class Caller:
    """One for the whole agent. Each call has its own connection, so an idle job holds none."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    async def call(self, url: str, key: str, body: object, reply: type[_T], patience: float) -> _T:
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=_MOST_CONNECTIONS, force_close=True)
            self._session = aiohttp.ClientSession(connector=connector)
        try:
            async with self._session.post(
                url,
                data=msgspec.msgpack.encode(body),
                headers={"Authorization": f"Bearer {key}"},
                timeout=aiohttp.ClientTimeout(total=patience),
                allow_redirects=False,
            ) as response:
                data = await response.read()
            if response.status != 200:
                text = data[:200].decode(errors="replace").strip()
                raise Unavailable(f"answered {response.status}: {text}")
            return msgspec.msgpack.decode(data, type=reply)
        except asyncio.TimeoutError:
            raise Unavailable(f"gave no answer within {patience:g} s") from None
        except (OSError, aiohttp.ClientError, ValueError, msgspec.MsgspecError) as error:
            why = getattr(error, "strerror", None) or error
            raise Unavailable(f"does not answer ({why})") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()
