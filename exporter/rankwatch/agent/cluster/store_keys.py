"""Listing the keys of the job's TCPStore."""

import asyncio

import msgspec

from rankwatch.agent.cluster import roster, store
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.options import Address

_TIMEOUT = 2.0
_SHOWN = 100


class Key(msgspec.Struct, frozen=True):
    """``value`` is the start of it, with bytes that are no text escaped."""

    key: str
    size: int
    value: str


class Keys(msgspec.Struct, frozen=True):
    run: str
    total: int
    keys: list[Key]
    next_offset: int | None


async def list_keys(job: JobClient, prefix: str, offset: int, limit: int) -> Keys:
    address = roster.store_address(job.workers)
    if address is None:
        raise Unavailable("the job has no TCPStore, or has not reached its rendezvous")
    try:
        return await asyncio.wait_for(_read(job, address, prefix, offset, limit), _TIMEOUT)
    except (store.StoreError, asyncio.TimeoutError) as error:
        why = str(error) or f"no answer within {_TIMEOUT:g} s"
        raise Unavailable(f"the store at {Address(*address)} is gone ({why})") from None


async def _read(
    job: JobClient, address: tuple[str, int], prefix: str, offset: int, limit: int
) -> Keys:
    async with store.connect(*address) as client:
        count = await client.count()
        try:
            everything = await client.list_keys()
        except (OSError, EOFError):
            raise Unavailable(
                f"the store has {count} keys, but its torch is too old to list them"
            ) from None
        # torch's client adds a slash to each key, and so may a prefix.
        start = prefix.lstrip("/")
        matching = sorted(key for key in everything if _text(key).lstrip("/").startswith(start))
        page = []
        for key in matching[offset : offset + limit]:
            value = await client.get(key) or b""
            is_secret = key == roster.PREFIX + b"secret"
            shown = (
                "<hidden>" if is_secret else _text(value[:_SHOWN]) + "..." * (len(value) > _SHOWN)
            )
            page.append(Key(_text(key).removeprefix("/"), len(value), shown))
    more = offset + limit < len(matching)
    return Keys(job.run, len(matching), page, offset + limit if more else None)


def _text(data: bytes) -> str:
    text = data.decode(errors="backslashreplace")
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
