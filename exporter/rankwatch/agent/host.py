"""The agent's parts put together, and how long a job that has ended is kept."""

import functools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from prometheus_client.core import Metric as Family

from rankwatch import plugins
from rankwatch.agent import logs
from rankwatch.agent.cluster.caller import Caller
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.metrics import events, job_metrics
from rankwatch.agent.metrics.exposition import Collect, Exposition
from rankwatch.agent.metrics.scrapers import Scrapers
from rankwatch.agent.metrics.targets import Targets
from rankwatch.agent.monitor.ended import EndedJob, EndedJobs
from rankwatch.agent.monitor.job_monitor import TICK, TICK_WHILE_TRAINING, JobMonitor
from rankwatch.agent.scheduling import Tasks, next_tick
from rankwatch.agent.sinks.base import Sink, dispatch
from rankwatch.agent.transport.certificates import Certificates
from rankwatch.agent.workers.discovery import Discovery
from rankwatch.agent.workers.endings import MAX_LAST_STEPS_TIME
from rankwatch.agent.workers.launcher import Launcher
from rankwatch.agent.workers.view import WorkerView
from rankwatch.agent.workers.worker import Worker
from rankwatch.catalogue import Event
from rankwatch.records.journal import Settings
from rankwatch.runtime import LAST_SCRAPE_AFTER_STOP, AgentDir

_SIGNALLED_WITHIN = 0.5
_LEAVING_TAKES = 2.0
_STOP_SHOWS_WITHIN = TICK_WHILE_TRAINING + TICK


class Host:
    def __init__(
        self,
        agent_dir: AgentDir,
        defaults: Settings,
        clock: Callable[[], float],
        certificates: Certificates | None = None,
    ) -> None:
        self.listen, self.defaults, self.clock = agent_dir.listen, defaults, clock
        self.discovery = Discovery(agent_dir.path, defaults, clock)
        self.jobs: dict[str, JobMonitor] = {}
        self.ended = EndedJobs()
        self.scrapers = Scrapers()
        self.targets = Targets(agent_dir.listen, defaults, self.scrapers, clock)
        self.past_incident_dirs: dict[Path, None] = {}
        self.sinks = [kind(self) for kind in plugins.subclasses(Sink, "rankwatch.agent.sinks")]
        self._caller = Caller(certificates)
        self._last_saves = Tasks(logs.warn_once)

    @property
    def runs(self) -> dict[str, dict[int, Worker]]:
        return self.discovery.runs

    def ended_job(self, run: str | None) -> EndedJob | None:
        """Without ``run`` the last to end, unless another job is here or has started since."""
        if (ended := self.ended.find(run)) is None or run is not None:
            return ended
        starts = (launcher.journal.hello.at for launcher in self.discovery.launchers.values())
        return None if self.runs or any(at > ended.left_at for at in starts) else ended

    def views(
        self, run: str | None = None, ranks: Collection[int] | None = None
    ) -> list[WorkerView]:
        return [
            worker.view()
            for name, workers in sorted(self.runs.items())
            for rank, worker in sorted(workers.items())
            if run in (None, name) and (ranks is None or rank in ranks)
        ]

    def exposition(self, views: Sequence[WorkerView], runs: Iterable[str]) -> Exposition:
        """Those workers' series, the host's own, and the series of ``runs`` as whole jobs."""
        others: list[Collect] = [source.samples for source in self.discovery.host_sources.sources]
        for run in runs:
            monitor = self.jobs[run]
            others.append(functools.partial(job_metrics.of_job, monitor, self.scrapers))
            others.append(functools.partial(events.samples, monitor))
            others += [functools.partial(sink.samples, monitor.job) for sink in self.sinks]
        return Exposition(views, others)

    def metrics(self) -> Iterable[Family]:
        return self.exposition(self.views(), self.jobs).collect()

    async def follow(self, *, until_empty: bool) -> None:
        while True:
            self.refresh()
            if until_empty and not self.discovery.workers and not self.discovery.launchers:
                return
            await next_tick(min((monitor.tick() for monitor in self.jobs.values()), default=TICK))

    def refresh(self) -> None:
        discovery = self.discovery
        discovery.refresh()
        for run, workers in list(self.runs.items()):
            if run not in self.jobs:
                job = JobClient(run, self.listen, self._caller, self.clock)
                act = functools.partial(dispatch, self.sinks)
                self.jobs[run] = JobMonitor(job, act, self.scrapers)
            monitor = self.jobs[run]
            monitor.update(workers)
            self.ended.follow(monitor)
            self.past_incident_dirs[monitor.job.incident_dir] = None
            discovery.judge_endings(run, monitor.verdicts.has_explained)
        for run, workers in list(self.runs.items()):
            if all(map(self._may_drop, workers.values())):
                discovery.drop_run(run)
        for run in self.jobs.keys() - self.runs.keys():
            monitor = self.jobs.pop(run)
            self._stop(monitor)
            self.ended.add(monitor)
        notes = {run: events.stopping(monitor) for run, monitor in self.jobs.items()}
        self.targets.update(discovery.launchers.values(), discovery.workers.values(), notes)
        # A finished `rankwatch run` waits until its directory is gone.
        for name, launcher in list(discovery.launchers.items()):
            if launcher.is_running:
                continue
            if launcher.journal.gone_at is None and self._must_wait(launcher):
                own = [w for w in discovery.workers.values() if w.launcher is launcher]
                launcher.ask_to_wait(has_failure=any(worker.failure for worker in own))
            else:
                discovery.drop_launcher(name)

    async def outlast_cancellation(self) -> None:
        """Some schedulers signal the agent along with its job, which still needs a last scrape."""
        began = self.clock()
        while (waited := self.clock() - began) < LAST_SCRAPE_AFTER_STOP:
            self.refresh()
            is_cancelled = Event.CANCELLED in map(events.current, self.jobs.values())
            if not self.jobs or (waited > _SIGNALLED_WITHIN and not is_cancelled):
                return
            await next_tick(TICK)

    async def prepare_to_leave(self) -> None:
        await self.targets.close()  # first, since a scheduler's SIGKILL may follow soon
        for sink in self.sinks:
            await sink.close()

    async def close(self) -> None:
        for monitor in self.jobs.values():
            self._stop(monitor)
        await self.discovery.close()
        await self._last_saves.wait()

    def _stop(self, monitor: JobMonitor) -> None:
        monitor.stop()
        self._last_saves.start(monitor.lost_time.close())

    def _was_seen(self, worker: Worker) -> bool:
        """Whether scrapers and sinks have had their chance to see how the worker ended."""
        info, since, now = worker.info, worker.final_since, self.clock()
        is_over = worker.journal.gone_at is not None or (info.shutdown and info.shutdown.may_stay)
        if since is None or not is_over:
            return False
        verdicts, evictions = self.jobs[info.run].verdicts, self.jobs[info.run].evictions
        if verdicts.is_busy or evictions.is_busy:
            return False
        since = max(since, verdicts.pages.changed_at, evictions.found_at)
        if any(sink.needs_time_for(since) for sink in self.sinks):
            return False
        if now - since >= info.linger:
            return True
        if worker.failure and self.scrapers.is_awaited(now):
            return False
        # A cancelled job should leave quickly, so it waits only for a scrape that is sure to come.
        stop_at = worker.stop_requested_at
        is_cancelled, times = stop_at is not None, 2 if worker.failure else 1
        if stop_at is not None and not worker.failure:
            # As the grace period runs out, a scrape that showed it being stopped has to do.
            stopped_for = time.monotonic() - stop_at
            if LAST_SCRAPE_AFTER_STOP - _LEAVING_TAKES < stopped_for < MAX_LAST_STEPS_TIME:
                since = now - stopped_for + _STOP_SHOWS_WITHIN
        return self.scrapers.have_seen(
            info.run, info.rank, since=since, times=times, now=now, periodic_only=is_cancelled
        )

    def _may_drop(self, worker: Worker) -> bool:
        since = worker.final_since
        if since is None or not self._was_seen(worker):
            return False
        # A launcher that still runs may restart the job, or say that this was a cancellation.
        is_undecided = worker.failure and worker.launcher and worker.launcher.is_running
        return not is_undecided or self.clock() - since >= worker.info.linger

    def _must_wait(self, launcher: Launcher) -> bool:
        """The launcher's exit ends the container or the Slurm step, and this agent with it."""
        for workers in self.runs.values():
            own = [w for w in workers.values() if w.launcher is launcher and w.has_ended]
            others_go_on = not all(worker.has_ended for worker in workers.values())
            if others_go_on and not any(worker.failure for worker in own):
                continue
            if not all(map(self._was_seen, own)):
                return True
        return self.targets.is_withdrawing
