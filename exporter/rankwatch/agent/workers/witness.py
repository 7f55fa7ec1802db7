"""What the host can tell about one worker: when to look, and the signs that come of it."""

import asyncio
import functools
import math
import os
import signal
from collections.abc import Callable

from rankwatch import proc
from rankwatch.agent.scheduling import Tasks
from rankwatch.agent.sources.host import HostEvidence, cgroup, disks, signs
from rankwatch.agent.sources.host.blocked import BlockedThreads
from rankwatch.agent.sources.host.reading import Reading
from rankwatch.agent.sources.oom_kills import KillCount
from rankwatch.agent.sources.stacks import StackSource
from rankwatch.agent.workers.journal_reader import JournalReader
from rankwatch.agent.workers.launcher import Launcher
from rankwatch.agent.workers.outcome import Outcome
from rankwatch.agent.workers.view import WorkerView
from rankwatch.records import waiting
from rankwatch.records.incident import FileWait, HostEvent, HostReport, RankState
from rankwatch.records.snapshot import Cue

_FILES_EVERY, _KILLS_EVERY = 60.0, 1.0
_MIN_INTERVAL, _MAX_INTERVAL, _INTERVAL_AFTER_END = 1.0, 15.0, 0.4
_NOT_FROM_A_FULL_DISK = (-signal.SIGKILL, -signal.SIGSEGV, -signal.SIGABRT)


class Witness:
    def __init__(
        self,
        journal: JournalReader,
        launcher: Launcher | None,
        host: HostEvidence,
        view: Callable[[], WorkerView],
        stacks: StackSource,
        tasks: Tasks,
    ) -> None:
        self.signs: tuple[str, ...] = ()
        """From the latest look. They are forgotten as soon as the worker makes progress."""
        self._host, self._view, self._stacks, self._tasks = host, view, stacks, tasks
        self._clock = clock = host.clock
        self._pid = pid = journal.process.pid if journal.process else None
        self._directory = journal.directory
        self._cgroup = cgroup.find(pid) if pid else None
        self._kills = KillCount(self._cgroup.kills if self._cgroup else lambda: None, clock)
        processes = journal.process, launcher.journal.process if launcher else None
        viewers = [*(process.pid for process in processes if process), os.getpid()]
        self._disks = disks.RankDisks(host.space, viewers, clock)
        self._use: Reading[disks.FileUse] = Reading(clock, self._note_use)
        self._threads = BlockedThreads(pid) if pid else None
        self._waits: Reading[list[FileWait]] = Reading(clock)
        self._watched_from = clock()
        self._looked_at = self._files_read_at = self._kills_read_at = -math.inf
        self._looking: asyncio.Task[None] | None = None
        self._outcome: Outcome | None = None
        self._ended_at: float | None = None
        self._interval, self._has_baseline = _MIN_INTERVAL, False

    @property
    def has_cgroup(self) -> bool:
        return self._cgroup is not None and self._cgroup.kills() is not None

    def oom_kill_just_happened(self) -> bool | None:
        """None where its cgroup cannot tell."""
        return self._kills.just_rose() if self.has_cgroup else None

    def report(self) -> HostReport:
        info, described = self._view().info, self._cgroup.describe() if self._cgroup else None
        waits = tuple(self._waits.value or ())
        own = RankState(self.signs, info.gpu_uuid, described, self._disks.describe(), waits)
        return HostReport(info.hello.host, self._host.state(), {info.rank: own})

    def update(self, quiet: float, *, is_stalled: bool) -> None:
        """While the worker is well, this reads only what its death would put out of reach."""
        now = self._clock()
        if now - self._kills_read_at >= _KILLS_EVERY:
            self._kills_read_at = now
            self._kills.read()
        if now - self._files_read_at >= _FILES_EVERY:
            self._files_read_at = now
            self._tasks.start(self._read_use())
        if now - quiet > self._looked_at:
            self.signs, self._waits.value = (), None
        # The longer nothing has moved, the less often it is worth looking again.
        self._interval = min(max(quiet / 8, _MIN_INTERVAL), _MAX_INTERVAL)
        if is_stalled and now - self._looked_at >= self._interval:
            self._start_look()

    def update_ended(self, outcome: Outcome) -> None:
        """It looks several times, since a driver can log a fault after the process has died."""
        now = self._clock()
        if self._ended_at is None:
            self._outcome, self._ended_at, self._looked_at = outcome, now, -math.inf
        is_due = now - self._looked_at >= _INTERVAL_AFTER_END
        is_over = self._looked_at > self._ended_at + signs.AFTER_END
        if is_due and not is_over and not outcome.ending().has_finished:
            self._start_look()

    async def look(self, *, afresh: bool = False) -> None:
        """Waits for a look if one is due. What was seen around the worker's end is kept."""
        is_settled = self._looked_at > (self._ended_at or math.inf) + signs.AFTER_END
        max_age = _MIN_INTERVAL if afresh else self._interval
        if not is_settled and self._clock() - self._looked_at >= max_age:
            self._start_look()
        if self._looking:
            await asyncio.wait([self._looking])

    def close(self) -> None:
        if self._cgroup:
            self._cgroup.close()

    def _start_look(self) -> None:
        if self._looking is None or self._looking.done():
            self._looked_at, self._looking = self._clock(), self._tasks.start(self._look())

    async def _read_use(self) -> None:
        reads = [] if self._has_baseline else [self._host.refresh(0.0)]
        if (pid := self._pid) and self._ended_at is None:
            reads.append(self._use.take(lambda: disks.read_use(pid, self._directory)))
        await asyncio.gather(*reads)

    def _note_use(self, use: disks.FileUse) -> None:
        if not self._has_baseline:
            self._has_baseline = True
            self._tasks.start(self._disks.note_start(use))

    async def _look(self) -> None:
        view = self._outcome.last_view if self._outcome else self._view()
        reads = [self._host.refresh(), self._read_disks(view)]
        if self._threads and self._ended_at is None:
            with_helpers = _depends_on_helpers(view)
            read = functools.partial(self._threads.read, self._clock(), with_helpers=with_helpers)
            reads.append(self._waits.take(read))
        self._kills.read()
        await asyncio.gather(*reads)
        if self._outcome:
            view, has_stopped = self._outcome.last_view, not self._outcome.ending().has_finished
        else:
            view = self._view()
            has_stopped = view.progress.is_quiet or not view.condition.is_healthy
        self.signs = self._find_signs(view) if has_stopped else ()

    async def _read_disks(self, view: WorkerView) -> None:
        await self._read_use()
        await self._disks.read(self._use.value or disks.FileUse(), self._error(view))

    def _find_signs(self, view: WorkerView) -> tuple[str, ...]:
        host, failure, error = self._host, self._failure(view), self._error(view)
        events, use = host.events(), self._use.value or disks.FileUse()
        kernel_pid = self._pid if proc.has_kernel_pids() else None
        found = signs.of_gpu(events, failure, view.info.gpu_uuid, kernel_pid)
        found += signs.of_ports(events, failure, host.ports, use.adapters)
        found += self._signs_of_memory(failure)
        # A rank that waits for others is not held up by its own files.
        status = self._outcome.ending().status if self._outcome else None
        if status == -signal.SIGBUS:  # which is how a write to a mapped file finds no space
            found += self._disks.signs(disks.BUS_ERROR)
        elif error or not (view.progress.is_waiting or status in _NOT_FROM_A_FULL_DISK):
            found += self._disks.signs(error)
        if self._pid and not (error or view.progress.is_waiting):
            found += signs.of_waits(self._waits.value or (), self._pid)
        return tuple(found)

    def _signs_of_memory(self, failure: signs.Failure) -> list[str]:
        own, at = self._cgroup, self._kills.rose_at
        if own is None or own.is_whole_host:
            return []
        limit = f", which is limited to {own.limit >> 20} MB" if own.limit else ""
        kill = HostEvent("cgroup", f"the out-of-memory killer struck in its cgroup{limit}", at, at)
        return [kill.text] if failure.is_near(kill) else []

    def _failure(self, view: WorkerView) -> signs.Failure:
        progress, now = view.progress, self._ended_at or self._clock()
        waited = max((wait.seconds for wait in progress.waits), default=math.inf)
        halted_at = max(now - progress.quiet, now - waited, self._stacks.worked_at)
        progressed_at = halted_at if progress.last_progress is None else now - progress.quiet
        return signs.Failure(self._watched_from, progressed_at, halted_at, self._ended_at)

    def _error(self, view: WorkerView) -> str | None:
        if self._outcome and (error := self._outcome.ending().error):
            return error
        return view.stack.raised.error if view.stack and view.stack.raised else None


def _depends_on_helpers(view: WorkerView) -> bool:
    """Otherwise a background thread or a child that is blocked does not hold the rank up."""
    if (stack := view.stack) is None or view.progress.is_waiting:
        return False
    is_main = stack.thread.thread_name in ("MainThread", None)
    return stack.cue is Cue.LOADER or waiting.awaits_helpers(stack.thread.frames) or not is_main
