"""An incident on disk: one flat folder, which every later release must open.

::

    incident.json      the manifest, written first and again after each step
    report.html        the story in one page, made from the other files
    verdict.json       as /diagnosis gives it
    snapshots.json     what the verdict was made from
    workers.json       each rank's versions, ending, exception and status history
    hosts.json         what each host reported of itself and of its ranks
    rank_<n>           Flight Recorder traces, as torch pickles them
    stacks.json, stacks.txt, native-stacks.json, native-stacks.txt
    wait-counters.json, source-<name>.json
    endings.json, final-verdict.json, final-hosts.json       if ranks ended later in the same hang
    forced-endings.json      the run's stops, if this hang was stopped
    .page              the page of a failure, for the run's next attempt to close
    .guard             salted digests of the job's tokens, if it has any

Any file may be missing. Within a format, fields and files are only ever added.
"""

import re

import msgspec

from rankwatch.catalogue import State
from rankwatch.records.snapshot import End

FORMAT = 1
MANIFEST = "incident.json"
VERDICT = "verdict.json"
FINAL_VERDICT = "final-verdict.json"
SNAPSHOTS = "snapshots.json"
WORKERS = "workers.json"
ENDINGS = "endings.json"
# Every release of `rankwatch diagnose` knows by this ending that the file is not a dump.
STOPS = "forced-endings.json"
REPORT = "report.html"
NAME = re.compile(r"\d{8}T\d{6}Z-[A-Za-z0-9_.-]{1,80}-[0-9a-f]{6}")


def slug(run: str) -> str:
    """What stands for the run in a folder's name."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", run).strip("-.")[:60] or "run"


WITHOUT_TRACES = ("pause", "straggler")
"""After these triggers the job may be well, and a trace would cost it time."""
ROUTINE = (*WITHOUT_TRACES, "periodic")
"""These triggers page nobody."""


class Expiry(msgspec.Struct, frozen=True):
    """A worker's torch elastic timers that ran out. With ``kills``, their server ends it."""

    run_id: str
    scopes: tuple[str, ...]
    kills: bool = True
    at: float = 0.0


class Outcome(msgspec.Struct, frozen=True):
    at: float
    what: str
    """Completes "The job ..."."""


class Manifest(msgspec.Struct):
    format: int
    id: str
    run: str
    trigger: str
    created: str
    host: str = ""
    rankwatch: str = ""
    summary: str = ""
    complete: bool = False
    expired: dict[int, Expiry] = {}
    missing: dict[str, dict[str, str]] = {}
    """For each step of the capture, the ranges of ranks that it lacks, with the reason."""
    outcome: Outcome | None = None
    """Of a hang, as the host that saved it later saw it."""


class PastStop(msgspec.Struct, frozen=True):
    run: str
    failure: str
    """Equal for hangs that count as the same."""
    incident: str
    at: float


class StatusSample(msgspec.Struct, frozen=True, gc=False):
    """A worker's status at a wall-clock time. ``groups`` has operations completed and in flight."""

    at: float
    state: State
    groups: dict[str, tuple[int | None, int]]
    steps: int | None = None
    phase: str | None = None


class WorkerDetails(msgspec.Struct, frozen=True):
    host: str
    pid: int
    attempt: int
    torch: str | None
    python: str | None
    rankwatch: str | None
    state: State
    end: End | None
    exception: str | None
    history: tuple[StatusSample, ...]


class HostEvent(msgspec.Struct, frozen=True, omit_defaults=True):
    """It happened between ``after`` and ``at``. Without ``after``, it is older than the agent."""

    source: str
    text: str
    after: float | None = None
    at: float = 0.0
    xid: int | None = None
    gpu: str | None = None
    """A UUID, or where that is not known a PCI address."""
    pid: int | None = None
    port: str | None = None
    counter: str | None = None


class Gpu(msgspec.Struct, frozen=True):
    uuid: str
    pci: str
    uncorrected_ecc_errors: int | None = None


class Port(msgspec.Struct, frozen=True):
    state: str
    counters: dict[str, int]


class HostState(msgspec.Struct, frozen=True):
    events: tuple[HostEvent, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    infiniband: dict[str, Port] = {}
    pressure: dict[str, float] = {}
    unreadable: dict[str, str] = {}
    """Each source that could not be read, with the reason."""


class Cgroup(msgspec.Struct, frozen=True):
    path: str
    memory_limit: int | None
    oom_kills: int | None


class Disk(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file system. One that did not answer has a ``problem`` and no figures."""

    mount: str
    kind: str
    source: str
    is_local: bool
    is_full: bool = False
    total_bytes: int | None = None
    free_bytes: int | None = None
    free_inodes: int | None = None
    problem: str | None = None


class FileWait(msgspec.Struct, frozen=True):
    """A thread that has slept in one call, without waking, for at least ``seconds``."""

    pid: int
    thread: int
    seconds: float
    kernel_function: str
    call: str | None = None
    file: str | None = None
    mount: str | None = None


class RankState(msgspec.Struct, frozen=True):
    signs: tuple[str, ...] = ()
    gpu: str | None = None
    cgroup: Cgroup | None = None
    disks: tuple[Disk, ...] = ()
    blocked: tuple[FileWait, ...] = ()


class HostReport(msgspec.Struct, frozen=True):
    name: str
    host: HostState
    ranks: dict[int, RankState]
