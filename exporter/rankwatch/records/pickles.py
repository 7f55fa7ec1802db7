"""Unpickling plain data.

A pickle that names no global runs no code. But a few bytes of one can still ask for gigabytes, or
use as a key a tuple whose hash overflows the C stack or takes for ever.
"""

import io
import pickle
import re
from typing import Any, NoReturn

# The opcodes that torch and Python write for plain data, except those that ``_sanitize`` checks.
# An index into the memo is below 2**22, since the unpickler makes room for all below it.
_HARMLESS = re.compile(
    rb"(?:[hqK\x80].|[](}aesuN\x88\x89\x94)]|r..[\x00-\x3f]\x00|M..|[jJ]....|G.{8}"
    + b"".join(rb"|\x8a\x%02x.{%d}" % (size, size) for size in range(9))
    + rb"){0,4096}",
    re.DOTALL,
)
_TUPLES = {pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3}
_LENGTH_BYTES = {pickle.SHORT_BINUNICODE: 1, pickle.BINUNICODE: 4}
_FRAME_BYTES = 9


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and dumps hold only data")


class _TuplesAsLists(_PlainUnpickler):
    def persistent_load(self, pid: Any) -> list[object]:
        return list(pid)


def load_confined(data: bytes) -> Any:
    """Unpickle in a child process whose time and memory are limited, and which may crash."""
    # Without a buffer to peek into, the unpickler calls read() for each opcode.
    return _PlainUnpickler(io.BufferedReader(io.BytesIO(data), 1 << 20)).load()


def load(data: bytes) -> Any:
    """Unpickle in the agent, which must survive any input. Tuples come back as lists."""
    return _TuplesAsLists(io.BufferedReader(io.BytesIO(_sanitize(data)), 1 << 16)).load()


def _sanitize(data: bytes) -> bytes:
    """Refuse what plain data does not need, and have each tuple replaced as soon as it is made."""
    pieces, copied, at = [], 0, 0
    while True:
        while (found := _HARMLESS.match(data, at)) and found.end() > at:
            at = found.end()
        opcode = data[at : at + 1]
        if opcode in _TUPLES:
            pieces += [data[copied : at + 1], pickle.BINPERSID]
            copied = at = at + 1
        elif width := _LENGTH_BYTES.get(opcode):
            start = at + 1 + width
            at = start + int.from_bytes(data[at + 1 : start], "little")
            if at <= len(data):
                data[start:at].decode()  # pickle lets lone surrogates through, and JSON does not
        elif opcode == pickle.FRAME:  # frames are optional, and their lengths would now be wrong
            pieces.append(data[copied:at])
            copied = at = at + _FRAME_BYTES
        elif opcode in (pickle.STOP, pickle.GLOBAL, pickle.STACK_GLOBAL):  # the unpickler ends here
            return b"".join([*pieces, data[copied:]])
        elif at + _FRAME_BYTES >= len(data) and not data.endswith(pickle.STOP):
            raise EOFError
        else:
            raise pickle.UnpicklingError(f"at byte {at} it is damaged, or more than plain data")
