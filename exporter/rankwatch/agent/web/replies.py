"""The shapes that replies share."""

import math
from collections.abc import Collection

import msgspec
from aiohttp import web

from rankwatch.ranks import to_ranges

PIECE = 1 << 16
_MAX_HEADER = 4000


def as_json(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value) + b"\n"
    return web.Response(body=body, status=status, content_type="application/json")


def too_many(why: str, wait: float = 2) -> web.HTTPTooManyRequests:
    seconds = str(math.ceil(wait))
    text = f"{why}; try again in {seconds} s\n"
    return web.HTTPTooManyRequests(text=text, headers={"Retry-After": seconds})


def download(data: bytes, name: str, no_data: Collection[int] = ()) -> web.Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    if no_data:
        headers["X-Rankwatch-No-Data"] = to_ranges(no_data)[:_MAX_HEADER]
    return web.Response(body=data, content_type="application/octet-stream", headers=headers)
