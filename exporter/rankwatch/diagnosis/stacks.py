"""Merging the stacks of a job, so that the rank that differs stands out."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from rankwatch.ranks import in_words
from rankwatch.records.replies import Frame, Thread

# A C++ template's name can be thousands of characters long.
_MAX_NAME_LENGTH = 160


@dataclass(frozen=True)
class Merged:
    """Threads with one stack, on one or more ranks."""

    ranks: list[int]
    thread: str
    frames: tuple[Frame, ...]
    holds_gil: list[int]
    is_main: bool

    def as_text(self) -> str:
        holds = f" ({in_words(self.holds_gil)}: holds the GIL)" if self.holds_gil else ""
        lines = [f"{in_words(self.ranks, limit=32)}, thread {self.thread}{holds}"]
        for frame in self.frames:
            line = f":{frame.line}" if frame.line else ""
            name = frame.name[:_MAX_NAME_LENGTH] + "..." * (len(frame.name) > _MAX_NAME_LENGTH)
            lines.append(f"    {name} ({frame.filename}{line})")
        return "\n".join(lines)


def merge(threads: Mapping[int, tuple[Thread, ...]]) -> list[Merged]:
    """Sorts main threads first, then by rarity. Each rank must list its main thread first."""
    alike: dict[tuple[bool, tuple[Frame, ...]], list[tuple[int, Thread]]] = defaultdict(list)
    for rank, own in sorted(threads.items()):
        for index, thread in enumerate(own):
            alike[index == 0, thread.frames].append((rank, thread))
    merged = [
        Merged(
            ranks=sorted({rank for rank, _ in found}),
            thread=found[0][1].thread_name or "without a name",
            frames=frames,
            holds_gil=[rank for rank, thread in found if thread.owns_gil],
            is_main=is_main,
        )
        for (is_main, frames), found in alike.items()
    ]
    return sorted(merged, key=lambda m: (not m.is_main, len(m.ranks), m.ranks))
