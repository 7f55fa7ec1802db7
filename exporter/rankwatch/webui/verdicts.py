"""How a verdict is headed, and which runbook goes with it."""

from typing import NamedTuple

from rankwatch.diagnosis import stuck
from rankwatch.diagnosis.verdict import Cause, Status, Verdict


class Headline(NamedTuple):
    word: str
    tone: str
    """``good``, ``warning``, ``bad`` or ``neutral``, which the stylesheet gives a colour."""


def headline(verdict: Verdict) -> Headline:
    """The status ``healthy`` means only that nothing pages, which is not enough for green."""
    if verdict.status is not Status.HEALTHY:
        tone = "neutral" if verdict.status is Status.UNKNOWN else "bad"
        return Headline(verdict.status.value, tone)
    if verdict.stragglers or verdict.slowdown:
        return Headline("slow", "warning")
    if stuck.is_held_back(verdict):
        return Headline("waiting", "warning")
    if verdict.cause:
        return Headline("paused" if verdict.cause is Cause.PAUSE else "idle", "warning")
    return Headline("healthy", "good")


def runbook_for(verdict: Verdict) -> str | None:
    named = verdict.culprits or verdict.suspects
    is_healthy = verdict.status is Status.HEALTHY
    if named and all(found.phase for found in named):
        return "TorchJobPaused"
    if verdict.culprits:
        return "TorchRankCulprit"
    if verdict.stragglers:
        return "TorchStraggler"
    if verdict.slowdown:
        return "TorchJobSlow"
    if verdict.cause is Cause.IDLE:
        return "TorchJobIdle"
    if is_healthy:
        return "TorchJobPaused" if verdict.cause is Cause.PAUSE else None
    if verdict.status is Status.FAILED:
        return "TorchWorkerUnhealthy"
    is_blind = verdict.status is Status.UNKNOWN and not verdict.waits
    return "RankwatchBlind" if is_blind else "TorchCollectiveStuck"
