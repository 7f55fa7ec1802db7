"""What a diagnosis says. Its JSON is a public format: fields are only ever added."""

from collections.abc import Mapping
from enum import Enum

import msgspec

from rankwatch.catalogue import ACTIVITY_WORDS
from rankwatch.diagnosis.causes import Cause as Cause

MAX_TRACEBACKS = 3


class Status(str, Enum):
    HEALTHY = "healthy"
    STUCK = "stuck"
    FAILED = "failed"
    UNKNOWN = "unknown"


class Origin(str, Enum):
    """Whose fault it is."""

    CODE = "code"
    MACHINE = "machine"
    NETWORK = "network"
    STORAGE = "storage"
    UNKNOWN = "unknown"


class Culprit(msgspec.Struct, frozen=True):
    """``group``, ``op`` and ``seq`` are the operation that others wait in, or that differs."""

    rank: int
    cause: Cause
    host: str | None = None
    site: str | None = None
    evidence: str = ""
    group: str | None = None
    op: str | None = None
    seq: int | None = None
    shapes: str | None = None
    waiters: str | None = None
    """The ranks that wait for it there, as ranges."""
    phase: str | None = None
    tie: bool = False
    error: str | None = None
    """The type and the first line of its exception, with secrets hidden."""
    traceback: str | None = None
    origin: Origin | None = None


class Link(msgspec.Struct, frozen=True):
    """One step in the chain of waits. Ranks are written as ranges."""

    waiters: str
    awaited: str
    group: str
    op: str
    seq: int
    text: str


class HotSpot(msgspec.Struct, frozen=True):
    """A line of user code, with the share of time that a straggler and its peers spend there."""

    function: str
    site: str
    share: float
    peers_share: float


class Straggler(msgspec.Struct, frozen=True):
    rank: int
    score: float
    rank_hours_per_hour: float
    host: str | None = None
    hot_spots: tuple[HotSpot, ...] = ()
    activity: str | None = None
    """The ``ThreadActivity`` that takes it longer than its peers."""
    site: str | None = None

    def describe(self) -> str:
        parts = [
            f"rank {self.rank}{f' on {self.host}' if self.host else ''} costs the job "
            f"{self.score:.0%} of its time",
            f"or {self.rank_hours_per_hour:g} rank-hours per hour",
            _in_words(self.activity),
        ]
        spots = [
            f"{spot.share:.0%} of its time in {spot.function} ({spot.site}), where its peers "
            f"spend {spot.peers_share:.0%}"
            for spot in self.hot_spots
        ]
        text = ", ".join(filter(None, parts))
        return f"{text}; it spends {', and '.join(spots)}" if spots else text


class Slowdown(msgspec.Struct, frozen=True):
    """Steps take ``ratio`` longer than the job's norm, and ``activity`` has grown most."""

    ratio: float
    step_seconds: float
    usual_step_seconds: float
    activity: str

    def describe(self) -> str:
        return (
            f"steps take {self.ratio:.0%} longer than usual, {self.step_seconds:.3g} s against "
            f"{self.usual_step_seconds:.3g} s; a rank spends the added time mostly "
            f"{_in_words(self.activity)}"
        )


def describe_uneven_work(share: float) -> str:
    return f"uneven work costs the job {share:.0%} of its time: the last rank keeps changing"


def _in_words(activity: str | None) -> str:
    return next((words for one, words in ACTIVITY_WORDS.items() if one.value == activity), "")


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    status: Status
    summary: str
    cause: Cause | None = None
    culprits: tuple[Culprit, ...] = ()
    victims: tuple[int, ...] = ()
    no_data: tuple[int, ...] = ()
    suspects: tuple[Culprit, ...] = ()
    """Who the culprits will be, if a wait that is still short lasts past the threshold."""
    waits: tuple[Link, ...] = ()
    stragglers: tuple[Straggler, ...] = ()
    notes: tuple[str, ...] = ()
    cannot_heal: bool = False
    will_restart: bool = False
    origin: Origin | None = None
    """None while the job is healthy, and in a verdict that an older release saved."""
    hosts: tuple[str, ...] = ()
    """Those to take out of service."""
    advice: str | None = None
    evidence: tuple[str, ...] = ()
    """What the origin and the hosts rest on."""
    incident: str | None = None
    """The folder in which the evidence is saved, once it is."""
    incident_host: str | None = None
    """The host that saved it, which matters where that folder is not shared."""
    ended: str | None = None
    """When the job's last rank on this host ended, if this is the last verdict of such a job."""
    slowdown: Slowdown | None = None
    uneven_work: float | None = None
    """The share of time lost to whichever rank is last in each step, where it was measured."""

    @property
    def incident_place(self) -> str | None:
        """``HOST:FOLDER``"""
        return self.incident and f"{self.incident_host or ''}:{self.incident}"

    def with_incident(self, place: str) -> "Verdict":
        host, _, folder = place.partition(":")
        return msgspec.structs.replace(self, incident=folder, incident_host=host)

    def with_tracebacks(self, by_rank: Mapping[int, str | None]) -> "Verdict":
        culprits = [
            msgspec.structs.replace(found, traceback=found.traceback or by_rank.get(found.rank))
            for found in self.culprits
        ]
        return msgspec.structs.replace(self, culprits=tuple(culprits))
