"""The script's own debug sources.

Each call gets a thread of its own, because a slow one on the probe's would look like a held GIL.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable

from rankwatch.options import SOURCE_NAME
from rankwatch.probe import service
from rankwatch.probe.secrets import hide

_MAX_SOURCES = 32
_MAX_BYTES = 1 << 20
_POLL_TIMEOUT = 0.2

_functions: dict[str, Callable[[], object]] = {}
_calls: dict[str, _Call] = {}


class _Call:
    def __init__(self, function: Callable[[], object]) -> None:
        self.done = threading.Event()
        self.reply: service.Reply = {}, {}
        service.start_thread(lambda: self._run(function))

    def _run(self, function: Callable[[], object]) -> None:
        try:
            # A number that JSON lacks, such as a loss of NaN, is written as its name.
            plain = json.loads(json.dumps(function(), default=repr), parse_constant=str)
            data = hide(json.dumps(plain, ensure_ascii=False)).encode(errors="replace")
            if len(data) > _MAX_BYTES:
                raise ValueError(f"it returned more than {_MAX_BYTES >> 20} MB")
            self.reply = {}, {"value": data}
        except BaseException as error:
            self.reply = {"error": hide(f"it raised {type(error).__name__}: {error}")[:500]}, {}
        self.done.set()


def register(name: str, function: Callable[[], object]) -> None:
    if not (isinstance(name, str) and SOURCE_NAME.fullmatch(name) and callable(function)):
        raise ValueError("expected a name of letters, digits, _ and -, and a function")
    if name not in _functions and len(_functions) >= _MAX_SOURCES:
        raise ValueError(f"expected at most {_MAX_SOURCES} sources")
    _functions[name] = function


def names() -> list[str]:
    return list(_functions)


def read(name: str, *, is_new: bool) -> service.Reply:
    """A reply without parts means that it is still running: ask again."""
    if name not in _functions:
        return {"error": f"it has registered no source {name!r}"}, {}
    if name not in _calls or (is_new and _calls[name].done.is_set()):
        _calls[name] = _Call(_functions[name])
    return _calls[name].reply if _calls[name].done.wait(_POLL_TIMEOUT) else ({}, {})
