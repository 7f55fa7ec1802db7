"""What a script's own source says about a line in its stack. These block, so use threads."""

import ast
import contextlib
import functools
import os
import re
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from rankwatch.proc import Process
from rankwatch.records.replies import Location

_MAX_BYTES = 2 << 20
_MAX_DEPTH_OF_SLEEP = 3
_ENDLESS = re.compile(r"(itertools\.)?(count|cycle|repeat)\(")
_CLOCK = re.compile(r"(time\.)?(time|monotonic|perf_counter)\(\)")
_LEAVES = re.compile(r"\braise\b|exit\(|abort\(|destroy_process_group")
# Some releases of Python 3.11 and 3.12 raise SystemError when two threads parse at once.
_ONE_PARSE_AT_A_TIME = threading.Lock()


class SourceFiles:
    def __init__(self, process: Process | None) -> None:
        self._process = process

    def line(self, where: Location) -> str:
        """Empty if it cannot be read."""
        number = where[2] or 0
        return "".join(self._text(where[1]).split("\n")[number - 1 : number]).strip()

    def polling_loop(self, stack: Sequence[Location]) -> str | None:
        """The source of the loop in which the stack sleeps, unless that counts towards an end."""
        if not stack or "sleep(" not in self.line(stack[0]):
            return None
        for where in stack[:_MAX_DEPTH_OF_SLEEP]:
            if loops := [n for n in self._around(where) if isinstance(n, ast.For | ast.While)]:
                return None if _counts_to_an_end(loops[-1]) else ast.unparse(loops[-1])
        return None

    def raises_again(self, where: Location) -> bool | None:
        """Whether an exception that is handled at this line goes on. None if it may."""
        blocks = [node for node in self._around(where) if isinstance(node, ast.ExceptHandler)]
        if not blocks or isinstance(blocks[-1].body[-1], ast.Raise):
            return True
        return None if _LEAVES.search(ast.unparse(blocks[-1])) else False

    def _around(self, where: Location) -> list[ast.AST]:
        """The statements that hold the line, outermost first."""
        with (
            _ONE_PARSE_AT_A_TIME,
            contextlib.suppress(SyntaxError, ValueError, RecursionError),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            nodes = ast.walk(ast.parse(self._text(where[1])))
            statements = (node for node in nodes if isinstance(node, ast.stmt | ast.ExceptHandler))
            return [n for n in statements if n.lineno <= (where[2] or 0) <= (n.end_lineno or 0)]
        return []

    def _text(self, name: str) -> str:
        for path in [self._process.path_to(name), name] if self._process else [name]:
            with contextlib.suppress(OSError, ValueError):
                if name.endswith(".py") and os.path.isfile(path):
                    found = os.stat(path)
                    return _read(_File(path, (found.st_dev, found.st_ino, found.st_mtime_ns)))
        return ""


def _counts_to_an_end(loop: ast.For | ast.While) -> bool:
    """A loop that can leave early, or whose condition asks something, is waiting for an answer."""
    if any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop)):
        return False
    if isinstance(loop, ast.For):
        return not _ENDLESS.match(ast.unparse(loop.iter))
    match loop.test:
        case ast.Compare(left=left, ops=[ast.Lt() | ast.LtE()]):
            return "(" not in _CLOCK.sub("", ast.unparse(left))
    return False


@dataclass(frozen=True)
class _File:
    """Each worker reaches it by a path of its own, and one copy does for all."""

    path: str = field(compare=False)
    version: tuple[int, int, int]


@functools.lru_cache(maxsize=4)
def _read(source: _File) -> str:
    with open(source.path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(_MAX_BYTES)
