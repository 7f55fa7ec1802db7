"""A worker as the diagnosis needs it, made from what the agent has already read."""

from collections.abc import Mapping

import msgspec

from rankwatch.agent.recorders.recorder_set import RecorderSet
from rankwatch.agent.workers.postmortem import Postmortem
from rankwatch.agent.workers.view import Progress, WorkerView
from rankwatch.records import frames
from rankwatch.records.snapshot import End, Snapshot, Track
from rankwatch.records.tracks import Recording


def build(
    view: WorkerView,
    alive: WorkerView,
    tracks: Mapping[str, tuple[Track, bool]],
    recorders: RecorderSet,
    postmortem: Postmortem,
    end: End | None,
    history: int | None,
) -> Snapshot:
    """``alive`` is the last view from before the worker's end, and otherwise the same as ``view``.

    ``history`` limits the finished operations of each group.
    """
    info, progress, saved = view.info, alive.progress, postmortem.recordings()
    # What a rank did in its last second is known only from a trace that it saved, or because it
    # had already been waiting for long.
    waits = {} if saved and info.shutdown else postmortem.interrupted_waits
    is_known = end is None or progress.is_quiet or bool(waits or saved)
    shown = {}
    for name, (track, _) in tracks.items():
        track = track if track.pending else waits.get(name, track)
        if end and end.has_left:
            track = msgspec.structs.replace(track, pending=())
        shown[name] = track if history is None else _shortened(track, history)
    recordings = {one.backend: one.in_flight.recording for one in recorders} | saved
    newest = max(recordings.values(), key=lambda found: found.newest_ns, default=Recording({}))
    site, blocked = None, None
    if info.shutdown and info.shutdown.frames:
        site = frames.user_site(info.shutdown.frames)
    elif view.stack and (progress.is_quiet or postmortem.rescued):
        site, blocked = view.stack.site, view.stack.blocked
    is_seen = is_known and not view.is_frozen and all(complete for _, complete in tracks.values())
    return Snapshot(
        rank=info.rank,
        tracks=shown,
        last_call=newest.last_call if progress.is_quiet or saved else None,
        host=info.hello.host,
        world_size=info.identity.world_size if info.identity else None,
        state=view.condition.state,
        blind=view.has_joined and not is_seen,
        joined=view.has_joined,
        in_rendezvous=progress.rendezvous is not None,
        site=site,
        blocked=blocked,
        phase=next((phase.name for phase in alive.phases if alive.is_paused), None),
        overdue=next((phase.name for phase in alive.phases if phase.is_overdue), view.timer),
        has_incident=view.has_incident,
        waited=progress.waited,
        waited_seconds=max((wait.seconds for wait in progress.waits), default=None),
        end=end,
    )


def group_tracks(
    progress: Progress,
    recorders: RecorderSet,
    postmortem: Postmortem,
    now: float,
    *,
    is_blind: bool,
) -> dict[str, tuple[Track, bool]]:
    """Each group's track, and whether that shows all that is in flight there.

    ``is_blind`` says that its GIL is held, and that this torch cannot be read without the GIL.
    """
    found, saved = {}, postmortem.recordings()
    for group in (view.group for view in progress.groups):
        if not (used := recorders.of_group(group)):
            found[group.name] = Track(group.desc, spans=group.spans), False
        for recorder in used:
            backend, tracker = recorder.backend, recorder.in_flight
            counted, is_complete = None, True
            if backend in saved:
                track = saved[backend].tracks.get(group.name, Track())
            else:
                track = tracker.track(group.name, recorders.progress_at)
                activity = tracker.activity(group.name, now, recorders.progress_at)
                is_hidden = (activity is None or activity.in_flight > 0) and not track.pending
                is_complete = not (is_blind or (is_hidden and progress.is_quiet))
                if recorder.has_status and backend != "gloo":
                    counted = tracker.enqueued(group.name)
                # A rank that makes progress is waiting for nobody, whatever it has in flight.
                if not (progress.is_quiet or postmortem.rescued):
                    track = msgspec.structs.replace(track, pending=())
            # A group with two backends has two sequences, which must not be matched as one.
            is_second = used[1:] and backend in ("gloo", "torchcomms")
            known = {"desc": group.desc, "spans": group.spans, "backend": backend, "earlier": None}
            track = msgspec.structs.replace(track, **known, counted=counted)
            found[f"{group.name}:{backend}" if is_second else group.name] = track, is_complete
    return found


def _shortened(track: Track, history: int) -> Track:
    recent = track.finished_calls[-history:]
    index = {old: new for new, old in enumerate(dict.fromkeys(recent))}
    return msgspec.structs.replace(
        track,
        finished=track.finished[-history:],
        finished_calls=tuple(index[old] for old in recent),
        calls=tuple(track.calls[old] for old in index),
    )
