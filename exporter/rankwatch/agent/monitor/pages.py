"""A job's page: opened once, the same on all its agents, and closed on evidence.

An alert whose labels changed would be a second notification. So a page follows the verdict only
until a monitoring system or another agent has seen it. From then on only its text changes, and it
gains alerts that its first one inhibits.
"""

import contextlib
import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec.structs import replace

from rankwatch import runtime
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.monitor import page_policy
from rankwatch.agent.monitor.page_policy import Alert, Findings
from rankwatch.agent.monitor.readers import Readers
from rankwatch.agent.workers.journal_reader import Stop
from rankwatch.catalogue import MAX_CULPRITS, PAGE_LIMIT, PageAlert
from rankwatch.diagnosis.stuck import SHORT_WAIT
from rankwatch.diagnosis.verdict import Origin, Verdict
from rankwatch.records.journal import Owner

_ORDER = list(PageAlert)
# As a hang ends, a rank that is read a moment late looks stuck while nobody is to blame.
_CONFIRM_AFTER = 2.5
# An agent that starts again, or whose host comes back, needs this long to know the job's state.
_CATCHES_UP_IN = 10.0
# Schedulers allow half of this between their SIGTERM and their SIGKILL.
_CANCELLING_TAKES = 60.0
# The rules find a pod's name in its own series, and a name that came later would page again.
_POD_IS_SCRAPED_AFTER = 30.0


class Page(msgspec.Struct, frozen=True):
    """It travels between agents, so a field is only ever added."""

    id: str
    alerts: Annotated[tuple[Alert, ...], msgspec.Meta(min_length=1)]
    """Those with the name of the first notify. The rest are its companions, which it inhibits."""
    origin: str
    owner: Owner
    summary: str = ""
    advice: str = ""
    is_partial: bool = False
    """Whether it was made without some of the ranks."""
    has_failure: bool = False
    """Whether a rank has failed. The job's end then does not close it."""
    delay: Annotated[float, msgspec.Meta(ge=0, le=PAGE_LIMIT)] = 0.0
    """For how many more seconds it is not shown."""
    is_read: bool = False
    is_open: bool = True
    incident: str = ""
    """``HOST:FOLDER``. It stays when the job restarts, and so has a verdict no longer."""


@dataclass(frozen=True)
class Closed:
    page: Page
    at: float


class Pages:
    def __init__(self, job: JobClient, readers: Readers) -> None:
        self.current: Page | None = None
        self.shown_since: float | None = None
        """None while the current page is held back."""
        self.closed: dict[str, Closed] = {}
        self.changed_at = -math.inf
        """When a page was last shown or closed."""
        self.leads = False
        """Whether this agent made the latest decision."""
        self.has_led = False
        self._job, self._readers = job, readers
        self._is_shared = self._is_loaded = self._is_of_past_attempt = False
        self._due_since = self._well_since = math.inf
        self._shows_at = self._stays_until = self._quiet_until = self._unread_at = -math.inf
        self._refreshed_at = -math.inf
        self._saved: Page | None = None
        self._paged_ends: set[tuple[int, float]] = set()

    @property
    def is_delayed(self) -> bool:
        """Until ``refresh`` has shown it, so that the agent then waits for its scrapes."""
        return self.current is not None and self._refreshed_at < self._shows_at

    def decide(self, found: Findings) -> None:
        """Called on the leader in each round."""
        self.refresh()
        if found.is_settling:
            return
        self.leads = self.has_led = True
        now = self._job.clock()
        due = page_policy.due(found) if found.has_failure or now >= self._quiet_until else []
        self._due_since = min(self._due_since, now) if due else math.inf
        is_sure = found.has_failure or any(alert.rank is not None for alert in due)
        is_confirmed = bool(due) and (is_sure or now - self._due_since >= _CONFIRM_AFTER)
        page = self.current
        is_draft = page is not None and not (page.is_read or self._is_shared)
        ends = {(one.rank, one.end.at) for one in found.snapshots if one.end and one.has_failed}
        # Hosts restart at different moments, and what is left of the last attempt has paged.
        is_confirmed &= not (self._is_of_past_attempt and ends & self._paged_ends)
        if is_confirmed and (page is None or is_draft or self._is_of_past_attempt):
            fresh = self._make(due, found.verdict, found.has_failure, found.is_partial)
            if page is None or self._is_of_past_attempt or _identity(page) != _identity(fresh):
                self._open(replace(fresh, delay=_delay(fresh, found)), is_shared=False)
        if not (page := self.current):
            return
        if not self._is_of_past_attempt:
            self._paged_ends = ends
        if page_policy.is_ill(found):
            self._well_since = math.inf
            page = replace(page, has_failure=page.has_failure or found.has_failure)
            self.current = _worded(_with_companions(page, self._placed(due)), found.verdict)
            return
        self._well_since = min(self._well_since, now)
        has_recovered = page_policy.has_recovered(found, after_failure=page.has_failure)
        if now >= self._stays_until and (has_recovered or now - self._well_since > PAGE_LIMIT):
            self._close()

    def note_stop(self, stop: Stop) -> None:
        """The hang for which this host's workers are killed. That makes it a failure."""
        if self.current is None:
            blamed = map(page_policy.blame, stop.verdict.culprits[:MAX_CULPRITS])
            due = list(blamed) or [Alert(PageAlert.STUCK)]
            self._open(self._make(due, stop.verdict, True, False), is_shared=False)
            self.has_led = True
        assert self.current
        self.current = replace(self.current, has_failure=True)

    def note_incident(self, place: str) -> None:
        if self.current and self.current.incident != place:
            self.current = replace(self.current, incident=place)

    def note_restart(self, linger: float) -> None:
        """A restart can be over between two evaluations of the rules, so its page stays a while."""
        self._quiet_until = -math.inf
        if self.current and self.current.has_failure:
            self._stays_until, self._is_of_past_attempt = self._job.clock() + linger, True

    def note_cancellation(self) -> None:
        """The hosts end at different moments, and those that are left must not page again."""
        self._quiet_until = self._job.clock() + _CANCELLING_TAKES
        if self.current and not self.current.has_failure:
            self._close()

    def close_earlier(self, page: Page) -> None:
        """That of an attempt which had other agents."""
        if page.id not in self.closed and not (self.current and self.current.id == page.id):
            self.changed_at = self._job.clock()
            self.closed[page.id] = Closed(replace(page, is_open=False), self.changed_at)

    def offer(self) -> Page | None:
        """What this agent tells another: its open page, or else the one that it closed last."""
        self.refresh()
        if self.current is None:
            return next((one.page for one in reversed(self.closed.values())), None)
        if self._may_be_outdated(self.current):
            return None
        self._is_shared = True
        return replace(self.current, delay=max(0.0, self._shows_at - self._job.clock()))

    def answer(self, theirs: Page | None) -> Page | None:
        """As the leader, take in a follower's page and return what it should hold."""
        self.merge(theirs, is_leaders=False)
        is_over = theirs is not None and theirs.is_open and theirs.id in self.closed
        return self.closed[theirs.id].page if theirs and is_over else self.offer()

    def merge(self, theirs: Page | None, *, is_leaders: bool) -> None:
        """Of two pages, one that has been read stays. If neither has, the leader's does."""
        self.refresh()
        self.leads &= not is_leaders
        if is_leaders and self.current and self._may_be_outdated(self.current):
            self._discard()
        own = self.current
        if theirs is None or theirs.id in self.closed:
            return
        if own and own.id == theirs.id:
            self.current = replace(
                _with_companions(own, theirs.alerts),
                is_read=own.is_read or theirs.is_read,
                has_failure=own.has_failure or theirs.has_failure,
            )
            if not theirs.is_open:
                self._close()
        elif theirs.is_open and (not own or (not own.is_read and (is_leaders or theirs.is_read))):
            self._open(theirs, is_shared=True)

    def refresh(self) -> None:
        """Call often. It follows what the monitoring systems have read."""
        if not self._is_loaded:
            self._load()
        now = self._refreshed_at = self._job.clock()
        page = self.current
        self.closed = {key: one for key, one in self.closed.items() if now - one.at < PAGE_LIMIT}
        if self._readers.are_overdue(now):
            self._unread_at = now
        if page and self.shown_since is not None and self._readers.last_read >= self.shown_since:
            page = self.current = replace(page, is_read=True)
        if page is None or now < self._shows_at or self._may_be_outdated(page):
            self.shown_since = None
        elif self.shown_since is None:
            self.shown_since = self.changed_at = now
        self._save()

    def _may_be_outdated(self, page: Page) -> bool:
        """A host that is cut off blames all the others. When it is back, it must not say so."""
        was_cut_off = self._job.clock() - self._unread_at < _CATCHES_UP_IN
        return was_cut_off and page.is_partial and not (page.is_read or page.has_failure)

    def _make(
        self, due: Sequence[Alert], verdict: Verdict | None, has_failure: bool, is_partial: bool
    ) -> Page:
        origin = (verdict and verdict.origin) or Origin.UNKNOWN
        owner = self._job.workers[min(self._job.workers)].info.hello.owner
        page = Page(secrets.token_hex(4), self._placed(due), origin.value, owner)
        return _worded(replace(page, is_partial=is_partial, has_failure=has_failure), verdict)

    def _placed(self, alerts: Sequence[Alert]) -> tuple[Alert, ...]:
        return tuple(
            one if one.rank is None else replace(one, pod_key=self._job.pod_key_of(one.rank))
            for one in alerts
        )

    def _open(self, page: Page, *, is_shared: bool) -> None:
        self._discard()
        self.current, self._is_shared = page, is_shared
        self._shows_at, self._well_since = self._job.clock() + page.delay, math.inf
        self.refresh()

    def _discard(self) -> None:
        """Closing another agent's page would end it there too, where it may have been read."""
        if self.current and self._is_shared and not self.current.is_read:
            self.current = None
        self._close()

    def _close(self) -> None:
        self.refresh()
        if page := self.current:
            self.changed_at = self._job.clock()
            self.closed[page.id] = Closed(replace(page, is_open=False), self.changed_at)
        self.current = self.shown_since = None
        self._is_of_past_attempt, self._stays_until = False, -math.inf
        self._save()

    def _save(self) -> None:
        """An agent that starts again goes on with the page, which only it may be able to close."""
        last = self.current or next((one.page for one in reversed(self.closed.values())), None)
        page = last and replace(last, summary="", advice="", delay=0.0)
        if page != self._saved:
            self._saved, workers = page, self._job.workers
            with contextlib.suppress(OSError):
                path = workers[min(workers)].journal.directory / runtime.PAGE
                runtime.write_atomically(path, msgspec.json.encode(page))

    def _load(self) -> None:
        self._is_loaded, workers, now = True, self._job.workers, self._job.clock()
        with contextlib.suppress(OSError, msgspec.MsgspecError, UnicodeError):
            data = (workers[min(workers)].journal.directory / runtime.PAGE).read_bytes()
            if (page := msgspec.json.decode(data, type=Page)).is_open:
                self.current, self._is_shared, self._stays_until = page, True, now + _CATCHES_UP_IN
            else:
                self.closed[page.id] = Closed(page, now)


def _identity(page: Page) -> object:
    return [one for one in page.alerts if one.name is page.alerts[0].name], page.origin


def _with_companions(page: Page, alerts: Sequence[Alert]) -> Page:
    inhibited = _ORDER[_ORDER.index(page.alerts[0].name) + 1 :]
    missing = set(inhibited).difference(one.name for one in page.alerts)
    return replace(page, alerts=(*page.alerts, *(one for one in alerts if one.name in missing)))


def _worded(page: Page, verdict: Verdict | None) -> Page:
    if verdict is None:
        return page
    summary = verdict.summary.removeprefix(SHORT_WAIT)
    return replace(page, summary=summary, advice=verdict.advice or "")


def _delay(page: Page, found: Findings) -> float:
    in_pods = {one.rank for one in page.alerts if one.pod_key}
    ages = [s.symptoms.age for s in found.snapshots if s.symptoms and s.rank in in_pods]
    return max(0.0, _POD_IS_SCRAPED_AFTER - min(ages, default=math.inf))
