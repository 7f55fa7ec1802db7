"""The diagnosis. It takes every wait for a hang; ``stuck`` decides whether it is one yet."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from rankwatch.catalogue import Reason, State
from rankwatch.diagnosis import (
    aborts,
    calm,
    inferred,
    mismatch,
    network,
    origins,
    unrecorded,
    wording,
    young_jobs,
)
from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.diagnosis.roots import Root, Search, cause_of_absence, may_blame_unreachable
from rankwatch.diagnosis.verdict import Cause, Status, Verdict
from rankwatch.diagnosis.waits import Waits
from rankwatch.ranks import in_words
from rankwatch.records import waiting
from rankwatch.records.snapshot import Snapshot


def diagnose(
    snapshots: Iterable[Snapshot],
    hosts: Mapping[int, str] | None = None,
    reach: network.Reach | None = None,
) -> Verdict:
    job = inferred.with_pending(JobSnapshot(snapshots, hosts or {}))
    if not job.ranks:
        nothing = Verdict(status=Status.UNKNOWN, summary="there is no data from any rank")
        return origins.assign(nothing, job)
    case = _Case(job)
    verdict = (
        case.death()
        or case.exception()
        or case.group_mismatch()
        or case.hang()
        or case.rendezvous()
        or case.unrecorded_hang()
        or case.silent_mismatch()
        or case.failure()
        or calm.verdict(job)
    )
    reasons = {s.end.reason for s in job.ranks.values() if s.end and s.end.reason}
    verdict = msgspec.structs.replace(verdict, will_restart=reasons == {Reason.RESTARTING})
    if cut := network.find(job, reach or network.Reach(), verdict):
        return origins.assign(cut.explain(verdict), job, cut.blame)
    return origins.assign(verdict, job)


class _Case:
    """Each method gives a verdict if its kind of trouble is there."""

    def __init__(self, job: JobSnapshot) -> None:
        self._job = job
        self._waits = Waits(job)
        self._mismatches = mismatch.find(job)
        self._search = Search(job, self._waits, self._mismatches)
        self._unrecorded = unrecorded.find(job, self._waits)
        self._all_waits = [*self._search.active, *self._unrecorded]
        self._ends = {rank: s.end for rank, s in sorted(job.ranks.items()) if s.end}
        self._failed = [rank for rank, end in self._ends.items() if end.reason]
        self._erring = [r for r, s in job.ranks.items() if s.state is State.FAILED and not s.end]

    def death(self) -> Verdict | None:
        dead = [rank for rank, end in self._ends.items() if end.is_first]
        if not dead:
            return None
        crashed = [rank for rank in dead if not self._ends[rank].is_abort]
        if not crashed and (explained := self._abort(dead)):
            return explained
        # A rank that catches a peer's crash may go on to exit with 0.
        crashed = [rank for rank in crashed if not self._ends[rank].has_finished] or crashed
        awaited = {r: w for w in self._search.active for r in (*w.unseen, *w.awaited)}
        if all(self._ends[rank].has_finished for rank in crashed):
            crashed = [rank for rank in crashed if rank in awaited] or crashed
        everyone = [r for r, s in self._job.ranks.items() if not (s.end and s.end.has_left)]
        in_order = sorted(crashed or dead, key=lambda rank: self._ends[rank].at)
        return self._blame(
            [Root(r, Cause.DEAD, awaited.get(r), cannot_heal=True) for r in in_order],
            victims=everyone,
        )

    def _abort(self, dead: Sequence[int]) -> Verdict | None:
        """A backend may abort a rank for another rank's mistake."""
        job, first = self._job, self._ends[dead[0]]
        aborted = [rank for rank, end in self._ends.items() if end.is_gloo_abort]
        for found in self._mismatches:
            if ranks := aborts.with_the_aborted(found, aborted):
                side = sorted(found.sides, key=lambda side: side[0] in ranks)
                settled = dataclasses.replace(found, sides=side, is_settled=True)
                return self._blame(self._mismatched([settled]))
        may_be_size = bool(self._mismatches) or aborts.may_have_been_sent_data(job, aborted)
        if may_be_size and not self._mismatches and (root := aborts.by_elimination(job, aborted)):
            return self._blame([root])
        if may_be_size and first.is_gloo_abort:
            summary = wording.describe_abort(job, dead[0], self._mismatches)
            return self._verdict(Status.FAILED, summary, Cause.MISMATCH)
        if job.ranks[dead[0]].uses_device and not aborts.is_gloo_in_use(job):
            # NCCL's watchdog aborts the rank whose GPU failed, and also one that has lost a peer.
            ends = self._ends.items()
            earlier = [
                r for r, end in ends if r != dead[0] and not end.stopped and end.at <= first.at
            ]
            left = [r for r in self._search.roots() if r.rank in earlier and r.cause is Cause.DEAD]
            if left:
                return self._blame(left)
            is_unclear = len(dead) > 1 or bool(earlier)
        else:
            others = (snapshot for rank, snapshot in job.ranks.items() if rank not in dead)
            is_unclear = first.is_gloo_abort and job.size > 1
            is_unclear |= any(map(_left_no_trace, others)) or self._has_lone_caller()
        if self._mismatches or job.no_data or is_unclear:
            return self._verdict(
                Status.FAILED,
                f"{job.who(dead[0])} went first, {first.how}; the cause is unknown, since "
                "a backend also aborts a rank for another rank's mistake",
            )
        return None

    def _has_lone_caller(self) -> bool:
        """Whether some collective shows in one trace alone, with nothing to compare it to."""
        for group in self._job.groups:
            entered = [track.entered or 0 for track in group.tracks.values()]
            if len(group.members) > 1 and max(entered) and entered.count(max(entered)) == 1:
                return True
        return False

    def exception(self) -> Verdict | None:
        """A rank that has raised explains what its clean-up then waits in, or leaves waiting."""
        awaited = {rank: wait for wait in self._all_waits for rank in wait.awaited}
        ranks = (snapshot for _, snapshot in sorted(self._job.ranks.items()))
        raised = [s for s in ranks if s.stall and s.stall.raised and s.stall.raised.is_final]
        roots = [Root(s.rank, cause_of_absence(s), awaited.get(s.rank)) for s in raised]
        return self._blame(roots) if roots and not self._failed else None

    def group_mismatch(self) -> Verdict | None:
        held_up = [wait for wait in self._search.active if not wait.awaited]
        if (found := unrecorded.group_mismatch(self._job, held_up)) is None:
            return None
        ranks = sorted(rank for side in found.sides[not found.is_tie :] for rank in side.ranks)
        roots = [Root(r, Cause.MISMATCH, cannot_heal=True, group_mismatch=found) for r in ranks]
        return self._blame(roots)

    def _behind_unrecorded_waits(self, roots: Sequence[Root]) -> list[Root]:
        """Replace the roots that wait themselves by the ranks that they wait for, if any."""
        held = {rank for wait in self._unrecorded for rank in wait.waiters}
        kept = [r for r in roots if r.cause is not Cause.ABSENT or r.rank not in held]
        if kept:
            return list(roots) if len(kept) == len(roots) else kept
        awaited = {rank: wait for wait in reversed(self._unrecorded) for rank in wait.missing}
        causes = {rank: cause_of_absence(self._job.ranks[rank]) for rank in sorted(awaited)}
        return [Root(rank, cause, awaited[rank]) for rank, cause in causes.items()] or list(roots)

    def _may_wait_unseen(self, root: Root) -> bool:
        """Its GPU may be in a collective that is not recorded, and so be waiting for another's."""
        snapshot = self._job.ranks.get(root.rank)
        is_held = snapshot is not None and snapshot.unseen and snapshot.held_in
        return bool(is_held and self._unrecorded) and root.cause is Cause.ABSENT

    def unrecorded_hang(self) -> Verdict | None:
        if not (waits := self._unrecorded) or self._failed:
            return None
        if roots := self._behind_unrecorded_waits([]):
            return self._blame(roots)
        if unseen := {rank: wait for wait in waits for rank in wait.unseen}:
            if may_blame_unreachable(self._job):
                return self._blame([Root(r, Cause.UNREACHABLE, w) for r, w in unseen.items()])
            return self._verdict(
                Status.UNKNOWN, f"{wording.start(waits[0])}, and most give no data"
            )
        calls = {wait.call.op for wait in waits}
        if waiting.GPU in calls or (len(calls) == 1 and not calls & {"send", "recv"}):
            return self._verdict(Status.STUCK, wording.describe_unexplained(self._job, waits))
        own = sorted((rank, wait) for wait in waits for rank in wait.waiters)
        return self._blame([Root(rank, Cause.DEADLOCK, waits_in=wait) for rank, wait in own])

    def hang(self) -> Verdict | None:
        if roots := self._search.roots():
            roots = self._behind_unrecorded_waits(roots)
            if certain := [root for root in roots if not self._may_wait_unseen(root)]:
                return self._blame(certain)
            last = {root.rank for root in roots}
            own = [wait for wait in self._unrecorded if last.intersection(wait.waiters)]
            summary = wording.describe_unexplained(self._job, own or self._unrecorded)
            return self._verdict(self._stuck_or_failed(), summary)
        # A wait that its peers have finished, and that holds nobody up, is just an older snapshot.
        waits = [w for w in self._search.active if self._job.is_live or not w.finished]
        if not waits:
            return None
        if earlier := [m for m in self._mismatches if any(m.group is w.group for w in waits)]:
            return self._blame(self._mismatched(earlier))
        ends = [wait for wait in waits if not wait.awaited] or waits
        wait = max(ends, key=lambda w: (bool(w.unseen), not w.is_complete, len(w.waiters)))
        start = wording.start(wait.by_call()[0])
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
            summary = f"{start}; {wording.describe_standstill(wait)}"
            return self._verdict(self._stuck_or_failed(), summary, Cause.NETWORK)
        status = Status.FAILED if self._failed else Status.UNKNOWN
        return self._verdict(status, f"{start}, and the cause is unknown: {why}")

    def rendezvous(self) -> Verdict | None:
        job = self._job
        early = [r for r, s in job.ranks.items() if s.in_rendezvous]
        late = [r for r, s in job.ranks.items() if not s.joined and not s.in_rendezvous]
        # With lazy initialisation the others return, and then block where nothing is recorded.
        idle = [
            r for r, s in job.ranks.items() if s.joined and (s.state is State.IDLE or s.held_in)
        ]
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
            how = wording.ending(self._ends[rank]) + " on a timeout or a lost connection" * lost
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
        named = {(m.group, m.seq) for root in roots if (m := root.mismatch)}
        unnamed = (m for m in self._mismatches if (m.group, m.seq) not in named)
        notes = [wording.describe_mismatch(self._job, m) for m in unnamed]
        if roots[0].cause is Cause.ABSENT and young_jobs.may_hide_set_up(self._job):
            notes.insert(0, young_jobs.CAVEAT)
        if any(root.cause is Cause.DEAD for root in roots):
            status = Status.FAILED
        return Verdict(
            status=status or self._stuck_or_failed(),
            summary=words.summary(roots),
            cause=roots[0].cause,
            culprits=tuple(map(words.culprit, roots)),
            victims=tuple(sorted({*victims, *self._victims()} - set(ranks))),
            no_data=tuple(self._job.no_data),
            waits=wording.chain(self._all_waits, ranks),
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
            waits=wording.chain(self._all_waits, []),
        )

    def _victims(self) -> set[int]:
        held_up = {rank for wait in self._all_waits for rank in wait.waiters}
        held_up.update(rank for wait in self._search.active for rank in wait.missing)
        cut_short = (r for r, end in self._ends.items() if end.reason or end.stopped)
        return held_up.union(cut_short if self._failed else ())


def _left_no_trace(snapshot: Snapshot) -> bool:
    return snapshot.blind and not (snapshot.end and snapshot.end.has_trace)
