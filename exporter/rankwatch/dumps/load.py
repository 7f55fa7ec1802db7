"""From paths to snapshots."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from rankwatch.dumps import Unusable, leftovers, limits, naming, reading
from rankwatch.dumps.sources import Source
from rankwatch.ranks import in_words
from rankwatch.records.durations import Durations
from rankwatch.records.snapshot import Snapshot, Track
from rankwatch.records.timeline import Span


class NoDump(Unusable):
    def __init__(self, warnings: list[str]) -> None:
        why = "; ".join(warnings[:3]) or "name the folder or the files that torch wrote"
        super().__init__(f"found no usable Flight Recorder dump: {why}")
        self.warnings = warnings


@dataclass(frozen=True)
class Loaded:
    snapshots: list[Snapshot]
    warnings: list[str]
    example: tuple[int, str]
    """A rank and the name of its file."""
    spans: Mapping[int, Sequence[Span]] = field(default_factory=dict)
    size: int = 0
    """The size of the records that were taken from the files, in bytes."""
    durations: Mapping[int, Durations] = field(default_factory=dict)

    def name_the_missing(self, ranks: Sequence[int]) -> list[str]:
        if not ranks:
            return []
        rank, name = self.example
        head, found, tail = PurePath(name).name.rpartition(str(rank))
        has_own_file = found and not head.endswith(" (rank ")  # as a rank in a reply has not
        like = f", such as {re.sub('0+$', '', head)}{ranks[0]}{tail}" if has_own_file else ""
        return [f"there is no usable dump of {in_words(ranks)}{like}"]


def load(
    sources: Iterable[Source],
    advance: Callable[[], None] = lambda: None,
    *,
    with_spans: bool = False,
    is_one_run: bool = False,
) -> Loaded:
    files, warnings = [], []
    for name, result in reading.read_all(sources, with_spans=with_spans):
        advance()
        if isinstance(result, str):
            warnings.append(f"{name} is left out: {result}")
        else:
            files.append(result)
    size = sum(file.size for file in files)
    with limits.in_proportion_to(size, "telling the files' ranks"):
        by_rank = naming.assign(files, warnings)
        by_rank = by_rank if is_one_run else leftovers.leave_out(by_rank, warnings)
    if not by_rank:
        raise NoDump(warnings)
    folders = {rank: PurePath(found[0].name).parent for rank, found in by_rank.items()}
    several = len(set(folders.values())) > 1
    snapshots = [
        _snapshot(rank, found, _host(folders[rank]) if several else None)
        for rank, found in by_rank.items()
    ]
    spans = {rank: [span for file in own for span in file.spans] for rank, own in by_rank.items()}
    timed = {rank: file.timed for rank, own in by_rank.items() for file in own if file.timed}
    example = min(by_rank), by_rank[min(by_rank)][0].name
    return Loaded(snapshots, warnings, example, spans, size, timed)


def _host(folder: PurePath) -> str | None:
    return None if re.fullmatch(r"(rank[_-]?)?\d*", folder.name) else folder.name


def _snapshot(rank: int, files: list[reading.File], host: str | None) -> Snapshot:
    tracks: dict[str, Track] = {}
    for file in files:
        # A group with two backends has two sequences, which must not be matched as one.
        is_second = len(files) > 1 and any(
            t.backend == "gloo" for t in file.recording.tracks.values()
        )
        tracks |= {name + ":gloo" * is_second: t for name, t in file.recording.tracks.items()}
    newest = max(files, key=lambda file: file.recording.newest_ns)
    is_cut = any(file.recording.is_cut for file in files)
    return Snapshot(rank, tracks, newest.recording.last_call, host, blind=is_cut)
