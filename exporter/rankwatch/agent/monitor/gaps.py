"""A job's gaps, in which no rank makes progress: learning the longest, and noticing a stall.

A rank that waits cannot tell a checkpoint on another host from a hang. So only the leader judges a
gap, from its rounds of snapshots. The others take over its history whenever they call it, which a
long gap makes them all do.
"""

import asyncio
import contextlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from rankwatch import runtime
from rankwatch.agent.cluster.client import JobClient
from rankwatch.catalogue import MAX_TEXT
from rankwatch.diagnosis import engine, stalls, stuck
from rankwatch.diagnosis.verdict import Cause
from rankwatch.options import AUTO, DEFAULT_STUCK_AFTER
from rankwatch.records.snapshot import Snapshot

TICK = 1.0
# In ticks with progress, so a job with long steps needs several of them.
_WARM_UP, _LEARNED_AFTER = 10, 30
_JUST_NOW = 2.0
# An agent that starts again, the leader or another, needs this long to see whether a rank works.
_CATCHES_UP_IN = 10.0

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Gap(msgspec.Struct, frozen=True):
    seconds: _Seconds = 0.0
    teaches: bool = False
    warning: str | None = None
    """The summary, while ``TorchJobStalled`` is due."""
    pages: bool = False
    """Whether ``--stuck-after auto`` has lowered the threshold, which lasts until the job moves."""


class History(msgspec.Struct, frozen=True):
    """It travels between agents and is kept on disk, so a field is only ever added."""

    ticks_with_progress: int = 0
    counts_steps: bool = False
    longest: _Seconds = 0.0
    longest_before_restart: _Seconds = 0.0
    gap: Gap | None = None


class Gaps:
    def __init__(self, job: JobClient) -> None:
        self.history = History()
        self.leads = False
        """Whether this agent judged the present gap last, and so exports its warning."""
        self.needs_verdict = False
        """Whether this host has been quiet for longer than any gap so far."""
        self._job = job
        self._saved: tuple[Path, History] | None = None
        self._watched_since = self._complete_since = math.inf
        self._paused_at = -math.inf

    @property
    def threshold(self) -> float | None:
        """None until it is learned."""
        is_learned = self.history.ticks_with_progress >= _LEARNED_AFTER
        return stuck.learned_threshold(self._longest) if is_learned else None

    @property
    def stall(self) -> Gap | None:
        return gap if (gap := self.history.gap) and gap.warning else None

    @property
    def needs_stacks(self) -> bool:
        """They tell whether a gap that is about to teach is a pause."""
        return self.history.gap is not None and self.history.gap.seconds >= self._longest

    async def step(self) -> None:
        """Follow this host's own workers."""
        if self._saved is None:
            self._load()
        workers = self._job.workers.values()
        quiet = min((one.quiet for one in workers if one.quiet is not None), default=None)
        is_ending = any(one.has_ended or one.was_told_to_stop for one in workers)
        if is_ending and (gap := self.history.gap):
            self._set_gap(Gap(gap.seconds, pages=gap.pages))
        if quiet is not None and not is_ending:
            self._note_quiet(quiet)
            if quiet < _JUST_NOW:
                self._warm_up()
        self.needs_verdict = not is_ending and self._is_warm and (quiet or 0) >= self._longest
        self._save()

    def note_restart(self) -> None:
        """The new attempt warms up again, but its evaluations will take as long as before."""
        known = self._longest if self.threshold else self.history.longest_before_restart
        self._set(History(longest_before_restart=known))

    def follow(self, leaders: History | None) -> None:
        """An older leader has none."""
        self.leads, self._watched_since = False, math.inf
        if leaders:
            self._set(leaders)

    async def judge(self, snapshots: Sequence[Snapshot], *, is_excused: bool) -> None:
        """The leader calls this in each round. ``is_excused`` says that a page is held back."""
        job, now = self._job, self._job.clock()
        known = [one.quiet for one in snapshots if one.quiet is not None]
        if not (known and self._is_warm):
            return
        self._note_quiet(quiet := min(known))
        if quiet < stuck.LEAST_GAP:
            return
        self.leads, self._watched_since = True, min(self._watched_since, now)
        is_complete = len(known) >= (job.world_size or 0)
        self._complete_since = min(self._complete_since, now) if is_complete else math.inf
        # A gap that is first seen this late may have begun with a pause.
        gap = self.history.gap or Gap(teaches=quiet < stuck.learned_threshold(self._longest))
        is_ending = any(worker.was_told_to_stop for worker in job.workers.values())
        if is_ending or not stalls.is_training(snapshots):
            self._paused_at, gap = now, Gap(pages=gap.pages)
        self._set_gap(replace(gap, seconds=quiet))
        is_long = min(quiet, now - self._paused_at) >= (learned := self.threshold or math.inf)
        if is_long and now - self._watched_since >= _CATCHES_UP_IN:
            await self._judge_long_gap(snapshots, learned, is_excused=is_excused)

    def as_if_stuck(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        """In a stall, so that its suspect is checked as closely as a culprit."""
        learned = self.threshold
        return stalls.at_threshold(snapshots, learned) if learned and self.stall else snapshots

    async def _judge_long_gap(
        self, snapshots: Sequence[Snapshot], learned: float, *, is_excused: bool
    ) -> None:
        job, ranks = self._job, stalls.at_threshold(snapshots, learned)
        hosts, reach = job.roster.hosts, job.silences.reach()
        found = await asyncio.to_thread(engine.diagnose, ranks, hosts, reach)
        if (gap := self.history.gap) is None:
            return  # the job has moved meanwhile
        is_stalled, warning = stalls.is_stalled(found, ranks), gap.warning
        is_past_threshold = any(stuck.is_stuck(one.waited) for one in snapshots)
        is_complete = job.clock() - self._complete_since >= _CATCHES_UP_IN
        is_certain = is_stalled and is_complete and stalls.may_page(found, ranks)
        pages = gap.pages or (is_certain and job.settings.stuck_after == AUTO)
        is_excused |= any(one.symptoms and one.symptoms.is_paused for one in snapshots)
        if is_past_threshold and (is_excused or found.cause is Cause.IDLE):
            warning = None  # TorchJobPaused or TorchJobIdle takes over
        elif is_stalled and (warning or not (pages or is_past_threshold)):
            warning = found.summary[:MAX_TEXT]
        self._set_gap(replace(gap, warning=warning, pages=pages))

    @property
    def _longest(self) -> float:
        return max(self.history.longest, self.history.longest_before_restart, stuck.LEAST_GAP)

    @property
    def _is_warm(self) -> bool:
        return self.history.ticks_with_progress >= _WARM_UP

    def _warm_up(self) -> None:
        """The collectives before the first step were start-up, however many there were."""
        history, workers = self.history, self._job.workers
        if not history.counts_steps and workers[min(workers)].view().steps:
            history = replace(history, counts_steps=True, ticks_with_progress=0, longest=0.0)
        ticks = min(history.ticks_with_progress + 1, _LEARNED_AFTER)
        self._set(replace(history, ticks_with_progress=ticks))

    def _note_quiet(self, quiet: float) -> None:
        """Hosts differ a little in how they date the last progress."""
        history, gap = self.history, self.history.gap
        if gap and quiet < gap.seconds / 2:
            longest = max(history.longest, gap.seconds if gap.teaches else 0.0)
            self._set(replace(history, longest=longest, gap=None))

    def _set_gap(self, gap: Gap) -> None:
        self._set(replace(self.history, gap=gap))

    def _set(self, history: History) -> None:
        """A threshold below the default is in force only in a certain stall. So work, pauses and
        all that is in doubt keep the limits that they have without ``auto``."""
        self.history, gap = history, history.gap
        if gap is None:
            self._watched_since = self._complete_since = math.inf
        learned = self.threshold
        is_in_force = (gap and gap.pages) or (learned or 0) > DEFAULT_STUCK_AFTER
        for worker in self._job.workers.values():
            worker.set_learned_threshold(learned if is_in_force else None)

    def _path(self) -> Path:
        return self._job.workers[min(self._job.workers)].journal.directory / runtime.GAPS

    def _save(self) -> None:
        """An agent that starts again goes on with the threshold, the warning and the page."""
        gap = self.history.gap
        is_stall = gap is not None and (gap.warning is not None or gap.pages)
        kept = self._path(), self.history if is_stall else replace(self.history, gap=None)
        if kept != self._saved:
            self._saved = kept
            with contextlib.suppress(OSError):
                runtime.write_atomically(kept[0], msgspec.json.encode(kept[1]))

    def _load(self) -> None:
        with contextlib.suppress(OSError, msgspec.MsgspecError, UnicodeError):
            self._set(msgspec.json.decode(self._path().read_bytes(), type=History))
            self.leads = True  # until an agent ahead of it answers
