"""Which of a host's events can explain why one rank has stopped. Nothing here does I/O.

A sign can get a host drained, so an event must be of this job, near its failure, and about
something that the rank uses. The words are those that ``diagnosis/known_failures.py`` looks for.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from rankwatch.agent.sources.host import infiniband
from rankwatch.records.incident import FileWait, HostEvent, Port

# Operations that were under way can finish after a fault, and a driver reports some faults only
# once its own timeout has passed.
_BEFORE, _AFTER = 10.0, 60.0
AFTER_END = 3.0
# These are about one process, and say nothing of the others on its GPU.
_XIDS_OF_A_PROCESS = (13, 31, 43, 45, 94)
_MAX_OF_A_KIND = 4


@dataclass(frozen=True)
class Failure:
    """When a rank began and stopped, on the agent's clock."""

    watched_from: float
    progressed_at: float
    """Its last completed operation, or ``halted_at`` where those cannot be seen."""
    halted_at: float
    """When it last made progress or worked, or began its present wait."""
    ended_at: float | None = None

    def is_near(self, event: HostEvent, *, lasts: bool = False) -> bool:
        """A fault that ``lasts`` may show only at the rank's next operation, long after it."""
        if event.after is None or event.after < self.watched_from:
            return False
        if self.ended_at is not None and event.at >= self.ended_at - _BEFORE:
            return event.after <= self.ended_at + AFTER_END
        first = (self.progressed_at if lasts else self.halted_at) - _BEFORE
        return event.at >= first and event.after <= self.halted_at + _AFTER


def of_gpu(
    events: Sequence[HostEvent], failure: Failure, gpu: str | None, pid: int | None
) -> list[str]:
    """``pid`` is the rank's as the kernel's log would give it, if that is known."""
    near = [event for event in events if failure.is_near(event, lasts=True)]
    # The kernel's line has a pid and a reason, so NVML's report of the same Xid is left out.
    logged = {(event.gpu, event.xid) for event in near if event.source == "kernel" and event.xid}
    found: dict[object, str] = {}
    for event in near:
        is_repeat = event.source == "nvml" and (event.gpu, event.xid) in logged
        is_fault = event.xid or event.source == "nvml" or "fallen off the bus" in event.text
        is_of_another = event.xid in _XIDS_OF_A_PROCESS and pid and event.pid not in (None, 0, pid)
        is_own = (pid and event.pid == pid) or (gpu and event.gpu == gpu and not is_of_another)
        if is_fault and is_own and not is_repeat:
            found.setdefault(event.xid or event.text, event.text)
    # A switch serves all GPUs of the host. Those that its failure has hit get an Xid of their own.
    fatal = [event.text for event in near if "SXid" in event.text and ", Fatal" in event.text]
    return [*found.values(), *fatal[:1]] if found else []


def of_ports(
    events: Sequence[HostEvent],
    failure: Failure,
    ports: Mapping[str, Port],
    adapters: Collection[str],
) -> list[str]:
    """A rank with no ``adapters`` open may still use any of them, through IP."""
    found: dict[tuple[str, str | None], str] = {}
    survived = set()
    for event in events:
        if not event.port or (adapters and event.port.partition(":")[0] not in adapters):
            continue
        key = event.port, event.counter
        is_down = not event.counter and not infiniband.is_up(ports.get(event.port))
        if failure.is_near(event, lasts=is_down):
            found[key] = event.text
        elif event.counter and failure.watched_from < event.at < failure.halted_at:
            survived.add(key)  # the job ran well while this counter rose, so it explains nothing
    return [text for key, text in found.items() if key not in survived][:_MAX_OF_A_KIND]


def of_waits(waits: Sequence[FileWait], pid: int) -> list[str]:
    found = (
        f"{'it' if wait.pid == pid else 'a child of it'} is blocked on the file {wait.file}, "
        f"in {wait.call}, on the mount {wait.mount}"
        for wait in waits
        if wait.file
    )
    return list(dict.fromkeys(found))[:_MAX_OF_A_KIND]
