"""The workers and launchers of this host: finding them, and judging their ends together."""

import asyncio
import contextlib
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from rankwatch import plugins
from rankwatch.agent import logs
from rankwatch.agent.scheduling import Tasks
from rankwatch.agent.sources.base import HostSource
from rankwatch.agent.sources.host import HostEvidence
from rankwatch.agent.sources.oom_kills import OomKills
from rankwatch.agent.sources.poller import Poller
from rankwatch.agent.workers import endings
from rankwatch.agent.workers.journal_reader import JournalReader
from rankwatch.agent.workers.launcher import Launcher
from rankwatch.agent.workers.worker import Worker
from rankwatch.records import RecordError
from rankwatch.records.journal import Settings

# A worker that makes progress is polled twice a second, also while others need more.
_POLL_EVERY = 0.375


class Discovery:
    def __init__(self, directory: Path, defaults: Settings, clock: Callable[[], float]) -> None:
        self.runs: dict[str, dict[int, Worker]] = {}
        """The one worker that stands for each rank of each job."""
        self.workers: dict[str, Worker] = {}
        """Every process that has a worker's journal, by the name of its directory."""
        self.launchers: dict[str, Launcher] = {}
        kinds = plugins.subclasses(HostSource, "rankwatch.agent.sources")
        self.host_sources = Poller((kind(clock) for kind in kinds), clock)
        self.evidence = self.host_sources.get(HostEvidence)
        self._directory, self._defaults, self._clock = directory, defaults, clock
        self._began = time.monotonic()
        self._ignored: set[str] = set()
        self._reads, self._stops = Tasks(logs.warn_once), Tasks(logs.warn_once)

    def refresh(self) -> None:
        for source in self.host_sources.due():
            self._reads.start(self.host_sources.read(source))
        self._discover()
        for launcher in self.launchers.values():
            launcher.poll()
        for workers in self.runs.values():
            # A rank that is held while others of its job run is frozen, and not suspended.
            # So while all is well, only the first is looked at.
            living = [worker for worker in workers.values() if not worker.has_ended]
            is_suspended = all(worker.scheduler.holds_worker() for worker in living)
            for worker in living:
                worker.set_suspended(is_suspended)
        for worker in list(self.workers.values()):
            if self._clock() - worker.polled_at > _POLL_EVERY or not worker.is_progressing:
                worker.poll()
            if worker.journal.is_detached:
                self._drop(worker)
        self._assign_ranks()
        has_gpus = any(worker.info.gpu_uuid for worker in self.workers.values())
        self.evidence.set_needs(has_workers=bool(self.workers), has_gpus=has_gpus)

    def judge_endings(self, run: str, is_explained: Callable[[Worker], bool]) -> None:
        workers, oom_kills = self.runs[run].values(), self.host_sources.get(OomKills)
        ended = {worker: worker.outcome.ending() for worker in workers if worker.outcome}
        for worker, failure in zip(ended, endings.judge(list(ended.values())), strict=True):
            was_just_killed = worker.final_since is None and ended[worker].status == -signal.SIGKILL
            in_cgroup = was_just_killed and worker.witness.oom_kill_just_happened()
            is_oom = oom_kills.just_happened() if in_cgroup is None else in_cgroup
            worker.set_judgement(failure, is_explained=is_explained(worker), is_oom=is_oom)

    def drop_run(self, run: str) -> None:
        for worker in self.runs.pop(run).values():
            self._drop(worker)

    def drop_launcher(self, name: str) -> None:
        journal = self.launchers.pop(name).journal
        journal.remove()
        journal.close()

    async def close(self) -> None:
        """The journals stay, for the next agent."""
        for worker in list(self.workers.values()):
            self._release(worker)
        for launcher in self.launchers.values():
            launcher.journal.close()
        self._reads.cancel()
        self.evidence.close()
        await self._stops.wait()

    def _discover(self) -> None:
        try:
            names = set(os.listdir(self._directory))
        except OSError:
            return
        self._ignored &= names
        # Launchers sort first, so that their workers find them.
        for name in sorted(names - self.workers.keys() - self.launchers.keys() - self._ignored):
            try:
                if name.startswith("launcher-"):
                    self.launchers[name] = Launcher(JournalReader(self._directory / name))
                elif name.startswith("worker-"):
                    self._adopt(JournalReader(self._directory / name))
            except FileNotFoundError:
                pass  # its process is writing the journal again, after a cleaner removed it
            except (OSError, RecordError) as error:
                self._ignored.add(name)
                logs.warn_once(f"ignoring {self._directory / name}: {error}")

    def _adopt(self, journal: JournalReader) -> None:
        launcher = self.launchers.get(journal.hello.launcher or "")
        is_awaited = launcher is not None and launcher.journal.is_alive()
        if not journal.is_alive() and not is_awaited and journal.hello.at < self._began:
            # It was left by a job that ended long ago. Reporting it now would be a false page.
            journal.close()
            journal.remove()
            return
        worker = Worker(journal, launcher, self._defaults, self.host_sources, self._clock)
        self.workers[journal.name] = worker
        worker.poll()
        worker.start()
        if journal.process and journal.process.pidfd is not None:
            # Most kernels forget the exit status as soon as the launcher collects it.
            asyncio.get_running_loop().add_reader(journal.process.pidfd, self._on_exit, worker)

    def _on_exit(self, worker: Worker) -> None:
        _stop_watching(worker.journal)
        worker.poll()
        if worker.outcome and worker.outcome.ending().is_failure:
            for other in self.runs.get(worker.info.run, {}).values():
                other.note_peer_death()

    def _assign_ranks(self) -> None:
        parents = {name for worker in self.workers.values() for name in worker.info.hello.ancestors}
        candidates: dict[tuple[str, int], list[Worker]] = defaultdict(list)
        for name, worker in list(self.workers.items()):
            info = worker.info
            lacks_tls = info.settings.tls_cert_file and not self._defaults.tls_cert_file
            # A process that starts a rank and never joins a group itself is that rank's launcher.
            if info.identity and not lacks_tls and (name not in parents or worker.has_joined):
                candidates[info.run, info.rank].append(worker)
            elif worker.has_ended:
                self._drop(worker)
        runs: dict[str, dict[int, Worker]] = defaultdict(dict)
        restarted_at: dict[str, float] = {}
        for (run, rank), workers in candidates.items():
            chosen, *others = sorted(workers, key=_precedence) if workers[1:] else workers
            runs[run][rank], hello = chosen, chosen.info.hello
            for other in others:
                if other.outcome:
                    if other.outcome.ending().at < hello.at:
                        restarted_at[run] = hello.at
                    self._drop(other)
                elif other.has_joined:
                    pids = f"{other.info.hello.pid} has the run and rank of process {hello.pid}"
                    message = f"process {pids}, and is not exported; give each job its own --run"
                    logs.warn_once(message, run, rank)
        for run, at in restarted_at.items():  # the old attempt's other ranks may never come back
            for rank, worker in list(runs[run].items()):
                if worker.outcome and worker.outcome.ending().at < at:
                    self._drop(runs[run].pop(rank))
        self.runs = {run: workers for run, workers in runs.items() if workers}

    def _drop(self, worker: Worker) -> None:
        if worker.outcome and not worker.journal.is_detached and worker.info.identity:
            logs.info(worker.outcome.ending().describe(), worker.info.run, worker.info.rank)
        worker.journal.remove()
        self._ignored.add(worker.journal.name)
        self._release(worker)

    def _release(self, worker: Worker) -> None:
        del self.workers[worker.journal.name]
        _stop_watching(worker.journal)
        worker.journal.close()
        self._stops.start(worker.stop())


def _stop_watching(journal: JournalReader) -> None:
    if journal.process and journal.process.pidfd is not None:
        with contextlib.suppress(OSError):
            asyncio.get_running_loop().remove_reader(journal.process.pidfd)


def _precedence(worker: Worker) -> tuple[bool, bool, float]:
    """Live workers come first, then those that joined, then the oldest live or the newest ended."""
    at = worker.info.hello.at
    return worker.has_ended, not worker.has_joined, -at if worker.has_ended else at
