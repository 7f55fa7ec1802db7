"""The parts of a promtool test: what is scraped, and what must be firing when."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from rankwatch import catalogue
from rankwatch.mixin.rules import ALERTS
from rankwatch.mixin.settings import DEFAULTS, Settings

END = 1200

Labels = dict[str, str]
Value = float | Callable[[int], float] | None
"""A constant, a function of the time since the series began, or None for that time itself."""
Series = dict[tuple[str, frozenset[tuple[str, str]]], dict[int, float]]


@dataclass
class Scenario:
    """Times are seconds. A series is scraped from ``start`` up to ``stop``, then goes stale.

    Scrapes and evaluations come every ``step``, which divides a minute. Events happen on the
    minute, so that a scenario holds at any such step.
    """

    name: str
    step: int
    settings: Settings = DEFAULTS
    series: Series = field(default_factory=dict)
    checks: dict[int, tuple[Labels, ...]] = field(default_factory=dict)

    def put(
        self,
        metric: catalogue.Metric,
        labels: Labels,
        value: Value,
        start: int = 0,
        stop: int = END,
    ) -> None:
        samples = self.series.setdefault((metric.name, frozenset(labels.items())), {})
        for t in range(start, stop, self.step):
            given = value(t - start) if callable(value) else value
            samples[t] = t - start if given is None else given

    def expect(self, at: int, *firing: Labels) -> None:
        """Exactly these alerts are firing, at the first evaluation from then on."""
        self.checks[self._next_evaluation(at)] = firing

    def expect_change(self, at: int, *firing: Labels) -> None:
        """Like ``expect``, and also checks that nothing had changed one evaluation earlier."""
        earlier = self.checks[max(self.checks)] if self.checks else ()
        self.checks.setdefault(self._next_evaluation(at) - self.step, earlier)
        self.expect(at, *firing)

    def trim(self) -> None:
        """Drop the samples after the last check, which would only slow promtool down."""
        last = max(self.checks)
        for name, samples in self.series.items():
            self.series[name] = {at: value for at, value in samples.items() if at <= last}

    def as_test(self) -> dict[str, object]:
        inputs = [
            {"series": _selector(name, dict(labels)), "values": _values(samples, self.step)}
            for (name, labels), samples in (self.series | self._implied()).items()
            if samples
        ]
        checks = [
            {
                "expr": 'sum without (alertstate) (ALERTS{alertstate="firing"})',
                "eval_time": f"{at}s",
                "exp_samples": [{"labels": _selector("", one), "value": 1} for one in firing],
            }
            for at, firing in sorted(self.checks.items())
        ]
        return {
            "name": self.name,
            "interval": f"{self.step}s",
            "input_series": inputs,
            "promql_expr_test": checks,
        }

    def _implied(self) -> Series:
        """What an agent exports along with its workers' states."""
        implied: Series = defaultdict(dict)
        for (name, labels), samples in self.series.items():
            if name != catalogue.WORKER_STATE.name:
                continue
            of_job = frozenset(pair for pair in labels if pair[0] not in ("rank", "state"))
            live = implied[catalogue.RUN_LIVE_WORKERS.name, of_job]
            state = dict(labels)["state"]
            healthy = implied[catalogue.WORKER_HEALTHY.name, labels - {("state", state)}]
            for at in (at for at, value in samples.items() if value):
                implied[catalogue.CURRENT_STATE.name, labels][at] = 1
                healthy[at] = state not in ("gil", "frozen", "failed")
                live[at] = live.get(at, 0) + (state not in ("exited", "failed"))
        return implied

    def _next_evaluation(self, at: int) -> int:
        return at + -at % self.step


class ScrapedJob:
    """Two ranks behind one agent, healthy unless a scenario says otherwise."""

    def __init__(
        self, scenario: Scenario, stop: int = END, threshold: int = 120, **labels: str
    ) -> None:
        self.labels = {"run": "llm", **labels}
        self.agent = {"instance": "node:29310"}
        self._scenario, self._stop = scenario, stop
        target = {**self.agent, **labels}
        scenario.put(catalogue.LIVE_WORKERS, target, 2, stop=stop)
        self.put(catalogue.STUCK_AFTER, threshold)
        for rank in "01":
            self.put(catalogue.WORKER_STATE, 1, rank=rank, state="running")
            self.put(catalogue.LAST_PROGRESS, 0, rank=rank)
            self.put(catalogue.OLDEST, 0, rank=rank, group="0")
            self.put(catalogue.IN_FLIGHT, 0, rank=rank, group="0")

    def put(
        self,
        metric: catalogue.Metric,
        value: Value,
        start: int = 0,
        stop: int | None = None,
        **labels: str,
    ) -> None:
        everything = {**self.agent, **self.labels, **labels}
        self._scenario.put(metric, everything, value, start, stop or self._stop)

    def introduced(self, **owner: str) -> "ScrapedJob":
        """Its agent is newer than 0.1.0, and so decides its pages itself."""
        self.put(catalogue.JOB_INFO, 1, 0, None, host="node", agent="10.0.0.1:29310", **owner)
        return self

    def pages(
        self, name: str, start: int, closed: int = END, *, until: int = END, **labels: str
    ) -> None:
        """An alert of a page, which is open from ``start`` and is scraped up to ``until``."""
        labels = {"alert": name, "page": "first", "origin": "unknown", **labels}
        self.put(catalogue.PAGE, lambda age: start + age < closed, start, until, **labels)

    def waits(self, rank: str, start: int, stop: int | None = None, group: str = "0") -> None:
        self.put(catalogue.IN_FLIGHT, 1, start, stop, rank=rank, group=group)
        self.put(catalogue.OLDEST, None, start, stop, rank=rank, group=group)
        self.put(catalogue.LAST_PROGRESS, None, start, stop, rank=rank)

    def becomes(
        self, rank: str, state: str, start: int, stop: int | None = None, reason: str = ""
    ) -> None:
        self.put(catalogue.WORKER_STATE, 0, rank=rank, state=state)
        self.put(catalogue.WORKER_STATE, 1, start, stop, rank=rank, state=state)
        self.put(catalogue.WORKER_STATE, 0, start, stop, rank=rank, state="running")
        if reason:
            self.put(catalogue.WORKER_UNHEALTHY, None, start, stop, rank=rank, reason=reason)

    def alert(self, name: str, severity: str = "critical", **labels: str) -> Labels:
        settings = self._scenario.settings
        rule = next(alert for alert in ALERTS if (alert.name, alert.severity) == (name, severity))
        ours = {"alertname": name, "severity": rule.severity_under(settings)}
        ours |= {"origin": "unknown"} if rule.is_page else {}
        return {**ours, **settings.labels, **self.labels, **labels}


def _selector(name: str, labels: Labels) -> str:
    pairs = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in sorted(labels.items()))
    return name + "{" + ", ".join(pairs) + "}"


def _values(samples: dict[int, float], step: int) -> str:
    """promtool's notation, with runs of equal steps folded."""
    words: list[str] = []
    run: list[float] = []
    for t in range(0, max(samples) + 2 * step, step):
        if (value := samples.get(t)) is None:
            words += [_fold(run), "stale"] if run else ["_"]
            run = []
        elif len(run) > 1 and value - run[-1] != run[1] - run[0]:
            words.append(_fold(run))
            run = [value]
        else:
            run.append(value)
    return " ".join(words)


def _fold(run: list[float]) -> str:
    first, *rest = run
    return f"{first:g}{rest[0] - first:+g}x{len(rest)}" if rest else f"{first:g}"
