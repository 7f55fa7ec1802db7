"""Which of a worker's groups belong to a background thread.

A thread is in the background if the training thread went on communicating after it began. If the
training thread never did, as when a script sets up and then trains on a new thread, that thread
has taken the training over.
"""

from collections.abc import Collection, Iterable

from rankwatch.records.dump import Entry

_MAX_THREADS = 256


class ThreadUse:
    def __init__(self) -> None:
        self._began_ns: dict[int, int] = {}
        self._owners: dict[str, int] = {}
        """The other thread that used each group last."""
        self._training_ns: dict[str, int] = {}
        """When the training thread last used each group."""

    def observe(
        self, entries: Iterable[Entry], training: int | None, live: Collection[str]
    ) -> None:
        for entry in entries:
            group, at = entry.group, entry.time_created_ns
            if not entry.is_from_other_thread(training):
                self._training_ns[group] = max(self._training_ns.get(group, 0), at)
            elif str(entry.thread_id).isdecimal():
                thread = self._owners[group] = int(entry.thread_id)
                self._began_ns[thread] = min(self._began_ns.get(thread, at), at)
        self._owners = {name: thread for name, thread in self._owners.items() if name in live}
        self._training_ns = {name: at for name, at in self._training_ns.items() if name in live}
        if len(self._began_ns) > _MAX_THREADS:
            self._began_ns = {thread: self._began_ns[thread] for thread in self._owners.values()}

    def background_groups(self) -> set[str]:
        """A group that the training thread shares with a background thread is not among them."""
        latest = max(self._training_ns.values(), default=0)
        return {
            name
            for name, thread in self._owners.items()
            if self._training_ns.get(name, 0) < self._began_ns[thread] < latest
        }

    def training_threads(self) -> set[int]:
        """Those that have taken the training over."""
        latest = max(self._training_ns.values(), default=0)
        return {thread for thread in self._owners.values() if self._began_ns[thread] >= latest}
