"""Saving one incident: the safest evidence first, and each piece as it arrives."""

import asyncio
import contextlib
import copy
import datetime
import socket
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

import rankwatch
from rankwatch.agent import memory
from rankwatch.agent.cluster.asking import DEADLINE
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.evidence import questions, stacks, traces
from rankwatch.agent.evidence.gather import Answers, Question, is_late
from rankwatch.agent.monitor.incident_trigger import Incident
from rankwatch.agent.scheduling import on_disk
from rankwatch.agent.sinks.incidents import storage
from rankwatch.catalogue import State
from rankwatch.diagnosis.verdict import Cause, Status, Verdict
from rankwatch.options import DEFAULT_INCIDENT_BYTES, DEFAULT_INCIDENT_KEEP, read_token
from rankwatch.ranks import by_reason, to_ranges
from rankwatch.records import incident, trace
from rankwatch.records.snapshot import Snapshot

_BATCH = 256
_STEP_TIMEOUT = 60.0
_RETRY_AFTER = 2.0
_MAX_NATIVE = _MAX_PARENTS = 4
_MAX_RANKS = 2048
_LEFT_OUT = f"an incident holds the {_MAX_RANKS} ranks that are nearest to the culprits"

_Write = Callable[[str, Mapping[int, Any]], Awaitable[None]]


class Capture:
    def __init__(self, job: JobClient, trigger: str) -> None:
        self.problem: str | None = None
        self._job = job
        self._workers = dict(job.workers)
        self._has_verdict = False
        self._traced: set[int] = set()
        self._settings = job.settings
        self._max_bytes = job.settings.incident_bytes or DEFAULT_INCIDENT_BYTES
        began = datetime.datetime.fromtimestamp(time.time(), datetime.timezone.utc)
        now = began.isoformat(timespec="milliseconds")
        self._manifest = incident.Manifest(
            incident.FORMAT, "", job.run, trigger, now, socket.gethostname(), rankwatch.__version__
        )
        self._folder: storage.Folder | None = None
        self._gathered: dict[str, Answers[Any]] = defaultdict(Answers)
        self._hosts: dict[str, dict[str, incident.HostReport]] = defaultdict(dict)
        self._writing = asyncio.Lock()

    async def run(self, event: Incident) -> None:
        """A disk that is full or missing raises nothing. ``problem`` then says what is wrong."""
        try:
            event.path = await self._open()
            event.opened.set()
            here = set(self._workers)
            elsewhere = set() if event.only_here else set(range(self._job.world_size or 0)) - here
            # Side by side, so that a lost host does not hold up this one's evidence.
            await asyncio.gather(
                self._save_verdict(event),
                self._save_ranks(sorted(here), event.local_part_saved),
                self._save_other_hosts(elsewhere, event),
            )
            await self._save_stacks_of_children(*await event.diagnosis())
            await self._save_native_stacks(*await event.diagnosis())
            self._manifest.complete = self.problem is None and not self._has_missed_a_trace()
            await self._save_report()
            await self._save_manifest()
            # An incident that could not be written must not cost an old one.
            if self._has_verdict and self._folder:
                keep = self._settings.incident_keep or DEFAULT_INCIDENT_KEEP
                await on_disk(storage.prune, event.path, keep, self._max_bytes)
        except OSError as error:
            self._note(error)

    async def add_endings(self, verdict: Verdict) -> None:
        await self._write(incident.FINAL_VERDICT, self._json(verdict))
        everyone = {*range(self._job.world_size or 0), *self._workers}
        answers = await self._job.ask(questions.DETAILS, _nearest(everyone, verdict))
        ended = {rank: found for rank, found in answers.found.items() if found.end}
        await self._write(incident.ENDINGS, self._json(ended))
        await self._step("final-hosts", questions.HOST, sorted(answers.found), self._write_hosts)
        await self._save_report()

    async def add_outcome(self, outcome: incident.Outcome) -> None:
        self._manifest.outcome = outcome
        await self._save_manifest()
        await self._save_report()

    async def add_timers(self, saved: asyncio.Event) -> None:
        self._note_expired()
        await self._save_ranks(sorted(self._workers), saved)
        await self._save_manifest()
        await self._save_report()

    def _note_expired(self) -> None:
        self._manifest.expired = {n: w.expiry for n, w in self._workers.items() if w.expiry}

    async def _open(self) -> Path:
        arguments = self._job.incident_dir, self._job.run, self._manifest.trigger, self._max_bytes
        folder = await on_disk(storage.Folder, *arguments, self._settings.incident_group)
        if folder.warning:
            self._job.warn(folder.warning)
            self._job.notify("warning", folder.warning)
        self._manifest.id = folder.path.name
        self._note_expired()
        try:
            await on_disk(folder.begin, self._json(self._manifest), self._job.token_files)
        except OSError:
            await on_disk(folder.remove)
            raise
        self._folder = folder
        return folder.path

    async def _save_verdict(self, event: Incident) -> None:
        verdict, snapshots = await event.diagnosis()
        self._manifest.summary = verdict.summary
        verdict = verdict.with_incident(event.place or "")
        self._has_verdict = await self._write(incident.VERDICT, self._json(verdict))
        if len(snapshots) > _MAX_RANKS:
            kept = self._choose("snapshots", {snapshot.rank for snapshot in snapshots}, verdict)
            by_rank = {snapshot.rank: snapshot for snapshot in snapshots}
            snapshots = [by_rank[rank] for rank in sorted(kept)]
        await self._write(incident.SNAPSHOTS, self._json(snapshots))
        await self._save_manifest()
        await event.local_part_saved.wait()
        await self._save_report()  # a first one, since the agent may not live to the capture's end

    async def _save_other_hosts(self, ranks: Collection[int], event: Incident) -> None:
        order = sorted(ranks)
        if len(order) > _BATCH:  # not all may fit, so those that matter go first
            order = self._choose("ranks", ranks, (await event.diagnosis())[0])
        await self._save_ranks(order, asyncio.Event())

    async def _save_ranks(self, order: Sequence[int], saved: asyncio.Event) -> None:
        if self._manifest.trigger in incident.WITHOUT_TRACES:
            await self._step("stacks", questions.STACKS, order, self._write_stacks)
            saved.set()
            return
        plain, framed = questions.INCIDENT_TRACES[self._manifest.trigger == "request"]
        limit = DEADLINE + traces.deadline(self._workers.values())
        await self._step("trace", plain, order, self._write_traces, limit)
        await self._step("stacks", questions.STACKS, order, self._write_stacks)
        await self._step("trace-with-frames", framed, order, self._write_traces, limit)
        saved.set()
        await self._step("workers", questions.DETAILS, order, self._write_json)
        await self._step("hosts", questions.HOST, order, self._write_hosts)
        await self._step("wait-counters", questions.WAIT_COUNTERS, order, self._write_json)
        for name in sorted({n for w in self._workers.values() for n in w.user_sources}):
            await self._step(f"source-{name}", questions.user_source(name), order, self._write_json)
        await self._step_again("stacks", questions.STACKS, self._write_stacks, order)
        await self._step_again("trace-with-frames", framed, self._write_traces, order, limit)

    async def _step_again(
        self,
        name: str,
        question: Question[Any],
        write: _Write,
        ranks: Collection[int],
        deadline: float = DEADLINE,
    ) -> None:
        """Ask again those that missed the deadline on a busy host, if they are standing still."""
        details = self._gathered["workers"].found
        missed = [
            rank
            for rank in sorted(self._gathered[name].errors.keys() & details.keys() & set(ranks))
            if details[rank].state in (State.STUCK, State.IDLE)
        ]
        if missed:
            await asyncio.sleep(_RETRY_AFTER)
            await self._step(name, question, missed, write, deadline)

    def _has_missed_a_trace(self) -> bool:
        """Whether one that a rank could have given came too late. A frozen rank has none."""
        errors = self._gathered["trace"].errors
        return any(is_late(errors[rank]) for rank in errors.keys() - self._traced)

    def _choose(self, step: str, ranks: Collection[int], verdict: Verdict) -> list[int]:
        chosen = _nearest(ranks, verdict)
        if rest := set(ranks).difference(chosen):
            self._manifest.missing[step] = {to_ranges(rest): _LEFT_OUT}
        return chosen

    async def _save_stacks_of_children(self, verdict: Verdict, ranks: Sequence[Snapshot]) -> None:
        """Such as DataLoader workers. Each takes a run of py-spy, so only a few ranks are asked."""
        living = {snapshot.rank for snapshot in ranks if not snapshot.end}
        if self._manifest.trigger == "periodic" or not living:
            return
        question, chosen = questions.STACKS_WITH_CHILDREN, _nearest(living, verdict)[:_MAX_PARENTS]
        answers = await self._job.ask(question, chosen, stacks.SLOW_DEADLINE)
        found = answers.found.items()
        if parents := {n: s for n, s in found if len({thread.pid for thread in s.threads}) > 1}:
            await self._write_stacks("stacks", parents)

    async def _save_native_stacks(self, verdict: Verdict, snapshots: Sequence[Snapshot]) -> None:
        """These pause a worker, so only a few ranks that are confirmed stuck are asked."""
        if verdict.status is not Status.STUCK or self._manifest.trigger != "stuck":
            return
        blamed = [found.rank for found in verdict.culprits if found.cause is not Cause.FROZEN]
        waiting = [snapshot.rank for snapshot in snapshots if snapshot.state is State.STUCK]
        running = {snapshot.rank for snapshot in snapshots if not snapshot.end}
        ranks = list(running.intersection([*blamed[: _MAX_NATIVE - 1], *waiting[:1]]))
        question = questions.NATIVE_STACKS_UNASKED
        await self._step("native-stacks", question, ranks, self._write_stacks, stacks.SLOW_DEADLINE)

    async def _step(
        self,
        name: str,
        question: Question[Any],
        ranks: Sequence[int],
        write: _Write,
        deadline: float = DEADLINE,
    ) -> None:
        gathered, give_up_at = self._gathered[name], self._job.clock() + _STEP_TIMEOUT
        for start in range(0, len(ranks), _BATCH):
            if self._job.clock() > give_up_at:
                gathered.errors |= dict.fromkeys(ranks[start:], "the step ran out of time")
                break
            answers = await self._job.ask(question, ranks[start : start + _BATCH], deadline)
            gathered.errors |= answers.errors
            for rank in answers.found:
                gathered.errors.pop(rank, None)
            if answers.found:
                await write(name, answers.found)
        if gathered.errors:
            reasons = by_reason(gathered.errors).items()
            self._manifest.missing[name] = {to_ranges(ranks): why for why, ranks in reasons}
            await self._save_manifest()
        else:
            self._manifest.missing.pop(name, None)

    async def _write_traces(self, step: str, found: Mapping[int, bytes]) -> None:
        for rank, packed in found.items():
            pickled = await memory.one_at_a_time(trace.to_pickle, packed)
            if await self._write(f"rank_{rank}", pickled):
                self._traced.add(rank)
            else:
                self._gathered[step].errors[rank] = "it could not be written"

    async def _write_json(self, step: str, found: Mapping[int, Any]) -> None:
        gathered = self._gathered[step].found
        gathered |= found
        await self._write(f"{step}.json", self._json(dict(sorted(gathered.items()))))

    async def _write_hosts(self, step: str, found: Mapping[int, incident.HostReport]) -> None:
        """Each rank's answer repeats its host's state, which is kept once."""
        hosts = self._hosts[step]
        for report in found.values():
            earlier = hosts[report.name].ranks if report.name in hosts else {}
            hosts[report.name] = msgspec.structs.replace(report, ranks=earlier | report.ranks)
        await self._write(f"{step}.json", self._json(list(hosts.values())))

    async def _write_stacks(self, step: str, found: Mapping[int, Any]) -> None:
        await self._write_json(step, found)
        gathered = self._gathered[step]
        await self._write(f"{step}.txt", stacks.as_text(gathered.found, gathered.errors).encode())

    async def _save_manifest(self) -> None:
        await self._write(incident.MANIFEST, self._json(self._manifest))

    async def _save_report(self) -> None:
        manifest = copy.deepcopy(self._manifest)  # other steps may change it meanwhile
        await self._change_folder(lambda folder: folder.write_report(manifest))

    async def _write(self, name: str, data: bytes) -> bool:
        return await self._change_folder(lambda folder: folder.write(name, data))

    async def _change_folder(self, change: Callable[[storage.Folder], None]) -> bool:
        async with self._writing:  # in order, so that the latest version of a file stays
            if self._folder is None:
                return False
            try:
                await on_disk(change, self._folder)
            except OSError as error:
                self._note(error)
                if isinstance(error, TimeoutError):  # each further write would wait as long
                    self._folder = None
                return False
        return True

    def _json(self, value: object) -> bytes:
        data = msgspec.json.encode(value) + b"\n"
        for path in self._job.token_files:  # a script may have put it into an exception
            with contextlib.suppress(ValueError):
                if len(token := read_token(Path(path))) >= 6:
                    data = data.replace(msgspec.json.encode(token)[1:-1], b"<hidden>")
        return data

    def _note(self, error: OSError) -> None:
        fix = "free space there, or change --incident-dir or --incident-bytes"
        if isinstance(error, TimeoutError):
            fix = "mend that, or give --incident-dir a local directory"
        self.problem = self.problem or (
            f"cannot write {'all of ' * bool(self._folder)}an incident to {self._job.incident_dir} "
            f"({error.strerror}); {fix}"
        )


def _nearest(ranks: Collection[int], verdict: Verdict) -> list[int]:
    """The culprits, then the ranks around the first, with which it shares its host and groups."""
    blamed = {found.rank for found in verdict.culprits or verdict.stragglers}
    centre = min(blamed, default=0)
    return sorted(ranks, key=lambda rank: (rank not in blamed, abs(rank - centre)))[:_MAX_RANKS]
