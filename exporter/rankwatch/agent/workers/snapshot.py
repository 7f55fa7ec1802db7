"""A worker as the diagnosis needs it, made from what the agent has already read."""

from collections.abc import Mapping

import msgspec

from rankwatch.agent.recorders.recorder_set import RecorderSet
from rankwatch.agent.sources.connections import WorkerConnections
from rankwatch.agent.sources.stacks import StackSource
from rankwatch.agent.workers.info import WorkerInfo
from rankwatch.agent.workers.postmortem import Postmortem
from rankwatch.agent.workers.view import Progress, WorkerView
from rankwatch.records import frames, waiting
from rankwatch.records.replies import ExceptionReport
from rankwatch.records.snapshot import End, Site, Snapshot, Stall, Track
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
    is_known = end is None or progress.is_quiet or bool(waits or saved or postmortem.rescued)
    shown = {}
    for name, (track, _) in tracks.items():
        track = track if track.pending else waits.get(name, track)
        if end and end.has_left:
            track = msgspec.structs.replace(track, pending=())
        shown[name] = track if history is None else track.shortened(history)
    recordings = {one.backend: one.in_flight.recording for one in recorders} | saved
    newest = max(recordings.values(), key=lambda found: found.newest_ns, default=Recording({}))
    site, blocked = None, None
    if info.shutdown:
        site = _raised_in(info.shutdown, info)
    elif (stack := alive.stack) and (progress.is_quiet or not end):
        # A rank that was moving when it died has left the line that was last read.
        site, blocked = stack.site, stack.blocked if progress.is_quiet else None
    phases = () if info.shutdown else alive.phases
    is_seen = is_known and not view.is_frozen and all(complete for _, complete in tracks.values())
    return Snapshot(
        rank=info.rank,
        tracks=shown,
        last_call=newest.last_call if progress.is_quiet or saved or postmortem.rescued else None,
        host=info.hello.host,
        world_size=info.identity.world_size if info.identity else None,
        state=view.condition.state,
        blind=view.has_joined and not is_seen,
        joined=view.has_joined,
        in_rendezvous=progress.rendezvous is not None,
        site=site,
        blocked=blocked,
        phase=next((phase.name for phase in phases if alive.is_paused), None),
        overdue=next((phase.name for phase in alive.phases if phase.is_overdue), view.timer),
        has_incident=view.incident is not None,
        incident=view.incident or None,
        waited=progress.waited,
        waited_seconds=max((wait.seconds for wait in progress.waits), default=None),
        time_left=progress.time_left,
        end=end,
        stall=None if end else _stall(view),
        unseen=progress.unseen and progress.unseen.value,
        signs=view.signs,
        connections=next(
            (s.latest for s in view.sources if isinstance(s, WorkerConnections)), None
        ),
    )


def _raised_in(report: ExceptionReport, info: WorkerInfo) -> Site | None:
    """A signal handler raises wherever the script happens to be, which tells nothing."""
    if report.frames and report.frames[0][1].endswith("/signal_handling.py"):
        return None
    return frames.user_site(report.frames, info.script.user_code)


def _stall(view: WorkerView) -> Stall | None:
    if (stack := view.stack) is None:
        return None
    is_held = view.progress.unrecorded_wait is not None
    # A pipeline waits on a bare handle, so its group is taken to be like the default one.
    default = next((group.timeout for group in view.info.groups.values() if group.is_default), None)
    timeout = stack.inside.timeout or (default if stack.held_in == waiting.PIPELINE else None)
    source = next(one for one in view.sources if isinstance(one, StackSource))
    return Stall(
        seconds=view.progress.quiet,
        threshold=view.progress.stuck_after,
        pause_limit=view.info.pause_limit,
        is_working=view.is_working and not view.is_frozen,
        pause=next((phase.name for phase in view.phases if phase.source == "detected"), None),
        waits_for=stack.cue.value if stack.cue else None,
        loader_site=stack.loader_site,
        held_in=view.progress.held_in if is_held else None,
        awaited=stack.inside.awaited if is_held else (),
        timeout=timeout if is_held else None,
        new_group=stack.inside.new_group,
        raised=stack.raised,
        members=stack.inside.members,
        sets_up=stack.sets_up if is_held else None,
        without_work=source.without_work,
        uses_cpu=source.uses_cpu,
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
    for view in progress.groups:
        group = view.group
        made_in = Site(*group.made_in) if group.made_in and not group.is_default else None
        if not (used := recorders.of_group(group)):
            found[group.name] = Track(group.desc, spans=group.spans, made_in=made_in), False
        for recorder in used:
            backend, tracker = recorder.backend, recorder.in_flight
            counted, is_complete = None, True
            if backend in saved:
                track = saved[backend].tracks.get(group.name, Track())
            else:
                track = tracker.track(group.name, recorders.progress_at)
                activity = tracker.activity(group.name, now, recorders.progress_at)
                is_hidden = (activity is None or activity.in_flight > 0) and not track.pending
                is_hidden &= not view.is_background
                is_complete = not (is_blind or (is_hidden and progress.is_quiet))
                if recorder.has_status and backend != "gloo":
                    counted = tracker.enqueued_as_tracked(group.name)
                # A rank that makes progress is waiting for nobody, whatever it has in flight.
                if view.is_background or not (progress.is_quiet or postmortem.rescued):
                    track = msgspec.structs.replace(track, pending=())
            # A group with two backends has two sequences, which must not be matched as one.
            is_second = used[1:] and backend in ("gloo", "torchcomms")
            known = {"desc": group.desc, "spans": group.spans, "backend": backend, "earlier": None}
            is_new = (track.entered or 0) <= 1
            more = {"counted": counted, "made_in": made_in if is_new else None}
            issued = recorder.issued.get(group.name)
            track = msgspec.structs.replace(track, **known, **more, issued=issued)
            found[f"{group.name}:{backend}" if is_second else group.name] = track, is_complete
    return found
