"""What a script's own source says about a line in its stack. These block, so use threads."""

import ast
import contextlib
import functools
import os
import re
import warnings

from rankwatch.proc import Process
from rankwatch.records.replies import Location

_MAX_BYTES = 2 << 20
_LEAVES = re.compile(r"\braise\b|exit\(|abort\(|destroy_process_group")


class SourceFiles:
    def __init__(self, process: Process | None) -> None:
        self._process = process

    def line(self, where: Location) -> str:
        """Empty if it cannot be read."""
        number = where[2] or 0
        return "".join(self._text(where[1]).split("\n")[number - 1 : number]).strip()

    def is_polling(self, where: Location) -> bool:
        """Whether the line sleeps in a ``while`` loop that counts towards no end."""
        if "sleep(" not in self.line(where):
            return False
        loops = [node for node in self._around(where) if isinstance(node, ast.For | ast.While)]
        if not loops or not isinstance(loops[-1], ast.While):
            return False
        return not any(isinstance(n, ast.Lt | ast.LtE) for n in ast.walk(loops[-1].test))

    def raises_again(self, where: Location) -> bool | None:
        """Whether an exception that is handled at this line goes on. None if it may."""
        blocks = [node for node in self._around(where) if isinstance(node, ast.ExceptHandler)]
        if not blocks or isinstance(blocks[-1].body[-1], ast.Raise):
            return True
        return None if _LEAVES.search(ast.unparse(blocks[-1])) else False

    def _around(self, where: Location) -> list[ast.AST]:
        """The statements that hold the line, outermost first."""
        with (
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
                    return _read(path, os.stat(path).st_mtime_ns)
        return ""


@functools.lru_cache(maxsize=8)
def _read(path: str, version: int) -> str:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(_MAX_BYTES)
