"""The diagnosis. It takes every wait for a hang; ``stuck`` decides whether it is one yet."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from rankwatch.catalogue import Reason, State
from rankwatch.diagnosis import mismatch, stuck, wording
from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.diagnosis.roots import Root, Search, cause_of_absence, may_blame_unreachable
from rankwatch.diagnosis.verdict import Cause, Status, Verdict
from rankwatch.diagnosis.waits import Waits
from rankwatch.ranks import in_words
from rankwatch.records.snapshot import Snapshot


def diagnose(snapshots: Iterable[Snapshot], hosts: Mapping[int, str] | None = None) -> Verdict:
    job = JobSnapshot(snapshots, hosts or {})
    if not job.ranks:
        return Verdict(status=Status.UNKNOWN, summary="there is no data from any rank")
    case = _Case(job)
    verdict = (
        case.death()
        or case.hang()
        or case.rendezvous()
        or case.silent_mismatch()
        or case.failure()
        or case.calm()
    )
    reasons = {s.end.reason for s in job.ranks.values() if s.end and s.end.reason}
    return msgspec.structs.replace(verdict, will_restart=reasons == {Reason.RESTARTING})


class _Case:
    """Each method gives a verdict if its kind of trouble is there."""

    def __init__(self, job: JobSnapshot) -> None:
        self._job = job
        self._waits = Waits(job)
        self._mismatches = mismatch.find(job)
        self._search = Search(job, self._waits, self._mismatches)
        self._ends = {rank: s.end for rank, s in sorted(job.ranks.items()) if s.end}
        self._failed = [rank for rank, end in self._ends.items() if end.reason]
        self._erring = [r for r, s in job.ranks.items() if s.state is State.FAILED and not s.end]

    def death(self) -> Verdict | None:
        dead = [rank for rank, end in self._ends.items() if end.is_first]
        if not dead:
            return None
        crashed = [rank for rank in dead if not self._ends[rank].is_abort]
        if not crashed:
            # Gloo aborts the rank that receives a message of the wrong size, not its sender.
            blamed = self._mismatched(self._mismatches)
            if blamed and not any(root.mismatch and root.mismatch.is_tie for root in blamed):
                return self._blame(blamed)
            others = (s for rank, s in self._job.ranks.items() if rank not in dead)
            has_gaps = self._job.no_data or any(map(_left_no_trace, others))
            if blamed or has_gaps or self._has_lone_caller():
                who = self._job.who(dead[0])
                return self._verdict(
                    Status.FAILED,
                    f"{who} went first, {self._ends[dead[0]].how}; the cause is unknown, since "
                    "a backend also aborts a rank for another rank's mistake",
                )
        awaited = {r: w for w in self._search.active for r in (*w.unseen, *w.awaited)}
        everyone = [r for r, s in self._job.ranks.items() if not (s.end and s.end.has_left)]
        in_order = sorted(crashed or dead, key=lambda rank: self._ends[rank].at)
        return self._blame(
            [Root(r, Cause.DEAD, awaited.get(r), cannot_heal=True) for r in in_order],
            victims=everyone,
        )

    def _has_lone_caller(self) -> bool:
        """Whether some collective shows in one trace alone, with nothing to compare it to."""
        for group in self._job.groups.values():
            entered = [track.entered or 0 for track in group.tracks.values()]
            if len(group.members) > 1 and max(entered) and entered.count(max(entered)) == 1:
                return True
        return False

    def hang(self) -> Verdict | None:
        if roots := self._search.roots():
            return self._blame(roots)
        # A wait that its peers have finished, and that holds nobody up, is just an older snapshot.
        waits = [w for w in self._search.active if self._job.is_live or not w.finished]
        if not waits:
            return None
        if earlier := [m for m in self._mismatches if any(m.group is w.group for w in waits)]:
            return self._blame(self._mismatched(earlier))
        ends = [wait for wait in waits if not wait.awaited] or waits
        wait = max(ends, key=lambda w: (bool(w.unseen), not w.is_complete, len(w.waiters)))
        start = f"{in_words(wait.waiters)} {'wait' if wait.waiters[1:] else 'waits'} in {wait}"
        if outdated := self._waits.outdated.intersection(wait.unseen):
            ranks = in_words(outdated)
            why = f"the dump of {ranks} is older than the others, so they do not compare"
        elif wait.unseen:
            why = f"what {in_words(wait.unseen)} did cannot be seen"
        elif not wait.is_complete:
            why = "torch did not record who else takes part"
        elif wait.finished or wait.awaited:
            why = "the waits lead to no single rank"
        else:
            summary = f"{start}; all have arrived and none completes, which points at the network"
            return self._verdict(self._stuck_or_failed(), summary, Cause.NETWORK)
        status = Status.FAILED if self._failed else Status.UNKNOWN
        return self._verdict(status, f"{start}, and the cause is unknown: {why}")

    def rendezvous(self) -> Verdict | None:
        job = self._job
        early = [r for r, s in job.ranks.items() if s.in_rendezvous]
        late = [r for r, s in job.ranks.items() if not s.joined and not s.in_rendezvous]
        # With lazy initialisation the others return, and then block where nothing is recorded.
        idle = [r for r, s in job.ranks.items() if s.joined and s.state is State.IDLE]
        if late and (early or idle):
            roots = [Root(rank, cause_of_absence(job.ranks[rank])) for rank in late]
            return self._blame(roots, victims=early + idle)
        if not early:
            return None
        if frozen := [rank for rank in early if job.ranks[rank].state is State.FROZEN]:
            return self._blame([Root(rank, Cause.FROZEN) for rank in frozen], victims=early)
        if job.no_data and may_blame_unreachable(job):
            return self._blame([Root(r, Cause.UNREACHABLE) for r in job.no_data], victims=early)
        start = f"init_process_group does not finish on {in_words(early)}"
        if job.no_data:
            return self._verdict(Status.UNKNOWN, f"{start}, and most ranks give no data")
        summary = f"{start}, though all have arrived, which points at the network"
        return self._verdict(self._stuck_or_failed(), summary, Cause.NETWORK, victims=early)

    def silent_mismatch(self) -> Verdict | None:
        if not self._mismatches:
            return None
        return self._blame(self._mismatched(self._mismatches), Status.FAILED)

    def failure(self) -> Verdict | None:
        if self._failed:
            rank = min(self._failed, key=lambda rank: self._ends[rank].at)
            lost = self._ends[rank].reason is Reason.ABORTED and not self._job.ranks[rank].overdue
            how = self._ends[rank].how + " on a timeout or a lost connection" * lost
            summary = f"{self._job.who(rank)} {how}; the cause is unknown"
            return self._verdict(Status.FAILED, summary)
        if self._erring:
            summary = f"a backend reports an error on {in_words(self._erring)}"
            return self._verdict(Status.FAILED, summary)
        for rank, snapshot in sorted(self._job.ranks.items()):
            if snapshot.overdue and not snapshot.end:
                where = f"; it is in {snapshot.site}" if snapshot.site else ""
                summary = f"{self._job.who(rank)} is past the deadline of {snapshot.overdue}{where}"
                return self._verdict(Status.STUCK, summary)
        return None

    def calm(self) -> Verdict:
        job = self._job
        living = [snapshot for snapshot in job.ranks.values() if not snapshot.end]
        if not living:
            how = "was stopped" if any(end.stopped for end in self._ends.values()) else "ended"
            return self._verdict(Status.HEALTHY, f"the job {how}")
        if blind := [snapshot.rank for snapshot in living if snapshot.blind]:
            return self._verdict(Status.UNKNOWN, f"what {in_words(blind)} did cannot be seen")
        if not job.is_live and not any(s.last_call or s.tracks for s in living):
            return self._verdict(Status.UNKNOWN, "the dumps hold nothing: was the recorder on?")
        is_still = all(stuck.is_stuck(s.waited) and s.joined for s in living)
        if job.is_live and is_still and not job.no_data:
            return self._idle(living)
        rest = f"; there is no data from {in_words(job.no_data)}" if job.no_data else ""
        calm = self._verdict(Status.HEALTHY, f"no rank is waiting for another{rest}")
        return calm if job.is_live else msgspec.structs.replace(calm, notes=self._doubts()[:3])

    def _doubts(self) -> tuple[str, ...]:
        notes = []
        for group in self._job.groups.values():
            tracks = group.tracks.items()
            entered = {r: t.entered for r, t in tracks if t.entered and t.backend == "gloo"}
            last = max(entered.values(), default=0)
            if behind := [rank for rank, seq in entered.items() if seq < last]:
                notes.append(
                    f"{in_words(behind)} had not reached #{last} of {group}. That is normal in a "
                    "running job, but Gloo before torch 2.15 also records a timeout as finished"
                )
        return tuple(notes)

    def _idle(self, living: Sequence[Snapshot]) -> Verdict:
        summary = "the job is idle: nobody is in a collective and nothing moves"
        if sites := Counter(snapshot.site for snapshot in living if snapshot.site).most_common(1):
            there = [snapshot.rank for snapshot in living if snapshot.site == sites[0][0]]
            summary += f"; {in_words(there)} {'are' if there[1:] else 'is'} in {sites[0][0]}"
        if all(snapshot.phase for snapshot in living):
            return self._verdict(Status.HEALTHY, f"the job is in the phase {living[0].phase}")
        return self._verdict(Status.STUCK, summary, Cause.IDLE)

    @staticmethod
    def _mismatched(found: Sequence[mismatch.Mismatch]) -> list[Root]:
        roots = {
            rank: Root(rank, Cause.MISMATCH, mismatch=m, cannot_heal=m.is_pending)
            for m in reversed(found)
            for rank in m.culprits
        }
        return [roots[rank] for rank in sorted(roots)]

    def _stuck_or_failed(self) -> Status:
        return Status.FAILED if self._failed else Status.STUCK

    def _blame(
        self, roots: Sequence[Root], status: Status | None = None, victims: Sequence[int] = ()
    ) -> Verdict:
        words = wording.Wording(self._job)
        ranks = [root.rank for root in roots]
        named = {id(root.mismatch) for root in roots}
        notes = [wording.describe_mismatch(m) for m in self._mismatches if id(m) not in named]
        if any(root.cause is Cause.DEAD for root in roots):
            status = Status.FAILED
        return Verdict(
            status=status or self._stuck_or_failed(),
            summary=words.summary(roots),
            cause=roots[0].cause,
            culprits=tuple(map(words.culprit, roots)),
            victims=tuple(sorted({*victims, *self._victims()} - set(ranks))),
            no_data=tuple(self._job.no_data),
            waits=wording.chain(self._search.active, ranks),
            notes=tuple(notes[:10]),
            cannot_heal=all(root.cannot_heal for root in roots),
        )

    def _verdict(
        self, status: Status, summary: str, cause: Cause | None = None, victims: Sequence[int] = ()
    ) -> Verdict:
        if status is Status.HEALTHY:
            return Verdict(status=status, summary=summary, no_data=tuple(self._job.no_data))
        return Verdict(
            status=status,
            summary=summary,
            cause=cause,
            victims=tuple(sorted({*victims, *self._victims()})),
            no_data=tuple(self._job.no_data),
            waits=wording.chain(self._search.active, []),
        )

    def _victims(self) -> set[int]:
        waiting = {rank for wait in self._search.active for rank in wait.waiters}
        waiting.update(rank for wait in self._search.active for rank in wait.missing)
        cut_short = (r for r, end in self._ends.items() if end.reason or end.stopped)
        return waiting.union(cut_short if self._failed else ())


def _left_no_trace(snapshot: Snapshot) -> bool:
    return snapshot.blind and not (snapshot.end and snapshot.end.has_trace)
