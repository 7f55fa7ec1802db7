"""Parsing Python's tracebacks, and the errors on which C++ code ends a process."""

import re
from collections import deque
from dataclasses import dataclass, field

import msgspec

from rankwatch.diagnosis import known_failures
from rankwatch.diagnosis.known_failures import Role
from rankwatch.logs.events import Error, EventStore, Fatal
from rankwatch.logs.lines import Line, Place, Writer, shorten
from rankwatch.records import frames

_HEADER = "Traceback (most recent call last)"
# The error follows one of the first, and starts with one of the second.
_BEFORE_ABORT = ("terminated with exception: ", "what():  ")
_ABORTS = ("Aborting process on rank ", "HW Exception by GPU", "Memory access fault by GPU")
NEEDLES = (_HEADER, "Error", "Exception", *_BEFORE_ABORT, *_ABORTS)
FRAME_NEEDLE = "  File "
"""The exception's own line can have any words, but it is soon after the last frame."""

_MAX_OPEN, _MAX_LINES, _MAX_LINE, _MAX_TEXT, _MAX_CHAIN = 128, 80, 200, 800, 4
# In bytes. Lines of one writer that are further apart do not belong to one exception.
_MAX_GAP = 1 << 16

_FRAME = re.compile(r'  File "([^"]{1,300})", line (\d{1,9})(?:, in (\S{1,100}))?')
_NAME = r"(?:[A-Za-z_][\w<>]{0,80}\.){0,12}"
_ANY_EXCEPTION = re.compile(rf"{_NAME}_?[A-Z][A-Za-z0-9]*[a-z]\w*(?::(?: |$)|$)")
_PLAIN_EXCEPTION = re.compile(rf"{_NAME}(?:[A-Z]\w*)?(?:Error|Exception)(?::(?: |$)|$)")
_CHAINED = ("During handling of the above", "The above exception was the direct cause")
_TOP_FRAMES = ("<module>", "_run_module_as_main")
# A launcher raises these to say that a worker has failed, and Python the last two to exit.
_WRAPPER = re.compile(
    r"[\w.]*\b(ChildFailedError|Process(Raised|Exited)Exception|RayTaskError|TrainingFailedError"
    r"|ActorDiedError|RayActorError|SystemExit)\b"
    r"|subprocess\.CalledProcessError: Command .*(python|torchrun|deepspeed)"
)
_COMMUNICATION = re.compile(
    r"[\w.]*(Dist\w*Error|Rendezvous\w*Error|KeyboardInterrupt)\b"
    r"|(RuntimeError|TimeoutError|BrokenPipeError|ConnectionResetError)\b"
    r".*([Gg]loo|NCCL|nccl|c10d|TCPStore|monitoredBarrier|Socket Timeout|store based barrier)"
    r"|RuntimeError: (Connection reset by peer|Broken pipe)|NCCL error|\[[^\]]*gloo"
    r"|Aborting process on rank"
)


@dataclass
class _Raised:
    at: Place
    text: str


@dataclass
class _Traceback:
    """One exception, with those that it was raised from."""

    last_offset: int
    fatal: Fatal = Fatal.MAYBE
    is_open: bool = False
    """Whether frames are being read, and the exception's line is yet to come."""
    is_chained: bool = False
    margin: int = 0
    owner: int | None = None
    lines: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_LINES))
    frames: deque[tuple[str, str, int]] = field(default_factory=lambda: deque(maxlen=_MAX_LINES))
    chain: list[_Raised] = field(default_factory=list)


class Errors:
    """The parser for one file. It keeps apart the tracebacks that ranks write at the same time."""

    def __init__(self, store: EventStore) -> None:
        self._store = store
        self._reading: dict[Writer, _Traceback] = {}

    def take(self, line: Line, owner: int | None) -> bool:
        """Whether the line is part of an error. ``owner`` is the rank that a launcher quotes."""
        found = self._reading.get(line.writer)
        if found and line.found.offset - found.last_offset > _MAX_GAP:
            self._finish(line.writer)
            found = None
        if _HEADER in line.body:
            self._begin(line, found, owner)
            return True
        if found and found.is_open and self._continue(line, found):
            return True
        if found and line.body.lstrip().startswith(_CHAINED):
            found.is_chained = True
            found.lines += ("", line.body.strip(), "")
            return True
        return self._abort(line) or self._without_traceback(line, found)

    def close(self) -> None:
        for writer in list(self._reading):
            self._finish(writer)

    def _begin(self, line: Line, found: _Traceback | None, owner: int | None) -> None:
        # A DataLoader puts the traceback of its worker into the message of its own exception.
        if found is None or not (found.is_chained or "Original Traceback" in line.body):
            found = self._new(line)
        if owner is not None:
            found.owner, found.fatal = owner, Fatal.LIKELY
        found.is_open, found.is_chained, found.last_offset = True, False, line.found.offset
        found.frames.clear()
        found.lines.append(f"{_HEADER}:")

    def _new(self, line: Line) -> _Traceback:
        self._finish(line.writer)
        if len(self._reading) >= _MAX_OPEN:
            self._finish(next(iter(self._reading)))
        fatal = Fatal.SURELY if line.is_from_hook else Fatal.MAYBE
        self._reading[line.writer] = _Traceback(line.found.offset, fatal)
        return self._reading[line.writer]

    def _continue(self, line: Line, found: _Traceback) -> bool:
        if frame := _FRAME.search(line.body):
            # A traceback that was caught starts at the function that caught it.
            if not found.frames and frame[3] in _TOP_FRAMES:
                found.fatal = max(found.fatal, Fatal.LIKELY)
            found.margin = frame.start()
            found.frames.append((frame[3] or "<module>", frame[1], int(frame[2])))
        text = line.body[found.margin :]
        if not text.startswith("  "):
            pattern = _ANY_EXCEPTION if found.frames else _PLAIN_EXCEPTION
            if not pattern.match(text) and not _PLAIN_EXCEPTION.match(text := line.body):
                return False
            found.is_open = False
            del found.chain[1 : -_MAX_CHAIN + 1]
            found.chain.append(_Raised(line.place, shorten(text, _MAX_TEXT)))
        found.lines.append(shorten(text, _MAX_LINE if found.is_open else _MAX_TEXT))
        found.last_offset = line.found.offset
        return True

    def _without_traceback(self, line: Line, found: _Traceback | None) -> bool:
        """People cut logs down, and other processes' output can hide a traceback's start."""
        if not _PLAIN_EXCEPTION.match(line.body):
            return False
        if found and line.is_from_hook and found.chain:
            return False  # the message of the last exception goes on
        self._new(line).chain.append(_Raised(line.place, shorten(line.body, _MAX_TEXT)))
        return True

    def _abort(self, line: Line) -> bool:
        mark = next((mark for mark in (*_BEFORE_ABORT, *_ABORTS) if mark in line.body), None)
        if mark is None:
            return False
        text = mark * (mark in _ABORTS) + line.body.rpartition(mark)[2]
        fatal = Fatal.LIKELY if line.writer.rank is None else Fatal.SURELY
        text = shorten(text, _MAX_TEXT)
        self._store.add(Error(line.place, line.writer, text, fatal, _is_effect(text), None, True))
        return True

    def _finish(self, writer: Writer) -> None:
        found = self._reading.pop(writer, None)
        chain = [one for one in found.chain if not _WRAPPER.match(one.text)] if found else []
        if found is None or not chain:
            return
        # What is raised while an exception is handled follows from that exception.
        is_effect = _is_effect(chain[0].text)
        own = chain[:1] if is_effect else [one for one in chain if not _is_effect(one.text)]
        raised = next((one for one in own if known_failures.match(one.text)), own[-1])
        site = frames.user_site(reversed(found.frames)) if raised is chain[-1] else None
        site = site and msgspec.structs.replace(site, inside=None)
        if found.owner is not None:
            writer = msgspec.structs.replace(writer, rank=found.owner)
        self._store.add(Error(raised.at, writer, raised.text, found.fatal, is_effect, site))
        if not is_effect and found.frames:
            self._store.add_traceback(raised.text, "\n".join(found.lines))


def _is_effect(text: str) -> bool:
    if failure := known_failures.match(text):
        return failure.role in (Role.EFFECT, Role.SCHEDULER)
    return bool(_COMMUNICATION.match(text))
