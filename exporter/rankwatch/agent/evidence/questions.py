"""Everything that can be asked of each rank of a job."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import msgspec

from rankwatch.agent.evidence import profiles, snapshots, stacks, traces
from rankwatch.agent.evidence.gather import Question
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers.sampler import WAIT_COUNTERS as _COUNTERS_SOURCE
from rankwatch.agent.workers.worker import Worker
from rankwatch.catalogue import Reason, State
from rankwatch.options import SOURCE_NAME
from rankwatch.records.incident import WorkerDetails
from rankwatch.records.replies import Stacks, WaitCounter
from rankwatch.records.snapshot import Site, Snapshot, read_snapshot

_T = TypeVar("_T")
_SOURCE_PATIENCE = 2.0
_BY_NAME: dict[str, Question[Any]] = {}


class Health(msgspec.Struct, frozen=True):
    run: str
    rank: int
    host: str
    state: State
    healthy: bool
    reason: Reason | None
    detail: str | None


def health_of(worker: Worker) -> Health:
    view = worker.view()
    found = view.condition
    return Health(
        view.run,
        view.rank,
        view.host,
        found.state,
        found.is_healthy,
        found.reason,
        found.detail or None,
    )


async def _health(worker: Worker) -> Health:
    return health_of(worker)


async def _wait_counters(worker: Worker) -> dict[str, WaitCounter]:
    worker.require_running()
    reading = worker.sampler.readings().get(_COUNTERS_SOURCE)
    if reading is None:
        raise Unavailable("it has not loaded torch yet")
    if not reading.supported:
        raise Unavailable("this torch does not publish its wait counters; that came in 2.10")
    return await worker.sampler.read_wait_counters()


async def _details(worker: Worker) -> WorkerDetails:
    profile = worker.profile
    return WorkerDetails(
        host=profile.hello.host,
        pid=profile.hello.pid,
        attempt=profile.hello.attempt,
        torch=profile.torch.version if profile.torch else None,
        python=profile.hello.python,
        rankwatch=profile.hello.rankwatch,
        state=worker.view().condition.state,
        end=snapshots.end_of(worker),
        exception=profile.farewell.traceback if profile.farewell else None,
        history=tuple(worker.history),
    )


async def _source(name: str, worker: Worker) -> Any:
    worker.require_running()
    if worker.sampler.probe_is_late:
        raise Unavailable("Python cannot run in the worker")
    give_up_at, request = worker.clock() + _SOURCE_PATIENCE, "source"
    while worker.clock() < give_up_at:
        _, parts = await worker.sampler.probe.ask(f"{request} {name}")
        if "value" in parts:
            try:
                return msgspec.msgpack.decode(
                    msgspec.msgpack.encode(msgspec.json.decode(parts["value"]))
                )
            except (msgspec.MsgspecError, OverflowError, RecursionError) as error:
                raise Unavailable(f"what it returned cannot be passed on: {error}") from None
        request = "source-again"
    raise Unavailable(f"it did not return within {_SOURCE_PATIENCE:g} s")


@functools.lru_cache(maxsize=256)
def source(name: str) -> Question[Any]:
    return Question(f"source {name}", object, functools.partial(_source, name))


@functools.lru_cache(maxsize=16)
def profile(milliseconds: int) -> Question[bytes]:
    read = functools.partial(profiles.profile, min(milliseconds / 1000, profiles.LONGEST))
    return Question(f"profile {milliseconds}", bytes, read)


def stacks_with(*, native: bool = False, subprocesses: bool = False) -> Question[Stacks]:
    return _BY_NAME["stacks" + "-native" * native + "-subprocesses" * subprocesses]


def by_name(name: str) -> Question[Any] | None:
    kind, _, rest = name.partition(" ")
    if kind == "profile" and re.fullmatch("[0-9]{1,6}", rest):
        return profile(int(rest))
    return source(rest) if kind == "source" and SOURCE_NAME.fullmatch(rest) else _BY_NAME.get(name)


def _known(
    name: str,
    shape: type[_T],
    read: Callable[[Worker], Coroutine[Any, Any, _T]],
    decode: Callable[[msgspec.Raw], _T] | None = None,
) -> Question[_T]:
    _BY_NAME[name] = question = Question(name, shape, read, decode)
    return question


def _trace(depth: traces.Depth, *, asked: bool) -> Question[bytes]:
    name = f"trace-{depth.name.lower()}{'' if asked else '-unasked'}"
    return _known(name, bytes, functools.partial(traces.take_packed, depth=depth, asked=asked))


HEALTH = _known("health", Health, _health)
DETAILS = _known("details", WorkerDetails, _details)
WAIT_COUNTERS = _known("wait-counters", dict[str, WaitCounter], _wait_counters)
TIME_SPENT = _known("time-spent", list[tuple[Site, float]], profiles.time_spent)
GLANCE = _known("glance", Snapshot, snapshots.glance, read_snapshot)
SNAPSHOT = _known("snapshot", Snapshot, snapshots.with_stack, read_snapshot)
THOROUGH_SNAPSHOT = _known("thorough-snapshot", Snapshot, snapshots.thorough, read_snapshot)
TRACE = _trace(traces.Depth.BEST, asked=True)
INCIDENT_TRACES = {
    asked: (_trace(traces.Depth.PLAIN, asked=asked), _trace(traces.Depth.FRAMES, asked=asked))
    for asked in (False, True)
}
STACKS = _known("stacks", Stacks, stacks.take)
NATIVE_STACKS_UNASKED = _known("stacks-native-unasked", Stacks, stacks.take_native_unasked)
for _native, _below in [(True, False), (False, True), (True, True)]:
    _known(
        "stacks" + "-native" * _native + "-subprocesses" * _below,
        Stacks,
        functools.partial(stacks.take_more, native=_native, subprocesses=_below),
    )
