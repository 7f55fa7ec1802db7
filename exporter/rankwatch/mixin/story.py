"""The parts of a promtool test: what is scraped, and what must be firing when."""

from __future__ import annotations

from dataclasses import dataclass, field

from rankwatch.catalogue import (
    IN_FLIGHT,
    LAST_PROGRESS,
    LIVE_WORKERS,
    OLDEST,
    STUCK_AFTER,
    WORKER_STATE,
    WORKER_UNHEALTHY,
    Metric,
)

STEP = 10
_END = 1800

Labels = dict[str, str]


@dataclass
class Story:
    """Times are seconds. A series is scraped from ``start`` up to ``stop``, then goes stale."""

    name: str
    series: dict[str, dict[int, float]] = field(default_factory=dict)
    checks: list[dict[str, object]] = field(default_factory=list)

    def put(
        self,
        metric: Metric,
        labels: Labels,
        value: float | None,
        start: int = 0,
        stop: int = _END,
    ) -> None:
        """A value of None is the time since ``start``."""
        samples = self.series.setdefault(_selector(metric.name, labels), {})
        samples |= {t: t - start if value is None else value for t in range(start, stop, STEP)}

    def expect(self, at: int, *firing: Labels) -> None:
        """Exactly these alerts are firing."""
        samples = [{"labels": _selector("", labels), "value": 1} for labels in firing]
        expr = 'sum without (alertstate) (ALERTS{alertstate="firing"})'
        self.checks.append({"expr": expr, "eval_time": f"{at}s", "exp_samples": samples})

    def as_test(self) -> dict[str, object]:
        inputs = [{"series": name, "values": _spell(v)} for name, v in self.series.items()]
        return {
            "name": self.name,
            "interval": f"{STEP}s",
            "input_series": inputs,
            "promql_expr_test": self.checks,
        }


class Job:
    """Two ranks behind one agent, healthy unless a story says otherwise."""

    def __init__(self, story: Story, stop: int = _END, threshold: int = 60, **labels: str) -> None:
        self.labels = {"run": "llm", **labels}
        self.agent = {"instance": f"{labels.get('namespace', 'node')}:29310"}
        self._story, self._stop = story, stop
        target = {**self.agent, **labels}
        story.put(LIVE_WORKERS, target, 2, stop=stop)
        self.put(STUCK_AFTER, threshold)
        for rank in "01":
            self.put(WORKER_STATE, 1, rank=rank, state="running")
            self.put(LAST_PROGRESS, 0, rank=rank)
            self.put(OLDEST, 0, rank=rank, group="0")
            self.put(IN_FLIGHT, 0, rank=rank, group="0")

    def put(
        self,
        metric: Metric,
        value: float | None,
        start: int = 0,
        stop: int | None = None,
        **labels: str,
    ) -> None:
        everything = {**self.agent, **self.labels, **labels}
        self._story.put(metric, everything, value, start, stop or self._stop)

    def waits(self, rank: str, start: int, stop: int | None = None, group: str = "0") -> None:
        self.put(IN_FLIGHT, 1, start, stop, rank=rank, group=group)
        self.put(OLDEST, None, start, stop, rank=rank, group=group)
        self.put(LAST_PROGRESS, None, start, stop, rank=rank)

    def becomes(
        self, rank: str, state: str, start: int, stop: int | None = None, reason: str = ""
    ) -> None:
        self.put(WORKER_STATE, 0, rank=rank, state=state)
        self.put(WORKER_STATE, 1, start, stop, rank=rank, state=state)
        self.put(WORKER_STATE, 0, start, stop, rank=rank, state="running")
        if reason:
            self.put(WORKER_UNHEALTHY, None, start, stop, rank=rank, reason=reason)

    def alert(self, name: str, severity: str = "critical", **labels: str) -> Labels:
        return {"alertname": name, "severity": severity, **self.labels, **labels}


def _selector(name: str, labels: Labels) -> str:
    return name + "{" + ", ".join(f'{k}="{v}"' for k, v in sorted(labels.items())) + "}"


def _spell(samples: dict[int, float]) -> str:
    """promtool's notation, with runs of equal steps folded."""
    words: list[str] = []
    run: list[float] = []
    for t in range(0, max(samples) + 2 * STEP, STEP):
        value = samples.get(t)
        if run and (value is None or (len(run) > 1 and value - run[-1] != run[1] - run[0])):
            words.append(_fold(run))
            run = []
            if value is None:
                words.append("stale")
                continue
        if value is None:
            words.append("_")
        else:
            run.append(value)
    return " ".join(words)


def _fold(run: list[float]) -> str:
    first, *rest = run
    return f"{first:g}{rest[0] - first:+g}x{len(rest)}" if rest else f"{first:g}"
