"""Telling the dumps of one run from those that another run left behind.

torch overwrites dumps in place, so a rank that writes none leaves its last run's file. Nothing in
a dump names its run, so this goes by when its operations took place.
"""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rankwatch.dumps.reading import File
from rankwatch.records.bounds import count_members

# In nanoseconds: how far hosts' clocks differ, usually and at worst.
_USUAL_SKEW, _WORST_SKEW = 2 * 10**9, 600 * 10**9
# A rank can come early to a collective or two. It cannot finish this many long before its peers.
_IN_STEP = 3
_NAMED = 3


@dataclass
class _Period:
    """Files whose times follow each other without a gap."""

    start: int
    end: int
    files: list[tuple[int, File]] = field(default_factory=list)

    @property
    def world_size(self) -> int | None:
        worlds = (file.recording.tracks.get("0") for _, file in self.files)
        return next((count_members(track.spans) for track in worlds if track and track.spans), None)


def leave_out(by_rank: Mapping[int, Sequence[File]], warnings: list[str]) -> dict[int, list[File]]:
    """An agent's traces are never left over, since it takes them all at once."""
    files = [(rank, file) for rank, own in by_rank.items() for file in own]
    dated = [(rank, file) for rank, file in files if file.times and file.stated_rank is None]
    # Where half of the files stand against the other half, a small gap is more likely a clock.
    found = _find(dated, _USUAL_SKEW, ties=False) or _find(dated, _WORST_SKEW, ties=True)
    left_out = {file.name for file, _ in found}
    if found:
        warnings.append(_warning(found))
    kept = {rank: [f for f in own if f.name not in left_out] for rank, own in by_rank.items()}
    return {rank: own for rank, own in kept.items() if own}


def _find(files: Sequence[tuple[int, File]], skew: int, *, ties: bool) -> list[tuple[File, int]]:
    """Each file of another run, with how much earlier it is. Later is negative."""
    periods, ranks = _periods(files, skew), len({rank for rank, _ in files})
    runs = (
        period
        for period in reversed(periods)
        if 2 * len({rank for rank, _ in period.files}) + ties > (period.world_size or ranks)
    )
    if (run := next(runs, None)) is None:
        return []
    own = [file for _, file in run.files]
    # If the run's own files do not all overlap, that shows how far its clocks differ.
    skew += max(max(file.times[0] for file in own) - min(file.times[-1] for file in own), 0)
    in_step, size = set().union(*map(_groups_in_step, own)), run.world_size
    reaches_its_start = not any(file.has_lost_entries for file in own)
    found = []
    for rank, file in (pair for period in periods if period is not run for pair in period.files):
        gap = run.start - file.times[-1] if file.times[-1] < run.start else run.end - file.times[0]
        # A culprit's entries can end before the oldest that the others' rings still hold.
        if abs(gap) > skew and (
            in_step & _groups_in_step(file)
            or (size and rank >= size)
            or (reaches_its_start and abs(gap) > _WORST_SKEW)
        ):
            found.append((file, gap))
    return found


def _periods(files: Sequence[tuple[int, File]], skew: int) -> list[_Period]:
    periods: list[_Period] = []
    for rank, file in sorted(files, key=lambda pair: pair[1].times):
        if not periods or file.times[0] > periods[-1].end + skew:
            periods.append(_Period(file.times[0], file.times[-1]))
        periods[-1].end = max(periods[-1].end, file.times[-1])
        periods[-1].files.append((rank, file))
    return periods


def _groups_in_step(file: File) -> set[str]:
    return {name for name, t in file.recording.tracks.items() if len(t.finished) >= _IN_STEP}


def _warning(found: Sequence[tuple[File, int]]) -> str:
    names = ", ".join(file.name for file, _ in found[:_NAMED])
    more = f" and {len(found) - _NAMED} more" if len(found) > _NAMED else ""
    gap = found[0][1]
    apart = datetime.timedelta(seconds=abs(gap) // 10**9)
    when = (
        f"ends {apart} before the others begin"
        if gap > 0
        else f"begins {apart} after the others end"
    )
    subject = "is left out, as a dump of another run: it" if len(found) == 1 else (
        "are left out, as dumps of another run: the first"
    )  # fmt: skip
    return f"{names}{more} {subject} {when}. If only a host's clock is wrong, add --one-run"
