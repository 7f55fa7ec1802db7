"""The generated tables of the docs: ``python -m rankwatch.mixin.reference`` rewrites them."""

import re
from collections.abc import Sequence
from pathlib import Path

from rankwatch import catalogue, options
from rankwatch.diagnosis.causes import Cause

_RUNBOOK = "exporter/rankwatch/runbooks/TorchRankCulprit.md"


def contents(root: Path) -> dict[Path, str]:
    """Each file with its tables brought up to date. A table is found by its heading row."""
    found: dict[Path, str] = {}
    for name, heading, rows in _tables():
        start = _row(heading)
        before, _, rest = (found.get(root / name) or (root / name).read_text()).partition(start)
        if not rest:
            raise ValueError(f"{name} must have a table that starts with {start}")
        body = "".join(map(_row, [["---"] * len(heading), *rows]))
        found[root / name] = before + start + body + re.sub(r"\A(\|.*\n)+", "", rest)
    return found


def _tables() -> list[tuple[str, list[str], Sequence[Sequence[str]]]]:
    metrics = [
        (f"`{m}`", m.kind, " ".join(f"`{label}`" for label in m.labels), m.help)
        for m in catalogue.METRICS
    ]
    states = [(f"`{s.value}`", meaning) for s, meaning in catalogue.STATE_MEANINGS.items()]
    reasons = [(f"`{r.value}`", meaning) for r, meaning in catalogue.REASON_MEANINGS.items()]
    flags = [(_usage(n, o), o.default, f"{o.help} {o.docs}") for n, o in options.OPTIONS.items()]
    causes = [(f"`{cause.value}`", cause.info.meaning, cause.info.advice) for cause in Cause]
    return [
        ("docs/metrics.md", ["metric", "type", "labels", "meaning"], metrics),
        ("docs/metrics.md", ["`state`", "meaning"], states),
        ("docs/metrics.md", ["`reason`", "meaning"], reasons),
        ("docs/running.md", ["option", "default", "meaning"], flags),
        ("docs/diagnosis.md", ["cause", "meaning"], [row[:2] for row in causes]),
        (_RUNBOOK, ["cause", "it means", "what to do"], [row for row in causes if row[2]]),
    ]


def _usage(name: str, option: options.Option) -> str:
    flag = options.flag(name)
    return f"`{flag} {option.metavar}`" if option.metavar else f"`{flag}`, `--no-{flag[2:]}`"


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.strip().replace("|", r"\|") for cell in cells) + " |\n"


if __name__ == "__main__":
    for path, text in contents(Path()).items():
        path.write_text(text)
