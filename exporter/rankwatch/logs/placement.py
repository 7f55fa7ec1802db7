"""Which rank wrote a line, and which host a rank ran on. Where that is in doubt, it is unknown."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from rankwatch.logs import lines
from rankwatch.logs.events import Event, Exit, Sign, Stopped, TasksExit
from rankwatch.logs.lines import Writer

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V", bound=Hashable)


class Placement:
    def __init__(self, events: Sequence[Event]) -> None:
        writers = {event.writer for event in events}
        ranked = [(w, w.rank) for w in writers if w.rank is not None]
        table = [(e, e.rank) for e in events if isinstance(e, Exit) and e.rank is not None]
        tasks = [event for event in events if isinstance(event, TasksExit)]
        labelled = [w.task == rank for w, rank in ranked if w.task is not None]
        has_launcher = any(isinstance(event, Exit | Stopped) for event in events)
        self._labels_are_ranks = all(labelled) and not has_launcher
        # A launcher is the only task on its host, so several tasks there are workers.
        has_several = any(len(exit.tasks) > 1 for exit in tasks)
        has_several |= len({exit.host for exit in tasks}) < len({exit.tasks for exit in tasks})
        self.tasks_are_ranks = self._labels_are_ranks and (bool(labelled) or has_several)

        self._of_process = _unique((w.without_rank, rank) for w, rank in ranked if _is_one(w))
        self._of_pid = _unique(((e.writer.launcher, e.pid), rank) for e, rank in table)
        self._of_local = _unique(((e.writer.launcher, e.local_rank), rank) for e, rank in table)
        # torchrun's own output and the files of its --log-dir are apart.
        self._of_lone_local = _unique((exit.local_rank, rank) for exit, rank in table)
        self._lone_writers = _unique((w.local_rank, w.launcher) for w in writers)
        self._misnamed = {w.file for w, r in ranked if lines.rank_in_name(w.file) != r}
        self._misnamed.update(exit.at.file for exit, _ in table)

        self._task_hosts = _unique((task, exit.host) for exit in tasks for task in exit.tasks)
        if self._labels_are_ranks:
            ranked += ((writer, writer.task) for writer in writers if writer.task is not None)
        labels = ((rank, self._host_of_label(writer)) for writer, rank in ranked)
        hosts = {
            **(self._task_hosts if self.tasks_are_ranks else {}),
            **_unique((rank, host) for rank, host in labels if host),
            **{rank: exit.host for exit, rank in table if exit.host},
        }
        self.hosts = {rank: host for rank, host in hosts.items() if not _is_loopback(host)}
        self._full_names = {_short(host): host for host in self.hosts.values()}

    def rank_of(self, event: Event) -> int | None:
        writer = event.writer
        if isinstance(event, Exit):
            by_pid = self._of_pid.get((writer.launcher, event.pid))
            return by_pid if event.rank is None else event.rank
        if writer.rank is not None:
            return writer.rank
        if writer in self._of_process:
            return self._of_process[writer]
        if (local := writer.local_rank) is not None:
            lone = self._of_lone_local.get(local) if local in self._lone_writers else None
            return self._of_local.get((writer.launcher, local), lone)
        if writer.task is not None and self._labels_are_ranks:
            return writer.task
        return None if writer.file in self._misnamed else lines.rank_in_name(writer.file)

    def host_of(self, event: Event) -> str | None:
        host = event.host if isinstance(event, Sign | Exit | TasksExit) else None
        rank = event.writer.rank
        host = host or (None if rank is None else self.hosts.get(rank))
        host = host or self._host_of_label(event.writer)
        # torchrun gives a host's full name, and NCCL and Slurm give its first part.
        return self._full_names.get(_short(host), host) if host and not _is_loopback(host) else None

    def _host_of_label(self, writer: Writer) -> str | None:
        return writer.host or (None if writer.task is None else self._task_hosts.get(writer.task))


def _is_one(writer: Writer) -> bool:
    """Whether its prefix or its file is a single process's."""
    return writer.local_rank is not None or writer.pid is not None


def _unique(pairs: Iterable[tuple[_K, _V]]) -> dict[_K, _V]:
    """Only the keys that have one value."""
    values: dict[_K, set[_V]] = defaultdict(set)
    for key, value in pairs:
        values[key].add(value)
    return {key: found.pop() for key, found in values.items() if len(found) == 1}


def _short(host: str) -> str:
    return host if host[0].isdigit() else host.partition(".")[0]


def _is_loopback(host: str) -> bool:
    return host.startswith(("localhost", "127.")) or host.endswith(".arpa")
