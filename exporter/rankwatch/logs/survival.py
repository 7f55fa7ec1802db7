"""Telling the errors that ended a process from those that were caught and printed."""

import signal
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from rankwatch.diagnosis.known_failures import Role
from rankwatch.logs.events import Counts, Error, Event, Exit, Fatal, Sign, Timeout, with_rank
from rankwatch.logs.reading import Logs


def split(
    logs: Logs, events: Sequence[Event], exits: Sequence[Exit]
) -> tuple[list[Error], list[Error]]:
    """The errors that were fatal, and the others. Both keep the order of the lines."""
    errors = [event for event in events if isinstance(event, Error)]
    fatal = list(_Judge(logs, events, exits, errors).fatal())
    order = {name: index for index, name in enumerate(logs.files)}
    fatal.sort(key=lambda error: (order[error.at.file], error.at.offset))
    places = {error.at for error in fatal}
    return fatal, [error for error in errors if error.at not in places]


class _Judge:
    def __init__(
        self, logs: Logs, events: Sequence[Event], exits: Sequence[Exit], errors: Sequence[Error]
    ) -> None:
        self._logs, self._errors = logs, errors
        self._exit_of = {exit.writer.rank: exit for exit in exits if exit.writer.rank is not None}
        self._exits: dict[Hashable, list[Exit]] = defaultdict(list)
        for exit in exits:
            self._exits[exit.writer.launcher].append(exit)
        last = [e for e in (*events, *exits) if _is_failure(e) and not logs.trains_on_after(e)]
        self._failing_files = {event.at.file for event in last}
        self._has_other_cause = bool(last)
        self._last_heard = {
            event.writer.rank
            for event in events
            if (isinstance(event, Timeout | Counts) or _is_sure(event))
            and not logs.trains_on_after(event)
        }

    def fatal(self) -> Iterator[Error]:
        sure = [error for error in self._errors if _is_sure(error) and self._stands(error)]
        yield from sure
        explained = (self._last_heard | {error.writer.rank for error in sure}) - {None}
        ranked: dict[int, Error] = {}
        unranked: dict[tuple[Hashable, bool], list[Error]] = defaultdict(list)
        for error in self._errors:
            if _is_sure(error) or error.writer.rank in explained:
                continue
            if (rank := error.writer.rank) is None:
                unranked[error.writer.launcher, error.is_abort].append(error)
            elif rank not in ranked or error.fatal >= ranked[rank].fatal:
                ranked[rank] = error
        for rank, error in ranked.items():
            if _fits(error, self._exit_of.get(rank)) or self._stands_alone(error):
                explained.add(rank)
                yield error
        for (launcher, _), errors in unranked.items():
            exits = [exit for exit in self._exits[launcher] if _fits(errors[0], exit)]
            if unexplained := [exit for exit in exits if exit.writer.rank not in explained]:
                yield from self._matched(errors, unexplained)
            elif not sure:
                yield from filter(self._stands_alone, errors)

    def _stands(self, error: Error) -> bool:
        """Lines of training can follow a fatal error too, from the buffers of ranks that exit."""
        if not self._logs.trains_on_after(error):
            return True
        if error.writer.rank in self._last_heard:
            return False
        is_confirmed = _fits(error, self._exit_of.get(error.writer.rank or 0))
        return is_confirmed or error.at.file not in self._failing_files

    def _stands_alone(self, error: Error) -> bool:
        """For an error that no exit status confirms."""
        if self._logs.trains_on_after(error):
            return False
        return error.fatal is Fatal.LIKELY and (error.is_effect or not self._has_other_cause)

    def _matched(self, errors: Sequence[Error], exits: Sequence[Exit]) -> Iterator[Error]:
        """Errors that show no rank are those of the ranks whose exits nothing else explains."""
        ranks = {exit.writer.rank for exit in exits if exit.writer.rank is not None}
        recent = [error for error in errors if not self._logs.trains_on_after(error)]
        likely = [error for error in errors if error.fatal is Fatal.LIKELY]
        chosen = [error for error in recent if error.fatal is Fatal.LIKELY]
        chosen = chosen or (recent or likely)[-max(len(ranks), 1) :]
        kinds = {"" if error.is_effect else error.kind for error in chosen}
        if ranks and len(kinds) == 1 and len(chosen) >= len(ranks):
            yield from map(with_rank, chosen, sorted(ranks))
        else:
            yield from chosen


def _is_sure(event: Event) -> bool:
    return isinstance(event, Error) and event.fatal is Fatal.SURELY


def _fits(error: Error, exit: Exit | None) -> bool:
    return exit is not None and (
        exit.status == -signal.SIGABRT if error.is_abort else exit.status > 0
    )


def _is_failure(event: Event) -> bool:
    """Whether it is a failure in its own right, and not what every ending brings with it."""
    if isinstance(event, Error):
        return _is_sure(event) and (event.is_timeout or not event.is_effect)
    if isinstance(event, Exit):
        return event.status < 0 and event.status not in (-signal.SIGTERM, -signal.SIGABRT)
    if isinstance(event, Sign):
        return event.failure.role is Role.SCHEDULER and "DUE TO" in event.failure.needle
    return isinstance(event, Timeout)
