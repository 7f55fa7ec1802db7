"""Leaving out what happened before the job's last start. It is not why the job ended."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

from rankwatch.diagnosis.known_failures import Role
from rankwatch.dumps import Unusable
from rankwatch.logs.events import Counts, Error, Event, Exit, Fatal, Restart, Sign, Timeout
from rankwatch.logs.reading import Logs

_ATTEMPT = re.compile(r"(.*(?:^|/))attempt_(\d{1,9})/")
_SLURM_JOB = re.compile(r"(?:^|/)slurm-(\d+(?:_\d+)?)\.(?:out|err)")


def split(logs: Logs) -> tuple[list[Event], list[Event]]:
    """The events of earlier attempts, and those of the last."""
    newest: dict[str, int] = defaultdict(int)
    attempts = {name: found for name in logs.files if (found := _ATTEMPT.match(name))}
    for found in attempts.values():
        newest[found[1]] = max(newest[found[1]], int(found[2]))
    old_files = {name for name, found in attempts.items() if int(found[2]) < newest[found[1]]}
    cut: dict[str, int] = {}
    # torchrun prints its table only when it gives up.
    in_tables = {e.pid for e in logs.events if isinstance(e, Exit) and e.rank is not None}
    for event in (
        *_followed_by_training(logs, in_tables),
        *_followed_by_another(logs.events, in_tables),
    ):
        cut[event.at.file] = max(cut.get(event.at.file, -1), event.at.offset)
    earlier: list[Event] = []
    last: list[Event] = []
    for event in logs.events:
        is_old = event.at.file in old_files or event.at.offset <= cut.get(event.at.file, -1)
        (earlier if is_old else last).append(event)
    _check_is_one_job(last)
    return earlier, last


def _followed_by_training(logs: Logs, in_tables: Collection[int | None]) -> Iterator[Event]:
    """Endings after which the job has run again."""
    for event in logs.events:
        if isinstance(event, Restart):
            yield event
        elif not logs.trains_on_after(event):
            continue
        elif isinstance(event, Sign) and event.failure.role is Role.SCHEDULER:
            # After a plain cancel, lines can still come from the buffers of ranks that exit.
            if "DUE TO" in event.failure.needle and event.failure.name != "time-limit":
                yield event
        elif isinstance(event, Exit) and event.pid and event.pid not in in_tables:
            yield event


def _followed_by_another(
    events: Sequence[Event], in_tables: Collection[int | None]
) -> Iterator[Event]:
    """Endings of a rank, or reports of a launcher, that a later line shows at work again."""
    ended: dict[Hashable, Exit] = {}
    for event in events:
        key: Hashable
        if isinstance(event, Exit) and event.rank is not None:
            key = event.at.file, event.rank
        elif isinstance(event, Exit) and event.pid and (event.launcher_pid or _is_apart(event)):
            key = event.writer.launcher, event.launcher_pid
        elif isinstance(event, Timeout | Counts) or _is_uncaught(event):
            key = event.at.file, event.writer.rank
        else:
            continue
        before = ended.get(key)
        if before and not (isinstance(event, Exit) and event.pid == before.pid):
            yield before
        # Launchers in containers have the same pid, so a final failure must not look repeated.
        if isinstance(event, Exit) and (event.rank is not None or event.pid not in in_tables):
            ended[key] = event


def _is_apart(event: Event) -> bool:
    """Whether its prefix tells its launcher from those of other hosts."""
    return event.writer.task is not None or event.writer.node is not None


def _is_uncaught(event: Event) -> bool:
    return isinstance(event, Error) and event.fatal is Fatal.SURELY


def _check_is_one_job(events: Sequence[Event]) -> None:
    """Ranks of different jobs would be taken for each other's culprits and victims."""
    names = dict.fromkeys(event.at.file for event in events)
    jobs = {found[1]: name for name in names if (found := _SLURM_JOB.search(name))}
    several = list(jobs.values())
    first: dict[int, Exit] = {}
    for event in events:
        if isinstance(event, Exit) and event.rank is not None:
            other = first.setdefault(event.rank, event)
            if other.pid != event.pid:
                several = [other.at.file, event.at.file]
    if len(several) > 1:
        raise Unusable(f"{several[0]} and {several[1]} are of different jobs; name one job's logs")
