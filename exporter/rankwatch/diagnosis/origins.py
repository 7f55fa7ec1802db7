"""Whose fault it is, which hosts to take out of service, and what to do next.

A host is named only on evidence against that host. Where the evidence does not tell, the origin is
unknown.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from rankwatch.diagnosis import known_failures
from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.diagnosis.known_failures import KnownFailure, Role
from rankwatch.diagnosis.verdict import Cause, Culprit, Origin, Status, Verdict
from rankwatch.records.snapshot import Cue, Snapshot

_MAX_HOSTS_SHOWN, _MAX_EVIDENCE = 4, 8
# Python raises these for a mistake in the program. Others, such as OSError, can have any origin.
_MISTAKE = re.compile(
    r"([\w.]+\.)?(Name|UnboundLocal|Attribute|Type|Value|Key|Index|Lookup|Syntax|Indentation"
    r"|Assertion|ZeroDivision|FloatingPoint|Overflow|Arithmetic|NotImplemented|Recursion|Runtime"
    r"|Unicode\w+|StopIteration)(Error)?\b"
)
# Libraries raise these for nearly everything, also for what a driver, a disk or a peer reports.
_REPORTS_ANYTHING = "RuntimeError", "AssertionError", "ValueError"
_FROM_BELOW = re.compile(
    r"(?i)cuda|cublas|cudnn|nccl|nvidia|nvml|\bhip\b|\bgpus?\b|driver|gloo|socket|connect"
    r"|timed? ?out|PytorchStream|iostream|mmap|be opened|broken pipe|http|unavailable|new thread"
)
# A GPU that computes wrongly gives these too.
_NOT_A_NUMBER = re.compile(r"(?i)\b(nan|inf|non-?finite)\b")
# One host alone can lack a file or a package.
_MISSING = re.compile(r"(FileNotFound|ModuleNotFound|Import|Permission)Error\b")


@dataclass(frozen=True)
class Blame:
    origin: Origin
    advice: str
    evidence: str = ""
    hosts: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Sighting:
    rank: int
    failure: KnownFailure
    text: str


def assign(verdict: Verdict, job: JobSnapshot, known: Blame | None = None) -> Verdict:
    """``known`` is what was found out about the job as a whole, such as a link that is cut."""
    if verdict.status is Status.HEALTHY:
        return verdict
    judge = _Judge(job)
    own = [judge.of_culprit(culprit) for culprit in verdict.culprits]
    best = known or next((b for b in own if b.origin is not Origin.UNKNOWN), None)
    best = best or judge.of_job(verdict) or next(iter(own), None) or _by_cause(verdict)
    alike = [best, *(blame for blame in own if blame.origin is best.origin)]
    hosts = tuple(sorted({host for blame in alike for host in blame.hosts}))
    culprits = (
        msgspec.structs.replace(culprit, origin=(known or blame).origin)
        for culprit, blame in zip(verdict.culprits, own, strict=True)
    )
    best = next((blame for blame in alike if blame.hosts), best)
    if len({blame.advice for blame in alike if blame.hosts}) > 1:
        best = Blame(
            best.origin, "Drain {hosts}, which show different faults, and restart elsewhere"
        )
    evidence = dict.fromkeys(blame.evidence for blame in alike if blame.evidence)
    return msgspec.structs.replace(
        verdict,
        origin=best.origin,
        hosts=hosts,
        advice=best.advice.replace("{hosts}", _in_words(hosts)),
        evidence=tuple(evidence)[:_MAX_EVIDENCE],
        culprits=tuple(culprits),
    )


class _Judge:
    def __init__(self, job: JobSnapshot) -> None:
        self._job = job
        self._seen: dict[int, list[_Sighting]] = {}
        self._ranks_with: dict[str, set[int]] = {}
        for rank, snapshot in job.ranks.items():
            for sighting in _sightings(snapshot):
                self._seen.setdefault(rank, []).append(sighting)
                self._ranks_with.setdefault(sighting.failure.name, set()).add(rank)
        self._errors = [s.error.partition(":")[0] for s in job.ranks.values() if s.error]
        self._is_everywhere = {
            name: self._spans_the_job(ranks) for name, ranks in self._ranks_with.items()
        }

    def of_culprit(self, culprit: Culprit) -> Blame:
        snapshot = self._job.ranks.get(culprit.rank, Snapshot(culprit.rank))
        who, seen = self._job.who(culprit.rank), self._seen.get(culprit.rank, [])
        if culprit.cause in (Cause.MISMATCH, Cause.DEADLOCK):
            return Blame(Origin.CODE, culprit.cause.info.next_step)
        if not self._may_be_a_victim(culprit):  # a failing port makes no rank stop or raise
            ports = [one for one in seen if one.failure.origin is Origin.NETWORK]
            seen = [one for one in seen if one not in ports or one.text == snapshot.error]
        own = [self._of(one) for one in seen if one.failure.role is not Role.EFFECT]
        is_mistake = not any(one.text == snapshot.error for one in seen) and self._is_mistake(
            snapshot.error or ""
        )
        if is_mistake:  # whatever else is wrong with its host, that did not raise this
            advice = "Tell the job's author, since a restart will meet the same error"
            return Blame(Origin.CODE, advice, f"{who} raised {snapshot.error}")
        if own:
            return max(own, key=lambda b: (bool(b.hosts), b.origin is not Origin.UNKNOWN))
        return _by_behaviour(culprit, snapshot, who)

    def of_job(self, verdict: Verdict) -> Blame | None:
        """Where no culprit tells, a host's fault can still explain why its ranks are held up."""
        may_be_hidden = all(map(self._may_be_a_victim, verdict.culprits))
        seen = [one for found in self._seen.values() for one in found] if may_be_hidden else []
        blames = [self._of(one) for one in seen if one.failure.role is not Role.EFFECT]
        if not blames:
            return None
        best = max(blames, key=lambda b: (bool(b.hosts), b.origin is not Origin.UNKNOWN))
        hosts = tuple({host for b in blames if b.origin is best.origin for host in b.hosts})
        return Blame(best.origin, best.advice, best.evidence, hosts)

    def _may_be_a_victim(self, culprit: Culprit) -> bool:
        """NCCL aborts the rank at either end of a link that fails."""
        snapshot = self._job.ranks.get(culprit.rank, Snapshot(culprit.rank))
        roles = (one.failure.role for one in self._seen.get(culprit.rank, ()))
        is_aborted = snapshot.uses_device and snapshot.end is not None and snapshot.end.is_abort
        return culprit.cause is Cause.DEVICE or is_aborted or Role.EFFECT in roles

    def _of(self, sighting: _Sighting) -> Blame:
        failure, host = sighting.failure, self._job.hosts.get(sighting.rank)
        evidence = f"{self._job.who(sighting.rank)}: {sighting.text}"
        if failure.role is not Role.HOST:
            return Blame(failure.origin, failure.advice, evidence)
        if self._is_everywhere[failure.name]:
            shared = Origin.UNKNOWN if failure.origin is Origin.MACHINE else failure.origin
            advice = "Look at what the ranks share and drain no host, since all show the same error"
            return Blame(shared, advice, evidence)
        if host is None:
            advice = failure.advice.replace("{hosts}", f"the host of rank {sighting.rank}")
            return Blame(failure.origin, advice, evidence)
        return Blame(failure.origin, failure.advice, evidence, (host,))

    def _spans_the_job(self, ranks: set[int]) -> bool:
        """In a job on one host, what that host reports about itself is still against it."""
        job = self._job
        hosts = {job.hosts.get(rank) for rank in ranks}
        if len(set(job.hosts.values())) > 1 and hosts >= set(job.hosts.values()):
            return True
        is_raised = all(
            one.text == job.ranks[rank].error
            for rank in ranks
            for one in self._seen[rank]
            if one.failure.role is Role.HOST
        )
        return is_raised and 1 < len(ranks) == job.size

    def _is_mistake(self, error: str) -> bool:
        if found := _MISSING.match(error):
            return self._errors.count(found[0]) == self._job.size
        is_from_below = error.startswith(_REPORTS_ANYTHING) and _FROM_BELOW.search(error)
        return bool(_MISTAKE.match(error)) and not (is_from_below or _NOT_A_NUMBER.search(error))


def _sightings(snapshot: Snapshot) -> Iterator[_Sighting]:
    how = snapshot.end.how if snapshot.end and not snapshot.end.error else None
    for text in filter(None, (snapshot.error, how, *snapshot.signs)):
        if failure := known_failures.match(text):
            yield _Sighting(snapshot.rank, failure, text)


def _by_behaviour(culprit: Culprit, snapshot: Snapshot, who: str) -> Blame:
    """For a rank that shows no known failure."""
    if snapshot.end and snapshot.end.has_finished:
        advice = "Tell the job's author to give all ranks the same number of steps"
        return Blame(Origin.CODE, advice, f"{who} left with status 0 before the others had ended")
    if snapshot.error:
        advice = "Read the traceback, and restart once to see whether the error comes back"
        return Blame(Origin.UNKNOWN, advice, f"{who} raised {snapshot.error}")
    if snapshot.stall and snapshot.stall.waits_for == Cue.DEBUGGER:
        advice = "Tell the job's author to take the breakpoint out"
        return Blame(Origin.CODE, advice, f"{who} is at a debugger's prompt")
    if snapshot.stall and snapshot.stall.waits_for == Cue.LOCK:
        advice = "Remove the lock file if a killed job left it behind"
        return Blame(Origin.UNKNOWN, advice, f"{who} waits for a lock file")
    return Blame(Origin.UNKNOWN, culprit.cause.info.next_step)


def _by_cause(verdict: Verdict) -> Blame:
    if verdict.cause:
        return Blame(Origin.UNKNOWN, verdict.cause.info.next_step)
    if verdict.no_data:
        return Blame(Origin.UNKNOWN, "Check the hosts of the ranks that give no data")
    if verdict.status is Status.FAILED:
        return Blame(Origin.UNKNOWN, "Read the first error in the job's log, and restart it")
    return Blame(Origin.UNKNOWN, "Compare the ranks' stacks before you restart the job")


def _in_words(hosts: Sequence[str]) -> str:
    shown, more = list(hosts[:_MAX_HOSTS_SHOWN]), len(hosts) - _MAX_HOSTS_SHOWN
    shown += [f"{more} more"] * (more > 0)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
