"""What happened when, from the ranks' histories, their endings and their hosts' reports."""

import contextlib
import datetime
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from rankwatch.catalogue import State
from rankwatch.ranks import in_words
from rankwatch.records import JSON_ERRORS
from rankwatch.records.incident import HostReport, Manifest, PastStop, StatusSample
from rankwatch.records.snapshot import End

# Ranks are sampled every two seconds, each at its own moment.
_TOGETHER = 3.0
_LATEST = 2.0**35
_STATES = {
    State.INITIALIZING: "initializing",
    State.RUNNING: "running",
    State.STUCK: "stuck: waiting for longer than the threshold",
    State.IDLE: "idle: in no collective for longer than the threshold",
    State.GIL: "a thread holds the GIL and does not let go",
    State.FROZEN: "frozen",
}
_TRIGGERS = {
    "stuck": "the job was stuck",
    "pause": "a pause had held the job up for the threshold",
    "straggler": "a rank was slowing the job down",
    "death": "a worker had died or raised",
    "backend": "a backend's health check failed",
    "overdue": "a phase was past its deadline",
    "timer": "an elastic timer expired",
    "request": "somebody asked for it",
    "periodic": "--incident-every asks for one",
}


class Rank(msgspec.Struct, frozen=True):
    """Of ``workers.json``. A large job's histories are decoded one at a time."""

    torch: str | None = None
    state: State | None = None
    end: End | None = None
    exception: str | None = None
    history: msgspec.Raw = msgspec.Raw(b"[]")


@dataclass
class Event:
    at: float
    what: str
    ranks: list[int] = field(default_factory=list)
    host: str = ""

    @property
    def who(self) -> str:
        return in_words(self.ranks, limit=4) if self.ranks else self.host

    @property
    def time(self) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(self.at, datetime.timezone.utc)


def saved_at(created: str | None) -> datetime.datetime | None:
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.datetime.fromisoformat(created or "").astimezone(datetime.timezone.utc)
    return None


def events(
    manifest: Manifest | None,
    ranks: Mapping[int, Rank],
    ended: Mapping[int, Rank],
    hosts: Iterable[HostReport],
    stops: Iterable[PastStop],
) -> list[Event]:
    """Oldest first. What several ranks did at about the same time is one event."""
    saved = saved_at(manifest.created) if manifest else None
    now = saved.timestamp() if saved else 0.0
    own = [Event(at, what, [rank]) for rank in ranks for at, what in _of_rank(ranks[rank], now)]
    for rank, found in {**ranks, **ended}.items():
        if found.end:
            first = ", as the first on its host" * found.end.is_first
            own.append(Event(found.end.at, f"ended{first}: {found.end.how}", [rank]))
    reported = {(e.at, e.text, h.name) for h in hosts for e in h.host.events if e.after is not None}
    others = [Event(at, text, host=name) for at, text, name in sorted(reported)]
    if manifest:
        for rank, timer in manifest.expired.items():
            own.append(Event(timer.at, f"the timer {', '.join(timer.scopes)} expired", [rank]))
        why = _TRIGGERS.get(manifest.trigger, manifest.trigger)
        others.append(Event(now, f"This incident was saved, because {why}"))
        if manifest.outcome:
            others.append(Event(manifest.outcome.at, f"The job {manifest.outcome.what}"))
        stopped = (stop.at for stop in stops if stop.incident == manifest.id)
        others += [Event(at, "The job was stopped, as --on-stuck stop asks") for at in stopped]
    return sorted((e for e in (*_merged(own), *others) if 0 < e.at < _LATEST), key=lambda e: e.at)


def _of_rank(rank: Rank, now: float) -> Iterator[tuple[float, str]]:
    try:
        history = msgspec.json.decode(rank.history, type=list[StatusSample])
    except JSON_ERRORS:
        return
    if rank.end:  # the agent learns of an end a moment late
        history = [sample for sample in history if sample.at < rank.end.at]
    for before, sample in itertools.pairwise(history):
        if sample.state is not before.state and sample.state in _STATES:
            yield sample.at, _STATES[sample.state]
    if history and not rank.end and rank.state in _STATES and rank.state is not history[-1].state:
        yield max(now, history[-1].at), _STATES[rank.state]
    yield from _last_phase(history)
    yield from _last_progress(history)


def _last_phase(history: Sequence[StatusSample]) -> Iterator[tuple[float, str]]:
    """Earlier ones are left out, since a script may declare one in every step."""
    if history and (phase := history[-1].phase):
        since = list(itertools.takewhile(lambda s: s.phase == phase, reversed(history)))
        already = "already " * (len(since) == len(history))
        yield since[-1].at, f"{already}in the pause {phase}"


def _last_progress(history: Sequence[StatusSample]) -> Iterator[tuple[float, str]]:
    if not (history and history[-1].groups):
        return
    last = history[-1]
    still = list(itertools.takewhile(lambda s: s.groups == last.groups, reversed(history)))
    step = f", at step {last.steps}" if last.steps else ""
    if len(still) == 1:
        yield last.at, f"last seen making progress{step}"
    elif any(in_flight for _, in_flight in last.groups.values()):
        began = "already waiting" if len(still) == len(history) else "began to wait"
        yield still[-1].at, f"{began}{step}"
    else:
        ever = "already without progress" if len(still) == len(history) else "last progress"
        yield still[-1].at, f"{ever}{step}"


def _merged(own: Iterable[Event]) -> list[Event]:
    merged: list[Event] = []
    latest: dict[str, Event] = {}
    for event in sorted(own, key=lambda event: event.at):
        if (same := latest.get(event.what)) and event.at - same.at < _TOGETHER:
            same.ranks += event.ranks
        else:
            merged.append(event)
            latest[event.what] = event
    return merged
