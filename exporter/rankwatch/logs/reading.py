"""From paths to the events in their logs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rankwatch.dumps import unpacking
from rankwatch.dumps.sources import Source
from rankwatch.logs import errors, files, launchers, lines, signs, watchdog
from rankwatch.logs.events import Event, EventStore
from rankwatch.logs.files import LogFile
from rankwatch.logs.search import Search

# Ray prints one rank's line for all that look alike.
_FOLDED = "x across cluster]"
_NEEDLES = (*errors.NEEDLES, *launchers.NEEDLES, *signs.NEEDLES, *watchdog.NEEDLES, _FOLDED)
# Text of more bytes than this, with no dump's start, is not worth trying as a dump.
_MAX_STRAY = 1 << 20


@dataclass
class File:
    is_named: bool
    may_be_dump: bool
    size: int = 0
    trained_until: int = -1
    """Training went on after each event whose offset is below this."""


@dataclass
class Logs:
    files: dict[str, File] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    """In the order of their files, and of their lines."""
    tracebacks: dict[str, str] = field(default_factory=dict)
    is_partial: bool = False
    """Whether some ranks' lines were left out, so that a rank's silence means nothing."""
    piped_dumps: list[Source] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def trains_on_after(self, event: Event) -> bool:
        return event.at.offset < self.files[event.at.file].trained_until

    @property
    def not_dumps(self) -> set[str]:
        """The files that were found to be logs."""
        sure = (
            n for n, file in self.files.items() if not file.may_be_dump or file.size > _MAX_STRAY
        )
        return {*sure, *(event.at.file for event in self.events)}


def read(paths: Sequence[Path]) -> Logs:
    logs, store, search = Logs(), EventStore(), Search(_NEEDLES, [errors.FRAME_NEEDLE])
    for found in files.find(paths):
        if isinstance(found, Source):
            logs.piped_dumps.append(found)
        elif found.name not in logs.files:
            _read(found, search, store, logs)
    order = {name: index for index, name in enumerate(logs.files)}
    logs.events = sorted(store, key=lambda event: (order[event.at.file], event.at.offset))
    logs.tracebacks = store.tracebacks
    if search.dropped:
        words = ", ".join(repr(needle.strip()) for needle in sorted(search.dropped)[:3])
        logs.warnings.append(
            f"very many lines have {words}, so only the first and the last of those were read"
        )
    if store.has_overflowed:
        logs.warnings.append("there are very many errors, so only the later ones were kept")
    logs.is_partial |= store.has_overflowed or bool(search.dropped & set(watchdog.NEEDLES))
    return logs


def _read(source: LogFile, search: Search, store: EventStore, logs: Logs) -> None:
    file = logs.files[source.name] = File(source.is_named, source.may_be_dump)
    is_damaged = False

    def read_block(size: int) -> bytes:
        """The lines before the damage in a packed file still count."""
        nonlocal is_damaged
        data = bytearray()
        try:
            while not is_damaged and len(data) < size and (more := source.read(size - len(data))):
                data += more
        except Exception as error:
            is_damaged = True
            if not source.may_be_dump:
                logs.warnings.append(f"{source.name} is read only in part: {unpacking.why(error)}")
        file.size += len(data)
        return bytes(data)

    writer = lines.writer_of(source.name)
    launcher, tracebacks = launchers.Launchers(), errors.Errors(store)
    for found in search.lines(read_block):
        for line in lines.parse(found, writer):
            logs.is_partial |= _FOLDED in line.body
            if event := watchdog.parse(line) or launcher.parse(line):
                store.add(event)
            is_error = tracebacks.take(line, launcher.owner_of_traceback(line))
            if not is_error and (sign := signs.parse(line)):
                store.add(sign)
    tracebacks.close()
    file.trained_until = search.trained_until
