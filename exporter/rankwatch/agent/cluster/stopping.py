"""Stopping a hung job on all of its hosts. Each host goes by its own settings and its own ranks."""

import asyncio
import math
import time
from collections.abc import Iterable, Mapping

import msgspec

from rankwatch.agent.cluster import job_log, kill
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.cluster.roster import Peer
from rankwatch.agent.evidence.gather import Question
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers.journal_reader import Stop
from rankwatch.agent.workers.worker import Worker
from rankwatch.catalogue import State
from rankwatch.diagnosis import stuck
from rankwatch.ranks import from_spans
from rankwatch.records.snapshot import Snapshot

_CANCELLING_TAKES = 60.0
_REACHED_WITHIN, _TIME_PER_HOST = 1.0, 0.008
_CALL_TIMEOUT = 5.0
_CALLS_AT_ONCE = 256
_MAX_DELAY = 120.0


class Order(msgspec.Struct, frozen=True):
    stop: Stop
    message: str
    workers: tuple[str, ...]
    """The names of their journals, so that a late order cannot end the job's next attempt."""
    delay: float
    """How long the ranks stay frozen before the kill, so that the order reaches every host."""


def is_asked_for(worker: Worker) -> bool:
    return worker.info.settings.on_stuck == "stop"


def objection(snapshots: Iterable[Snapshot]) -> str | None:
    """What a live rank does that may yet end well, even if it has lasted long enough to page."""
    for one in snapshots:
        if not one.end and (doing := _may_end_well(one)):
            return f"rank {one.rank} {doing}"
    return None


def _may_end_well(snapshot: Snapshot) -> str | None:
    stall = snapshot.stall
    if pause := snapshot.phase or snapshot.overdue or (stall and stall.pause):
        return f"is in the phase {pause}"
    if stall and stall.is_working:
        return "is working"
    if snapshot.joined and not stuck.is_suspect(snapshot.waited):
        return "has made progress lately"
    is_waiting = snapshot.blocked or snapshot.in_rendezvous or snapshot.waited_seconds is not None
    is_held = is_waiting or snapshot.state in (State.FROZEN, State.GIL)
    if not is_held and (stall is None or stall.is_working is None):
        return "may be working, which could not be measured"
    return None


def _refusal(worker: Worker) -> str | None:
    if not is_asked_for(worker):
        return "it was not started with --on-stuck stop; give the option on every host"
    asked_at = worker.launcher.stop_requested_at if worker.launcher else None
    if asked_at is not None and time.monotonic() - asked_at < _CANCELLING_TAKES:
        return "its launcher has been told to stop it already"
    if worker.view().is_paused:  # snapshots do not show this, and it holds back the page too
        return "it has only just left a pause"
    return kill.obstacle(worker)


async def _consent(worker: Worker) -> str:
    if why := _refusal(worker):
        raise Unavailable(why)
    return worker.journal.name


CONSENT = Question("consent-to-stop", str, _consent)
"""A worker that may be stopped answers with the name that an order must give."""


class Stops:
    """This host's part in stopping one job."""

    def __init__(self, job: JobClient) -> None:
        self._job = job
        self._kill_at = -math.inf
        self._killed: set[str] = set()
        self._has_checked = False

    async def stop_everywhere(self, stop: Stop, message: str, consents: Mapping[int, str]) -> bool:
        """Returns False, with nothing done, if this host's own ranks have just moved on."""
        job, turns = self._job, asyncio.Semaphore(_CALLS_AT_ONCE)
        shares = {peer: _names(consents, from_spans(peer.spans)) for peer in job.roster.others}
        shares = {peer: names for peer, names in shares.items() if names}
        delay = _REACHED_WITHIN + _TIME_PER_HOST * len(shares) if shares else 0.0
        if await self.obey(Order(stop, message, _names(consents, job.workers), delay)):
            return False

        async def send(peer: Peer, names: tuple[str, ...]) -> None:
            try:
                async with turns:
                    order = Order(stop, message, names, delay)
                    refusal = await job.call(peer, "stop", order, str, _CALL_TIMEOUT)
            except Unavailable as error:
                refusal = str(error)
            if refusal:
                job.warn(f"the ranks on {peer.hostname} are left to their launcher: {refusal}")

        await asyncio.gather(*(send(peer, names) for peer, names in shares.items()))
        return True

    async def obey(self, order: Order) -> str:
        """Returns why it does not, or else nothing. The sender's word alone stops no rank."""
        job, workers = self._job, self._job.workers.values()
        named = [worker for worker in workers if worker.journal.name in order.workers]
        if not named or any(not (worker.has_ended or worker in named) for worker in workers):
            return "the order is not for the ranks that run here now"
        why = next(filter(None, map(_refusal, named)), None)
        if why := why or objection(worker.snapshot() for worker in named):
            return why
        await job_log.tell(job, "error", order.message)
        self._kill_at = job.clock() + min(_MAX_DELAY, order.delay)
        doomed = _still_there(named)
        for worker in doomed:
            worker.journal.note_stop(order.stop)
        kill.freeze(doomed)
        return ""

    async def step(self) -> None:
        """An agent that starts again also finishes here what the one before it began."""
        workers = _still_there(self._job.workers.values())
        doomed = [w for w in workers if w.journal.stop and w.journal.name not in self._killed]
        if doomed and self._job.clock() >= self._kill_at:
            self._killed = {worker.journal.name for worker in workers if worker.journal.stop}
            await kill.kill(doomed)
        if not self._has_checked and (asking := next(filter(is_asked_for, workers), None)):
            self._has_checked = True
            if why := kill.obstacle(asking):
                message = f"--on-stuck stop will not be able to end rank {asking.info.rank}: {why}"
                await job_log.tell(self._job, "warning", message)


def _still_there(workers: Iterable[Worker]) -> list[Worker]:
    """A process can hang in torch's teardown after its script has ended."""
    return [worker for worker in workers if worker.journal.gone_at is None]


def _names(consents: Mapping[int, str], ranks: Iterable[int]) -> tuple[str, ...]:
    return tuple(consents[rank] for rank in ranks if rank in consents)
