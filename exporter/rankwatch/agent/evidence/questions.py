"""Everything that can be asked of each rank of a job. The names are part of the wire format."""

import asyncio
import functools
import re
from collections.abc import Awaitable
from typing import Any

import msgspec

from rankwatch.agent.evidence import profiles, stacks, traces
from rankwatch.agent.evidence.gather import Question
from rankwatch.agent.sources.stacks import StackSource
from rankwatch.agent.sources.wait_counters import WaitCounters
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers.worker import Worker
from rankwatch.catalogue import Reason, State
from rankwatch.options import SOURCE_NAME
from rankwatch.records.incident import HostReport, WorkerDetails
from rankwatch.records.replies import Stacks, WaitCounter
from rankwatch.records.snapshot import Site, Snapshot, read_snapshot

_READ_TIMEOUT = 2.0


class Health(msgspec.Struct, frozen=True):
    run: str
    rank: int
    host: str
    state: State
    healthy: bool
    reason: Reason | None
    detail: str | None


def health_of(worker: Worker) -> Health:
    info, found = worker.info, worker.view().condition
    who = info.run, info.rank, info.hello.host
    return Health(*who, found.state, found.is_healthy, found.reason, found.detail or None)


async def _health(worker: Worker) -> Health:
    return health_of(worker)


async def _cached_snapshot(worker: Worker) -> Snapshot:
    return worker.snapshot()


async def _snapshot_with_stack(worker: Worker) -> Snapshot:
    if worker.view().progress.is_quiet:
        await _attempt(_read_stale_stack(worker), worker.witness.look())
    elif worker.has_ended:
        await worker.witness.look()
    return worker.snapshot()


async def _read_stale_stack(worker: Worker) -> None:
    if not worker.has_ended and worker.source(StackSource).is_stale:
        await worker.read_source(worker.source(StackSource))


async def _read_stack(worker: Worker) -> bool:
    await _attempt(_read_stale_stack(worker))
    return True


async def _read_device_entries(worker: Worker) -> bool:
    """Through torch's server, so that a hung driver holds no GIL."""
    if not worker.has_ended and worker.view().progress.is_quiet:
        readable = (r for r in worker.recorders() if r.calls_device and r.may_read_unasked)
        await _attempt(*(worker.read_trace(r.trace_request()) for r in readable if r.handler))
    return True


async def _fresh_snapshot(worker: Worker) -> Snapshot:
    is_quiet = worker.view().progress.is_quiet and worker.source(StackSource).is_stale
    stack = _read_stale_stack(worker) if is_quiet else stacks.take(worker)
    await _attempt(stack, traces.take(worker), worker.witness.look(afresh=True))
    return worker.snapshot(history=None)


async def _attempt(*reads: Awaitable[object]) -> None:
    """The worker keeps what they find. A snapshot goes without those that fail or are late."""
    await asyncio.wait([asyncio.gather(*reads, return_exceptions=True)], timeout=_READ_TIMEOUT)


async def _wait_counters(worker: Worker) -> dict[str, WaitCounter]:
    worker.require_running()
    counters = worker.source(WaitCounters)
    if counters.is_supported() is None:
        raise Unavailable("it has not loaded torch yet")
    if not counters.is_supported():
        raise Unavailable("this torch does not publish its wait counters; that came in 2.10")
    await worker.read_source(counters)
    return dict(sorted(counters.counters.items()))


async def _time_spent(worker: Worker) -> list[tuple[Site, float]]:
    """A rank that has made no whole steps is where its stack is."""
    if shares := worker.time_spent.stretches.by_site():
        return shares
    site = (await _snapshot_with_stack(worker)).site
    return [(site, 1.0)] if site else []


async def _details(worker: Worker) -> WorkerDetails:
    info, view = worker.info, worker.view()
    report = info.shutdown or (
        view.stack.inside.raised if view.stack and view.stack.raised else None
    )
    return WorkerDetails(
        host=info.hello.host,
        pid=info.hello.pid,
        attempt=info.hello.attempt,
        torch=info.torch.version if info.torch else None,
        python=info.hello.python,
        rankwatch=info.hello.rankwatch,
        state=view.condition.state,
        end=worker.end(),
        exception=report.traceback if report else None,
        history=worker.history(),
    )


async def _host_report(worker: Worker) -> HostReport:
    await worker.witness.look(afresh=True)
    return worker.witness.report()


async def _user_source(name: str, worker: Worker) -> Any:
    worker.require_running()
    if worker.client.probe_is_late:
        raise Unavailable("Python cannot run in the worker")
    give_up_at, request = worker.clock() + _READ_TIMEOUT, "source"
    while worker.clock() < give_up_at:
        _, parts = await worker.client.probe.ask(f"{request} {name}")
        if "value" in parts:
            try:
                value = msgspec.json.decode(parts["value"])
                return msgspec.msgpack.decode(msgspec.msgpack.encode(value))
            except (msgspec.MsgspecError, OverflowError, RecursionError) as error:
                raise Unavailable(f"what it returned cannot be passed on: {error}") from None
        request = "source-again"
    raise Unavailable(f"it did not return within {_READ_TIMEOUT:g} s")


@functools.lru_cache(maxsize=256)
def user_source(name: str) -> Question[Any]:
    return Question(f"source {name}", object, functools.partial(_user_source, name))


@functools.lru_cache(maxsize=16)
def profile(milliseconds: int) -> Question[bytes]:
    read = functools.partial(profiles.profile, min(milliseconds / 1000, profiles.MAX_SECONDS))
    return Question(f"profile {milliseconds}", bytes, read)


@functools.cache
def stacks_with(*, native: bool, subprocesses: bool) -> Question[Stacks]:
    read = functools.partial(stacks.take, native=native, subprocesses=subprocesses)
    return Question("stacks" + "-native" * native + "-subprocesses" * subprocesses, Stacks, read)


def by_name(name: str) -> Question[Any] | None:
    kind, _, rest = name.partition(" ")
    if kind == "profile" and re.fullmatch("[0-9]{1,6}", rest):
        return profile(int(rest))
    if kind == "source" and SOURCE_NAME.fullmatch(rest):
        return user_source(rest)
    return _BY_NAME.get(name)


def _trace(depth: traces.Depth, *, asked: bool) -> Question[bytes]:
    name = f"trace-{depth.name.lower()}{'' if asked else '-unasked'}"
    return Question(name, bytes, functools.partial(traces.take_packed, depth=depth, asked=asked))


HEALTH = Question("health", Health, _health)
DETAILS = Question("details", WorkerDetails, _details)
HOST = Question("host", HostReport, _host_report)
WAIT_COUNTERS = Question("wait-counters", dict[str, WaitCounter], _wait_counters)
TIME_SPENT = Question("time-spent", list[tuple[Site, float]], _time_spent)
CACHED_SNAPSHOT = Question("glance", Snapshot, _cached_snapshot, read_snapshot)
"""From what the agent has already read, so it costs the worker nothing."""
SNAPSHOT = Question("snapshot", Snapshot, _snapshot_with_stack, read_snapshot)
"""The same, with the stack of a quiet worker."""
FRESH_SNAPSHOT = Question("thorough-snapshot", Snapshot, _fresh_snapshot, read_snapshot)
"""Reads the worker's trace and stacks first. It is only for a person's request."""
READ_STACK = Question("read-stack", bool, _read_stack)
"""Has the stack read also of a worker that seems to make progress, for its next snapshots."""
READ_DEVICE_ENTRIES = Question("read-device-entries", bool, _read_device_entries)
"""Has the older NCCL backend's entries read although its status shows nothing in flight."""
TRACE = _trace(traces.Depth.BEST, asked=True)
INCIDENT_TRACES = {
    asked: (_trace(traces.Depth.PLAIN, asked=asked), _trace(traces.Depth.FRAMES, asked=asked))
    for asked in (False, True)
}
STACKS = stacks_with(native=False, subprocesses=False)
STACKS_WITH_CHILDREN = stacks_with(native=False, subprocesses=True)
NATIVE_STACKS_UNASKED = Question("stacks-native-unasked", Stacks, stacks.take_native_unasked)

# Another agent may ask any of the questions above by its name.
_FIXED: list[Question[Any]] = [
    *(value for value in globals().values() if isinstance(value, Question)),
    *(question for pair in INCIDENT_TRACES.values() for question in pair),
    *(stacks_with(native=n, subprocesses=s) for n in (False, True) for s in (False, True)),
]
_BY_NAME = {question.name: question for question in _FIXED}
