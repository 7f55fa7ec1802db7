"""The workers and launchers of this host: finding them, judging their ends and letting them go."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine
from pathlib import Path
from typing import Any, Protocol

from rankwatch.agent import logs
from rankwatch.agent.cluster.caller import Caller
from rankwatch.agent.cluster.client import JobClient, Surroundings
from rankwatch.agent.evidence import snapshots, traces
from rankwatch.agent.metrics.scrapers import Scrapers
from rankwatch.agent.metrics.targets import Targets
from rankwatch.agent.monitor.incident_trigger import Diagnosis
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.scheduling import next_tick
from rankwatch.agent.sinks.incidents.capture import Capture
from rankwatch.agent.sources.oom_kills import OomKills
from rankwatch.agent.transport.certificates import Certificates
from rankwatch.agent.workers import endings
from rankwatch.agent.workers.journal_reader import JournalReader, Launcher
from rankwatch.agent.workers.view import WorkerView
from rankwatch.agent.workers.worker import Worker
from rankwatch.records import RecordError
from rankwatch.records.journal import Settings
from rankwatch.runtime import AgentDir

_TICK = 0.25


class Outlet(Protocol):
    """What sends the host's state away, where scrapers come and fetch it."""

    async def take_incident(
        self, job: JobClient, capture: Capture, diagnosis: Diagnosis
    ) -> None: ...

    def needs_time_for(self, final_since: float) -> bool:
        """Whether an ending is still on its way. It is never so for long."""


class Host:
    def __init__(
        self,
        place: AgentDir,
        defaults: Settings,
        clock: Callable[[], float],
        certificates: Certificates | None = None,
    ) -> None:
        self.defaults = defaults
        self.clock = clock
        self.scrapers = Scrapers()
        self.outlet: Outlet | None = None
        self.targets = Targets(place.listen, defaults, self.scrapers, clock)
        self.runs: dict[str, dict[int, Worker]] = {}
        self.launchers: dict[str, Launcher] = {}
        self.jobs: dict[str, JobMonitor] = {}
        self._surroundings = Surroundings(place.listen, clock, Caller(certificates))
        self.past_incident_dirs: dict[Path, None] = {}
        self._memory_killer = OomKills(clock)
        self._directory = place.path
        self._began = time.monotonic()
        self._workers: dict[str, Worker] = {}
        self._ignored: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def follow(self, *, until_empty: bool) -> None:
        while True:
            self.refresh()
            if until_empty and not self._workers and not self.launchers:
                return
            await next_tick(_TICK)

    async def close(self) -> None:
        """The journals stay, for the next agent."""
        for worker in list(self._workers.values()):
            self._release(worker)
        for found in self.jobs.values():
            found.stop()
        await asyncio.gather(*self._tasks)

    def views(
        self, run: str | None = None, ranks: Collection[int] | None = None
    ) -> list[WorkerView]:
        return [
            worker.view()
            for name, workers in sorted(self.runs.items())
            for rank, worker in sorted(workers.items())
            if run in (None, name) and (ranks is None or rank in ranks)
        ]

    def refresh(self) -> None:
        now = self.clock()
        self._memory_killer.look()
        self._discover()
        for launcher in self.launchers.values():
            launcher.poll()
        for worker in list(self._workers.values()):
            if now - worker.polled_at > 1.5 * _TICK or not worker.is_plainly_fine:
                worker.poll()
            if worker.member.let_go:
                self._drop(worker)
        self._arrange()
        self._follow_jobs()
        self._judge()
        for run, workers in list(self.runs.items()):
            if all(self._may_go(worker, now) for worker in workers.values()):
                for worker in self.runs.pop(run).values():
                    self._drop(worker)
                self.jobs.pop(run).stop()
        self.targets.update(self.launchers.values(), self._workers.values())
        self._retire_launchers(now)

    def _follow_jobs(self) -> None:
        for run in self.jobs.keys() - self.runs.keys():
            self.jobs.pop(run).stop()
        for run, workers in self.runs.items():
            if run not in self.jobs:
                self.jobs[run] = JobMonitor(run, self._surroundings)
                if self.outlet:
                    self.jobs[run].incidents.witness = self.outlet.take_incident
            self.jobs[run].update(workers)
            self.past_incident_dirs[self.jobs[run].job.incident_dir] = None

    def _discover(self) -> None:
        try:
            names = set(os.listdir(self._directory))
        except OSError:
            return
        self._ignored &= names
        # Launchers sort first, so that their workers find them.
        for name in sorted(names - self._workers.keys() - self.launchers.keys() - self._ignored):
            try:
                if name.startswith("launcher-"):
                    self.launchers[name] = Launcher(JournalReader(self._directory / name))
                elif name.startswith("worker-"):
                    self._adopt(JournalReader(self._directory / name))
            except (OSError, RecordError) as error:
                self._ignored.add(name)
                logs.warn_once(f"ignoring {self._directory / name}: {error}")

    def _adopt(self, member: JournalReader) -> None:
        launcher = self.launchers.get(member.hello.launcher or "")
        awaited = launcher is not None and launcher.member.is_alive()
        if not member.is_alive() and not awaited and member.hello.at < self._began:
            # Left by a job that ended long ago. Reporting it now would be a false page.
            member.close()
            member.remove()
            return
        worker = self._workers[member.name] = Worker(member, launcher, self.defaults, self.clock)
        worker.poll()
        worker.sampler.start()
        if member.process and member.process.pidfd is not None:
            # Most kernels forget the exit status as soon as the launcher collects it.
            asyncio.get_running_loop().add_reader(member.process.pidfd, self._on_exit, worker)

    def _on_exit(self, worker: Worker) -> None:
        self._stop_watching(worker.member)
        worker.poll()
        if worker.has_ended and worker.ending().is_failure:
            for other in self.runs.get(worker.profile.run, {}).values():
                if not other.has_ended and not other.remains.is_wanted and not other.frozen():
                    other.remains.is_wanted = True
                    snapshots.keep_waits(other)
                    self._start(traces.rescue(other))

    def _arrange(self) -> None:
        """Choose the one worker that stands for each rank."""
        parents = {name for w in self._workers.values() for name in w.member.hello.ancestors}
        candidates: dict[tuple[str, int], list[Worker]] = defaultdict(list)
        for name, worker in list(self._workers.items()):
            profile = worker.profile
            is_exposed = profile.settings.tls_cert_file and not self.defaults.tls_cert_file
            # What never joins a group itself, but starts a rank, is that rank's launcher.
            if profile.identity and not is_exposed and (profile.has_joined or name not in parents):
                candidates[profile.run, profile.rank].append(worker)
            elif worker.has_ended:
                self._drop(worker)
        runs: dict[str, dict[int, Worker]] = defaultdict(dict)
        restarted: dict[str, float] = {}
        for (run, rank), workers in candidates.items():
            chosen = runs[run][rank] = min(workers, key=_precedence)
            for other in workers:
                if other is not chosen:
                    self._note_rival(chosen, other, restarted)
        for run, at in restarted.items():  # the old attempt's other ranks may never come back
            for rank, worker in list(runs[run].items()):
                if worker.has_ended and worker.ending().at < at:
                    self._drop(runs[run].pop(rank))
        self.runs = {run: workers for run, workers in runs.items() if workers}

    def _note_rival(self, chosen: Worker, other: Worker, restarted: dict[str, float]) -> None:
        profile = chosen.profile
        if other.has_ended:
            if other.ending().at < profile.hello.at:
                restarted[profile.run] = profile.hello.at
            self._drop(other)
        elif other.profile.has_joined:
            logs.warn_once(
                f"process {other.member.hello.pid} has the run and rank of process "
                f"{profile.hello.pid}, and is not exported; give each job its own --run",
                profile.run,
                profile.rank,
            )

    def _judge(self) -> None:
        for run, workers in self.runs.items():
            ended = [worker for worker in workers.values() if worker.has_ended]
            for worker in ended:
                if worker.ending().status == -signal.SIGKILL and worker.final_since is None:
                    worker.out_of_memory |= self._memory_killer.just_struck()
            verdicts = endings.judge([worker.ending() for worker in ended])
            for worker, verdict in zip(ended, verdicts, strict=True):
                worker.set_verdict(verdict, self.jobs[run].watch.has_explained)

    def _is_served(self, worker: Worker, now: float) -> bool:
        """Whether scrapers have had their chance to see how the worker ended."""
        if worker.final_since is None or worker.member.gone_at is None:
            return False
        if self.jobs[worker.profile.run].is_busy:
            return False
        if self.outlet and self.outlet.needs_time_for(worker.final_since):
            return False
        if worker.failure and self.scrapers.is_awaited(now):
            return now - worker.final_since >= worker.profile.linger
        launcher = worker.launcher
        # Nobody waits for a cancelled job, so only a scrape that is sure to come is worth it.
        cancelled = launcher is not None and launcher.stop_requested_at is not None
        return now - worker.final_since >= worker.profile.linger or self.scrapers.have_seen(
            worker.profile.run,
            worker.profile.rank,
            since=worker.final_since,
            times=2 if worker.failure else 1,
            now=now,
            periodic_only=cancelled,
        )

    def _may_go(self, worker: Worker, now: float) -> bool:
        if not self._is_served(worker, now):
            return False
        # A launcher that still runs may restart the job, or say that this was a cancellation.
        undecided = worker.failure and worker.launcher and worker.launcher.is_running
        return not undecided or now - (worker.final_since or now) >= worker.profile.linger

    def _retire_launchers(self, now: float) -> None:
        """A finished ``rankwatch run`` waits until its directory is gone."""
        for name, launcher in list(self.launchers.items()):
            if launcher.is_running:
                continue
            if launcher.member.gone_at is None and self._must_wait(launcher, now):
                launcher.ask_to_wait()
                continue
            launcher.member.remove()
            launcher.member.close()
            del self.launchers[name]

    def _must_wait(self, launcher: Launcher, now: float) -> bool:
        """Its exit ends the container or the Slurm step, and this agent with it."""
        for workers in self.runs.values():
            own = [w for w in workers.values() if w.launcher is launcher and w.has_ended]
            others_go_on = not all(worker.has_ended for worker in workers.values())
            if others_go_on and not any(worker.failure for worker in own):
                continue
            if not all(self._is_served(worker, now) for worker in own):
                return True
        return self.targets.is_withdrawing

    def _drop(self, worker: Worker) -> None:
        if worker.has_ended and not worker.member.let_go and worker.profile.identity:
            logs.info(worker.ending().describe(), worker.profile.run, worker.profile.rank)
        worker.member.remove()
        self._ignored.add(worker.member.name)
        self._release(worker)

    def _release(self, worker: Worker) -> None:
        del self._workers[worker.member.name]
        self._stop_watching(worker.member)
        worker.member.close()
        self._start(worker.sampler.stop())

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    @staticmethod
    def _stop_watching(member: JournalReader) -> None:
        if member.process and member.process.pidfd is not None:
            with contextlib.suppress(OSError):
                asyncio.get_running_loop().remove_reader(member.process.pidfd)


def _precedence(worker: Worker) -> tuple[bool, bool, float]:
    """Among the living, who joined and came first. Among the ended, who came last."""
    at = worker.member.hello.at
    if worker.has_ended:
        return True, not worker.profile.has_joined, -at
    return False, not worker.profile.has_joined, at
