"""A live worker as the diagnosis needs it.

An automatic diagnosis uses the entries that the sampler has read within its own budget and rules.
Only a request reads the worker afresh.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Iterator

import msgspec

from rankwatch.agent.evidence import stacks, traces
from rankwatch.agent.recorders import torchcomms
from rankwatch.agent.workers.view import WorkerView
from rankwatch.agent.workers.worker import Worker
from rankwatch.catalogue import Reason
from rankwatch.records import frames
from rankwatch.records.snapshot import End, Site, Snapshot, Track
from rankwatch.records.tracks import Recording

_PATIENCE = 2.0
_RECENT = 32
_DYING_TAKES = 3.0
_STOPPED_WITHIN = 10.0


async def glance(worker: Worker) -> Snapshot:
    return _noting_waits(worker)


async def with_stack(worker: Worker) -> Snapshot:
    if worker.view().is_quiet and worker.doings.stack_is_old():
        await _attempt(stacks.take(worker))
    return _noting_waits(worker)


async def thorough(worker: Worker) -> Snapshot:
    await _attempt(stacks.take(worker), traces.take(worker))
    return from_memory(worker, history=None)


def keep_waits(worker: Worker) -> None:
    """Another rank has died, and the launcher may stop this one before it can save its trace."""
    _noting_waits(worker)
    remains = worker.remains
    # A dying rank's connections close before it is gone, so the wait may have just ended.
    if time.monotonic() - remains.waits_at > _DYING_TAKES:
        remains.waits = {}


def _noting_waits(worker: Worker) -> Snapshot:
    snapshot = from_memory(worker)
    waits = {name: track for name, track in snapshot.tracks.items() if track.pending}
    if waits and not worker.has_ended:
        worker.remains.waits, worker.remains.waits_at = waits, time.monotonic()
    return snapshot


async def _attempt(*reads: Awaitable[object]) -> None:
    """What they find is kept by the worker. A snapshot goes out without those that fail."""
    await asyncio.wait([asyncio.gather(*reads, return_exceptions=True)], timeout=_PATIENCE)


def from_memory(worker: Worker, history: int | None = _RECENT) -> Snapshot:
    profile, view = worker.profile, worker.last_view or worker.view()
    left = worker.remains.recordings(profile)
    recordings = {backend: kept.recording for backend, kept in worker.sampler.kept.items()} | left
    # What a rank did in its last second is known only from the trace that it left, unless it
    # had long been waiting.
    waits = {} if left and profile.farewell else _waits_cut_short(worker)
    is_known = view.is_quiet or waits or not worker.has_ended
    tracks, is_blind = {}, not (is_known or left) or worker.frozen() is not None
    for name, track, is_readable in _tracks(worker, view, left):
        is_blind |= not is_readable
        track = track if track.pending else waits.get(name, track)
        if (
            worker.has_ended
            and not worker.failure
            and (worker.is_cancelled or not _stopped(worker))
        ):
            track = msgspec.structs.replace(track, pending=())
        tracks[name] = track if history is None else _shortened(track, history)
    newest = max(recordings.values(), key=lambda found: found.newest_ns, default=Recording({}))
    site, blocked = _whereabouts(worker, view)
    return Snapshot(
        rank=profile.rank,
        tracks=tracks,
        last_call=newest.last_call if view.is_quiet or left else None,
        host=profile.hello.host,
        world_size=profile.identity.world_size if profile.identity else None,
        state=worker.view().condition.state if worker.has_ended else view.condition.state,
        blind=is_blind and profile.has_joined,
        joined=profile.has_joined,
        in_rendezvous=view.rendezvous is not None,
        site=site,
        blocked=blocked,
        phase=next((phase.name for phase in view.phases if view.is_paused), None),
        overdue=next(
            (phase.name for phase in view.phases if phase.is_overdue), worker.deadlines.doom
        ),
        has_incident=worker.deadlines.is_covered,
        waited=view.waited,
        waited_seconds=view.longest_wait,
        end=end_of(worker),
    )


def _waits_cut_short(worker: Worker) -> dict[str, Track]:
    remains = worker.remains
    is_soon_after = worker.has_ended and worker.ending().at - remains.waits_at < _STOPPED_WITHIN
    return remains.waits if remains.is_wanted and is_soon_after else {}


def _tracks(
    worker: Worker, view: WorkerView, left: dict[str, Recording]
) -> Iterator[tuple[str, Track, bool]]:
    """Each group's track, and whether it shows all that is in flight there."""
    sampler = worker.sampler
    cannot_report = sampler.probe_is_late and not all(
        map(sampler.server_handler, sampler.ledgers.values())
    )
    for found in view.groups:
        group = found.group
        backends = [b.name for b in group.backends if b.name in sampler.ledgers]
        if not backends:
            yield group.name, Track(group.desc, spans=group.spans), False
        for backend in backends:
            # A group with two backends has two sequences, which must not be matched as one.
            is_second = backends[1:] and backend in ("gloo", torchcomms.BACKEND)
            name = f"{group.name}:{backend}" if is_second else group.name
            known = {"desc": group.desc, "spans": group.spans, "backend": backend, "earlier": None}
            if backend in left:
                track = left[backend].tracks.get(group.name, Track())
                yield name, msgspec.structs.replace(track, **known, counted=None), True
                continue
            ledger, kept = sampler.ledgers[backend], sampler.kept.get(backend)
            track = kept.track(group) if kept else Track()
            activity = ledger.activity(group.name, worker.clock(), ledger.progress_at)
            is_busy = activity is None or activity.in_flight > 0
            is_exact = ledger.is_exact(group.name)
            # A rank that makes progress is waiting for nobody, whatever it has in flight.
            keeps = is_exact and is_busy and (view.is_quiet or worker.remains.was_rescued)
            track = msgspec.structs.replace(
                track,
                **known,
                entered=track.entered if is_exact else None,
                counted=ledger.enqueued(group.name) if backend != "gloo" else None,
                backlog=track.backlog if is_exact else 0,
                pending=track.pending if keeps else (),
            )
            is_hidden = is_busy and view.is_quiet and not track.pending
            yield name, track, not (is_hidden or cannot_report)


def _shortened(track: Track, history: int) -> Track:
    recent = track.finished_calls[-history:]
    index = {old: new for new, old in enumerate(dict.fromkeys(recent))}
    return msgspec.structs.replace(
        track,
        finished=track.finished[-history:],
        finished_calls=tuple(index[old] for old in recent),
        calls=tuple(track.calls[old] for old in index),
    )


def _whereabouts(worker: Worker, view: WorkerView) -> tuple[Site | None, bool | None]:
    if (farewell := worker.profile.farewell) and farewell.frames:
        return frames.user_site(farewell.frames), None
    stack = worker.doings.stack
    if stack is None or not (view.is_quiet or worker.remains.was_rescued):
        return None, None
    return stack.site, stack.blocked


def _doing(view: WorkerView) -> str | None:
    parts = [f"in the phase {phase.name}" for phase in view.phases[:1]]
    parts += [f"at step {view.steps}"] * (view.steps is not None)
    for found in view.groups[:4]:
        if found.activity and found.activity.completed:
            count, name = found.activity.completed, found.group.name
            parts.append(
                f"with {count} done and {found.activity.in_flight} in flight in group {name}"
            )
    return ", ".join(parts) or None


def _stopped(worker: Worker) -> bool:
    return worker.is_cancelled or worker.ending().was_stopped


def end_of(worker: Worker) -> End | None:
    if not worker.has_ended:
        return None
    ending = worker.ending()
    return End(
        how=ending.describe(),
        at=worker.ended_on_the_wall,
        reason=worker.reason,
        stopped=worker.failure is None and _stopped(worker),
        cancelled=worker.is_cancelled,
        is_abort=ending.was_aborted,
        is_first=worker.failure is Reason.DEAD,
        has_trace=bool(worker.remains.recordings(worker.profile)) or worker.remains.was_rescued,
        doing=_doing(worker.last_view) if worker.last_view else None,
    )
