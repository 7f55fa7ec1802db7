"""Which rank wrote which file. torch does not put that into a dump."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from rankwatch import ranks
from rankwatch.dumps.reading import File

_SUFFIXES = re.compile(r"(\.(gz|bz2|xz|json|pkl|pickle|bin|dump))+$", re.IGNORECASE)
_NAMED = re.compile(r"(?<!local)(?<!local[_-])(?<!node[_-])rank[_=.-]?(\d{1,7})(?!\d)", re.I)
_RENAME = "name it rank_<global rank>"


def assign(files: Sequence[File], warnings: list[str]) -> dict[int, list[File]]:
    """Each rank's files. A rank has several when it has several backends."""
    from_names = _from_names(files, warnings)
    by_rank = defaultdict(list)
    for file in files:
        possible = _possible(file)
        rank = from_names.get(file.name) if file.stated_rank is None else file.stated_rank
        if possible is not None and rank not in possible:
            if len(possible) != 1:
                says = "has no rank in its name" if rank is None else f"cannot be rank {rank}'s"
                warnings.append(
                    f"{file.name} {says}, and its rank is ambiguous: by its groups it is one of "
                    f"{ranks.in_words(possible)}; {_RENAME}"
                )
                continue
            if rank is not None:
                warnings.append(f"{file.name} is rank {min(possible)}'s, going by its groups")
            rank = min(possible)
        if rank is None:
            warnings.append(f"the rank of {file.name} is ambiguous, so it is left out; {_RENAME}")
        else:
            by_rank[rank].append(file)
    chosen = {rank: _choose(rank, found, warnings) for rank, found in sorted(by_rank.items())}
    return {rank: found for rank, found in chosen.items() if found}


def _from_names(files: Sequence[File], warnings: list[str]) -> dict[str, int]:
    found = {}
    numbered: list[tuple[File, list[int]]] = []
    for file in files:
        path = PurePath(file.name)
        stem = _SUFFIXES.sub("", path.name)
        numbers = [int(digits[:18]) for digits in re.findall("[0-9]+", stem)]
        named = _NAMED.findall(stem) or (not numbers and _NAMED.findall(path.parent.name))
        if named and int(named[-1]) < ranks.MAX_RANKS:
            found[file.name] = int(named[-1])
        elif file.stated_rank is None and (numbers or path.parent.name.isdecimal()):
            numbered.append((file, numbers or [int(path.parent.name[:18])]))
    if not numbered:
        return found
    # torch puts the rank last, but people add hosts, pids and dates on either side.
    shortest = min(len(numbers) for _, numbers in numbered)
    places = [*range(-1, -shortest - 1, -1), *range(shortest)]
    readings = list(dict.fromkeys(tuple(n[place] for _, n in numbered) for place in places))
    scores = {reading: _score([file for file, _ in numbered], reading) for reading in readings}
    top = max(scores.values())
    best, *rivals = [reading for reading in readings if scores[reading] == top]
    if rivals:
        index = next(i for i, rank in enumerate(best) if rank != rivals[0][i])
        warnings.append(
            f"the ranks in the file names are ambiguous: {numbered[index][0].name} is taken for "
            f"rank {best[index]}, but could be rank {rivals[0][index]}; {_RENAME}"
        )
    chosen = zip(numbered, best, strict=True)
    return found | {file.name: rank for (file, _), rank in chosen if rank < ranks.MAX_RANKS}


def _score(files: Sequence[File], reading: Sequence[int]) -> tuple[int, int, bool, bool]:
    """How plausible numbers are as ranks: they fit the groups, differ, and are dense from 0."""
    fitting = sum(
        rank < ranks.MAX_RANKS and ((possible := _possible(file)) is None or rank in possible)
        for file, rank in zip(files, reading, strict=True)
    )
    return fitting, len(set(reading)), max(reading) < 2 * len(reading), max(reading) < len(reading)


def _possible(file: File) -> frozenset[int] | None:
    """The ranks that are in every group which the file has entries for."""
    sets = []
    for track in file.recording.tracks.values():
        if track.spans and track.backend:
            members, as_set = _members(track.spans)
            own = {p.ends[0] for p in track.pending if p.ends and p.ends[0] < len(members)}
            is_local = len(own) == 1 and (members[min(own)] == min(own) or min(own) not in as_set)
            sets.append(frozenset([members[min(own)]]) if is_local else as_set)
    # Older groups of the same names can make these contradict each other.
    return (frozenset.intersection(*sorted(sets, key=len)) or None) if sets else None


@functools.lru_cache(maxsize=4096)
def _members(spans: ranks.Spans) -> tuple[list[int], frozenset[int]]:
    members = ranks.from_spans(spans)
    return members, frozenset(members)


def _choose(rank: int, files: list[File], warnings: list[str]) -> list[File]:
    by_backend = defaultdict(list)
    for file in files:
        backends = {track.backend for track in file.recording.tracks.values()}
        by_backend[min(backends - {""}, default="")].append(file)
    chosen = []
    for backend, rivals in by_backend.items():
        if not backend and len(by_backend) > 1:
            continue
        newest = max(rivals, key=lambda f: (f.recording.newest_ns, _has_frames(f)))
        if len({file.recording.newest_ns for file in rivals}) > 1:
            names = " and ".join(file.name for file in rivals[:3])
            if len({PurePath(file.name).parent for file in rivals}) > 1:
                warnings.append(
                    f"rank {rank} is ambiguous: {names} both claim it, so they are left out; "
                    "use global ranks in the names, and the dumps of one attempt"
                )
                continue
            warnings.append(f"rank {rank} is ambiguous: {names} both claim it; using {newest.name}")
        chosen.append(newest)
    return chosen


def _has_frames(file: File) -> bool:
    last = file.recording.last_call
    return last is not None and last.call.site is not None
