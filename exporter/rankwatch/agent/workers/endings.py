"""Whether a worker's end was a failure, and whose.

When one rank dies, its peers lose their connections and the launcher kills the rest, all within a
second. When a job is cancelled, much the same happens. So the endings of a job's workers on this
host are judged together.
"""

import math
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from rankwatch.catalogue import Reason
from rankwatch.records.journal import Shutdown

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SAME_MOMENT = 1.0
_PEER_NOTICES_WITHIN = 10.0
_LEAVING_TAKES = 2.0
_NOTICED_WITHIN = 60.0
_MAX_STOP_TIME = 600.0
MAX_LAST_STEPS_TIME = 60.0
_NOTICES_SIGNAL_WITHIN = 3.0
_USUAL_GRACE = 30.0  # of torchrun, DeepSpeed, Slurm and Kubernetes
_SPEAKS_OF_STOP = re.compile(
    r"SIG(TERM|INT|HUP|QUIT)|Signal\w*(Exception|Error)|Interrupt|Hangup|Terminat|Shutdown|Cancel"
    r"|(?i:preempt|(received|caught|got) signal|exited unexpectedly|graceful)"
)
# torchrun gives its workers 30 s, and then kills them.
_TORCHRUN_STOPS_WITHIN = 35.0


@dataclass(frozen=True)
class Ending:
    """What is known of one worker's end. A negative status is a signal; None is unknown."""

    at: float
    status: int | None = None
    gone_at: float | None = None
    shutdown: Shutdown | None = None
    was_stuck: bool = False
    left_groups: bool = False
    restarts_left: bool = False
    stop_requested_at: float | None = None
    signalled_at: float | None = None
    """When its torchrun left on a signal."""
    cancelled_elsewhere: bool = False
    timer: str | None = None
    """The scopes of the elastic timers for which it was killed."""
    was_waiting: bool = False
    quiet: float = 0.0
    """How long before its end it last made progress."""
    out_of_memory: bool = False
    launcher_gave_up: bool = False
    launcher_saw_it_first: bool = False
    """It had ended before torchrun stopped any worker."""
    launcher_status: int | None = None
    ended_with_step: bool = False
    """Its Slurm task had just ended, or it was suspended."""
    had_no_sigterm: bool = False
    killed_by_us: bool = False
    """For a hang. That is always a failure of the job, and never this worker's fault."""

    @property
    def may_restart(self) -> bool:
        return self.restarts_left and self.launcher_status is None

    @property
    def was_cancelled(self) -> bool:
        """A stop on another host explains a lost connection, but not a crash."""
        if self.killed_by_us:
            return False
        is_explained = self.cancelled_elsewhere and _kind(self) in _EFFECTS
        if self.signalled_at and self.at > self.signalled_at - _TORCHRUN_STOPS_WITHIN:
            is_explained |= _kind(self) is not _Kind.CRASHED or not (self.status or self.shutdown)
        return is_explained or self._has_obeyed_stop() or self._was_killed_by_scheduler()

    def _was_killed_by_scheduler(self) -> bool:
        """A launcher that saw how the worker ended was not killed with it."""
        has_other_cause = self.shutdown or self.out_of_memory or self.timer
        was_seen = self.launcher_gave_up or self.launcher_status is not None
        is_kill = self.status in (-signal.SIGKILL, None)
        return self.ended_with_step and is_kill and not (has_other_cause or was_seen)

    def _has_obeyed_stop(self) -> bool:
        """A job can survive a stop signal. So the signal explains only an end that it can cause."""
        asked_at, kind = self.stop_requested_at, _kind(self)
        if asked_at is None or not _was_cancelled(self, asked_at):
            return False
        if self.signalled_at or self.at - asked_at <= _SAME_MOMENT:
            return True
        if self.launcher_gave_up or self.out_of_memory or self.timer:
            return False
        trained_on_for = self.at - self.quiet - asked_at
        if trained_on_for >= MAX_LAST_STEPS_TIME:
            return kind is _Kind.STOPPED
        if kind is not _Kind.CRASHED:  # a script may end its step, save, and exit with any status
            return True
        if self.shutdown:  # without an exception, it crashed only while it was leaving
            error = self.shutdown.first_line
            return error is None or bool(_SPEAKS_OF_STOP.search(error))
        # A launcher kills a rank that is slow to leave, and NCCL aborts one whose peers have left.
        is_forced = self.status in (-signal.SIGKILL, -signal.SIGABRT, None)
        is_due = abs(self.at - asked_at - _USUAL_GRACE) < _NOTICES_SIGNAL_WITHIN
        return is_forced and (is_due or trained_on_for < _NOTICES_SIGNAL_WITHIN)

    @property
    def was_stopped(self) -> bool:
        return _kind(self) is _Kind.STOPPED

    @property
    def was_aborted(self) -> bool:
        return self.status == -signal.SIGABRT

    @property
    def has_finished(self) -> bool:
        return _kind(self) is _Kind.CLEAN

    @property
    def error(self) -> str | None:
        return self.shutdown.first_line if self.shutdown and self.status != 0 else None

    @property
    def is_failure(self) -> bool:
        """Going by this ending alone, without those of the other workers."""
        return _kind(self) in (*_FAILURES, _Kind.UNKNOWN) and not self.was_cancelled

    def describe(self) -> str:
        if self.killed_by_us:
            return "killed by rankwatch, because the job hung"
        if self.shutdown and self.shutdown.error and self.status != 0:
            return f"raised {self.shutdown.error}"
        if self.status is None:
            return "ended without an exception" if self.shutdown else "ended, with unknown status"
        if self.status >= 0:
            return f"exited with status {self.status}"
        names = {member.value: member.name for member in signal.Signals}
        how = f"killed by {names.get(-self.status, f'signal {-self.status}')}"
        if self.timer:
            return f"{how} when its timer {self.timer} expired"
        return how + " as the out-of-memory killer struck" * self.out_of_memory


class _Kind(Enum):
    CLEAN = auto()
    STOPPED = auto()
    LOST_PEER = auto()
    ERROR_STATUS = auto()  # but no exception is known, as after sys.exit(1)
    CRASHED = auto()
    UNKNOWN = auto()


_FAILURES = (_Kind.LOST_PEER, _Kind.ERROR_STATUS, _Kind.CRASHED)
_EFFECTS = (_Kind.LOST_PEER, _Kind.STOPPED)


def judge(endings: Sequence[Ending]) -> list[Reason | None]:
    """A reason for each ending that is a failure, and None for each that is clean."""
    kinds = [_kind(ending) for ending in endings]
    reasons: list[Reason | None] = [None] * len(endings)
    finished = [i for i, kind in enumerate(kinds) if kind is _Kind.CLEAN]
    stopped_at: float | None = None
    failed, failed_at = False, 0.0
    for i in _causal_order(endings, kinds):
        ending, kind = endings[i], kinds[i]
        if ending.killed_by_us:
            reasons[i] = Reason.ABORTED
            continue
        if (ending.was_cancelled and not failed) or _was_cancelled(ending, stopped_at):
            continue
        if kind is _Kind.CLEAN:
            continue
        if kind is _Kind.STOPPED and (failed or not ending.launcher_gave_up):
            # After a failure this is the launcher clearing up. Otherwise it is a cancellation.
            stopped_at = None if failed else ending.at
        elif kind is _Kind.UNKNOWN:
            reasons[i] = Reason.VANISHED
        elif failed:
            # A rank that raises and then closes its groups in `finally` ends after its peers do.
            has_raised = kind is _Kind.CRASHED and ending.shutdown is not None
            is_cause = has_raised and ending.at - failed_at < _PEER_NOTICES_WITHIN
            is_first = is_cause and Reason.DEAD not in reasons
            reasons[i] = Reason.DEAD if is_first else Reason.ABORTED
        else:
            failed, failed_at = True, ending.at
            gaps = {n: ending.at - endings[n].at for n in finished if not endings[n].was_cancelled}
            follows = any(0 <= gap < _PEER_NOTICES_WITHIN for gap in gaps.values())
            unclear = kind is _Kind.LOST_PEER or (kind is _Kind.ERROR_STATUS and follows)
            reasons[i] = Reason.ABORTED if unclear else Reason.DEAD
            # A rank that destroys its groups can end a moment after the peers that miss it.
            has_crash = _Kind.CRASHED in kinds and not follows
            for n, gap in gaps.items() if kind is _Kind.LOST_PEER and not has_crash else ():
                if -_LEAVING_TAKES < gap < _PEER_NOTICES_WITHIN:
                    reasons[n] = Reason.DEAD
    return reasons


def _kind(ending: Ending) -> _Kind:
    status, shutdown = ending.status, ending.shutdown
    error = shutdown.error if shutdown else None
    if ending.killed_by_us:
        return _Kind.LOST_PEER
    if status == 0:
        return _Kind.CLEAN
    if ending.timer:  # the first timer to run out may well be that of a waiting rank
        return _Kind.LOST_PEER if ending.was_waiting else _Kind.CRASHED
    if error == "KeyboardInterrupt":
        return _Kind.STOPPED
    if shutdown and error:
        return _Kind.LOST_PEER if shutdown.lost_peer else _Kind.CRASHED
    if status is None:
        if shutdown or ending.left_groups or ending.launcher_status == 0:
            return _Kind.CLEAN
        is_crash = ending.launcher_status is not None or ending.had_no_sigterm
        return _Kind.CRASHED if is_crash else _Kind.UNKNOWN
    if -status in _STOP_SIGNALS:
        return _Kind.CLEAN if shutdown else _Kind.STOPPED  # it was already leaving by itself
    if status - 128 in _STOP_SIGNALS:
        return _Kind.STOPPED
    if ending.was_stuck and (ending.was_aborted or status > 0):  # NCCL's watchdog, or a timeout
        return _Kind.LOST_PEER
    return _Kind.ERROR_STATUS if status > 0 else _Kind.CRASHED


def _causal_order(endings: Sequence[Ending], kinds: Sequence[_Kind]) -> list[int]:
    # A worker that the launcher stopped did not cause the stopping, even if it had raised.
    causes = [e for e in endings if _kind(e) in _FAILURES and -(e.status or 0) not in _STOP_SIGNALS]
    cleared_up_from = min((e.gone_at for e in causes if e.gone_at), default=math.inf)
    if any(ending.launcher_gave_up for ending in endings):
        # torchrun says that a worker failed, so a crash came first, even if a late agent noticed
        # the stops before it.
        crashes = [e.gone_at for e in causes if e.gone_at and _kind(e) is _Kind.CRASHED]
        cleared_up_from = min([cleared_up_from, *(at - _SAME_MOMENT for at in crashes)])
    failed_at = min((e.at for e in causes if _has_failed_by_itself(e)), default=math.inf)
    times = [
        _causal_time(*pair, cleared_up_from, failed_at) for pair in zip(endings, kinds, strict=True)
    ]
    # mp.spawn stops the other ranks within milliseconds of a death, which we may notice last.
    for i, ending in enumerate(endings):
        if ending.had_no_sigterm and not (ending.shutdown or ending.was_aborted):
            stops = [at for at, kind in zip(times, kinds, strict=True) if kind is _Kind.STOPPED]
            if any(abs(times[i] - at) <= _SAME_MOMENT for at in stops) and kinds[i] in _FAILURES:
                times[i] -= _SAME_MOMENT
    # Older torchrun does not tell the statuses of those that it stopped.
    is_unknown = [ending.status is None and not ending.shutdown for ending in endings]
    effects = [at for i, at in enumerate(times) if kinds[i] in _EFFECTS or is_unknown[i]]
    for i, ending in enumerate(endings):
        # The worker that torchrun found dead first did end first, however late we noticed it. An
        # abort does not count, since Gloo may abort a rank that has lost its peer.
        is_sudden = kinds[i] in (_Kind.STOPPED, _Kind.CRASHED) and not ending.shutdown
        if ending.launcher_saw_it_first and is_sudden and not ending.was_aborted:
            times[i] = min([times[i], *(t for t in effects if ending.at - t < _NOTICED_WITHIN)])
    return sorted(range(len(times)), key=lambda i: (times[i], not endings[i].launcher_saw_it_first))


def _has_failed_by_itself(ending: Ending) -> bool:
    """Whether it recorded an error that no other worker's end, and no stop signal, explains."""
    is_own = _kind(ending) is not _Kind.LOST_PEER and not _SPEAKS_OF_STOP.search(ending.error or "")
    return is_own and ending.shutdown is not None


def _causal_time(ending: Ending, kind: _Kind, cleared_up_from: float, failed_at: float) -> float:
    """A worker records when it shuts down. A sudden end is dated when we notice, which is late.

    A launcher stops the others once a failed worker is gone, so such a stop came last. mp.spawn
    takes milliseconds, so we may notice the two in either order, and miss the stop's status.
    A failure that a worker recorded at ``failed_at`` comes before whatever may be such a stop.
    """
    if ending.shutdown or kind is _Kind.LOST_PEER:
        return ending.at
    if kind is _Kind.STOPPED and ending.at >= cleared_up_from:
        return ending.at
    may_be_stop = kind is _Kind.STOPPED or (ending.status is None and not ending.had_no_sigterm)
    return ending.at if may_be_stop and ending.at >= failed_at else ending.at - _SAME_MOMENT


def _was_cancelled(ending: Ending, stop_at: float | None) -> bool:
    """Schedulers signal all processes at once: a worker may end just before its launcher knows."""
    return stop_at is not None and -_SAME_MOMENT <= ending.at - stop_at <= _MAX_STOP_TIME
