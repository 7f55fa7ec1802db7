"""The status page's cells, one for each rank."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch.agent.web.live_status import LiveStatus
from rankwatch.ranks import to_ranges
from rankwatch.webui.wait_graph import ranks_of

_MAX_CELLS, _MAX_NUMBERED = 20_000, 256
_NO_DATA = "unknown"
# The worst comes first.
_MEANINGS = {
    "failed": "",
    "frozen": "stopped, or asleep in the kernel",
    "gil": "a thread holds its GIL",
    _NO_DATA: "no data",
    "idle": "neither waits nor communicates",
    "stuck": "has waited for others past the threshold",
    "waiting": "for others",
    "initializing": "",
    "exited": "",
    "running": "",
}
_WORST_FIRST = list(_MEANINGS)


class Cell(NamedTuple):
    rank: int
    """The one that it opens."""
    hint: str
    state: str
    is_named: bool


@dataclass(frozen=True)
class Grid:
    cells: list[Cell]
    is_dense: bool
    legend: list[tuple[str, int, str]]
    """Each state, with how many ranks have it and what it means."""
    role: str | None
    """What the verdict takes the outlined ranks for."""


def of(status: LiveStatus) -> Grid:
    verdict = status.verdict
    roles = {
        "culprit": [found.rank for found in verdict.culprits],
        "suspect": [found.rank for found in verdict.suspects],
        "straggler": [found.rank for found in verdict.stragglers],
    }
    role, named = next(((k, set(ranks)) for k, ranks in roles.items() if ranks), (None, set()))
    known = status.states
    states = [known[rank].value if rank in known else _NO_DATA for rank in range(status.size)]
    # A rank's own state is "running" until the threshold, and unknown if its host was not asked.
    for rank in ranks_of(",".join(wait.waiters for wait in verdict.waits)):
        if rank < status.size and states[rank] in ("running", _NO_DATA):
            states[rank] = "waiting"
    per_cell = -(-status.size // _MAX_CELLS) or 1
    cells = []
    for first in range(0, status.size, per_cell):  # a cell of several ranks shows the worst
        ranks = range(first, min(first + per_cell, status.size))
        worst = min(ranks, key=lambda n: (n not in named, _WORST_FIRST.index(states[n])))
        where = f" on {status.hosts[worst]}" if worst in status.hosts else ""
        among = f", the worst of {to_ranges(ranks)}" if ranks[1:] else ""
        hint = f"rank {worst}{where}: {states[worst]}{among}"
        cells.append(Cell(worst, hint, states[worst], worst in named))
    counts = Counter(states)
    meanings = _MEANINGS | ({_NO_DATA: "on other hosts"} if status.is_partial else {})
    legend = [(state, counts[state], meanings[state]) for state in _WORST_FIRST if counts[state]]
    return Grid(cells, len(cells) > _MAX_NUMBERED, legend, role)
