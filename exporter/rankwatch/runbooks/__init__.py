"""One runbook for each alert. Agents serve them, and ``rankwatch generate`` writes them out."""

import functools
from pathlib import Path


@functools.cache
def every() -> dict[str, str]:
    paths = sorted(Path(__file__).parent.glob("*.md"))
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}
