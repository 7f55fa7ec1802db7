"""The shapes that replies share."""

import math
from collections.abc import AsyncIterator, Collection, Mapping

import msgspec
from aiohttp import web

from rankwatch.ranks import to_ranges

PIECE = 1 << 16
_MAX_HEADER, _MAX_IN_NAME = 4000, 30


class InParts(web.StreamResponse):
    """A reply that is too large to hold, so each part is made once the last has been sent.

    ``held`` is the size of what the parts are made from.
    """

    def __init__(self, parts: AsyncIterator[bytes], held: int, headers: Mapping[str, str]) -> None:
        super().__init__(headers=headers)
        self.parts, self.held = parts, held


def as_json(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value) + b"\n"
    return web.Response(body=body, status=status, content_type="application/json")


def too_many(why: str, wait: float = 2) -> web.HTTPTooManyRequests:
    seconds = str(math.ceil(wait))
    text = f"{why}; try again in {seconds} s\n"
    return web.HTTPTooManyRequests(text=text, headers={"Retry-After": seconds})


def download(data: bytes, name: str, no_data: Collection[int] = ()) -> web.Response:
    return web.Response(body=data, headers=download_headers(name, no_data))


def download_headers(name: str, no_data: Collection[int]) -> dict[str, str]:
    """A browser shows no header, so the file's name also says which ranks it lacks."""
    headers = {"Content-Type": "application/octet-stream"}
    if no_data:
        listed = headers["X-Rankwatch-No-Data"] = to_ranges(no_data)[:_MAX_HEADER]
        which = f"rank-{listed}" if len(listed) <= _MAX_IN_NAME else f"{len(no_data)}-ranks"
        name = name.replace(".", f"-without-{which.replace(',', '+')}.", 1)
    return headers | {"Content-Disposition": f'attachment; filename="{name}"'}
