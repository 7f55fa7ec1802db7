"""What an incident lacks. The files decide, since older releases called any capture complete."""

import contextlib
from collections.abc import Collection, Iterable

from rankwatch.incidents.folder import Folder
from rankwatch.ranks import from_ranges, in_words
from rankwatch.records.incident import FORMAT, WITHOUT_TRACES, Manifest

_STEPS_OF_TRACES = ("ranks", "trace", "trace-with-frames")


def lacks(
    folder: Folder,
    manifest: Manifest | None,
    culprits: Collection[int] | None,
    others: Collection[int] = (),
) -> tuple[str, ...]:
    """``culprits`` is None without a verdict. ``others`` are more ranks that are known to exist."""
    if manifest is None:
        return ("no readable manifest",)
    if manifest.format > FORMAT:
        return (f"it has format {manifest.format}; upgrade rankwatch to read all of it",)
    is_whole = manifest.complete and not (manifest.missing or others) and culprits is not None
    if is_whole and all(folder.has(f"rank_{rank}") for rank in culprits or ()):
        return ()  # as most are, and a large job's folder is slow to list
    found = ["no verdict"] if culprits is None else []
    blamed = set(culprits or ())
    if manifest.trigger not in WITHOUT_TRACES:
        expected = _missing(manifest, _STEPS_OF_TRACES).union(others, blamed)
        found += _none_of("trace", expected - folder.traced_ranks(), blamed)
    if manifest.trigger != "death":  # after which most ranks end, and so have no stack to give
        found += _none_of("stacks", _missing(manifest, ["stacks"]), blamed)
    if not (found or manifest.complete):
        found.append("its capture has not finished")
    return tuple(found)


def ranks_in(ranges: str) -> frozenset[int]:
    """Of ranges that cannot be read, those that can."""
    found: set[int] = set()
    for part in ranges.split(","):
        with contextlib.suppress(ValueError):
            found |= from_ranges(part)
    return frozenset(found)


def _missing(manifest: Manifest, steps: Iterable[str]) -> set[int]:
    listed = (ranges for step in steps for ranges in manifest.missing.get(step, ()))
    return set[int]().union(*map(ranks_in, listed))


def _none_of(what: str, ranks: set[int], blamed: set[int]) -> list[str]:
    found = []
    if culprits := ranks & blamed:
        found.append(f"no {what} of the culprit{'s' * (len(culprits) > 1)}, {in_words(culprits)}")
    if rest := ranks - blamed:
        found.append(f"no {what} of {in_words(rest)}")
    return found
