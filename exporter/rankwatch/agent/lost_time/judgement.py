"""What the job's verdict and its stragglers mean for its lost time."""

from dataclasses import dataclass

from rankwatch.agent.lost_time.attempt import Attempt
from rankwatch.agent.performance.ranking import Findings
from rankwatch.catalogue import Loss
from rankwatch.diagnosis.verdict import Cause, Status, Verdict

# The verdict trails a recovery by a moment.
_HAS_JUST_MOVED = 3.0


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict | None
    has_page: bool
    is_stalled: bool
    """Whether it is past its learned threshold, with no pause or work to explain that."""
    findings: Findings

    def is_hung(self, attempt: Attempt, now: float) -> bool:
        """A page has weighed the pauses and the work that could excuse a wait."""
        verdict, still = self.verdict, now - attempt.progress_at
        if attempt.ended_at is not None or still < min(_HAS_JUST_MOVED, attempt.stuck_after):
            return False
        if self.is_stalled or verdict is None or verdict.status is Status.HEALTHY:
            return self.is_stalled
        if verdict.status is not Status.STUCK:  # a failure's page outlasts the restart
            return self.has_page and still >= attempt.stuck_after
        return self.has_page or (verdict.cause is Cause.IDLE and attempt.training_since is not None)

    @property
    def shares(self) -> dict[Loss, float]:
        """Of the time in training. A straggler that is faster than the slowest costs nothing."""
        slowest = max((one.score for one in self.findings.stragglers), default=0.0)
        return {Loss.STRAGGLER: slowest, Loss.UNEVEN: self.findings.uneven or 0.0}

    @property
    def is_uneven(self) -> bool:
        return bool(self.findings.uneven)

    @property
    def stragglers(self) -> set[int]:
        return {one.rank for one in self.findings.stragglers}
