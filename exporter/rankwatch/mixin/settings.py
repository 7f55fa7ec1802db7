"""What an operator may change about the generated rules and dashboards."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from rankwatch import catalogue

INSTANCE = "{instance}"
NAMESPACE = "{namespace}"
# A selector may name runs. The agent's own series have none, and are only joined to the others.
_SCRAPED = "|".join(metric.name for metric in catalogue.METRICS if "run" in metric.labels)
# Text in double quotes is matched only to be skipped. A recorded name is level:metric:operation.
_SERIES = re.compile(
    r'"(?:[^"\\]|\\.)*"'
    rf"|(?<![\w:])(?:(?P<scraped>(?:{_SCRAPED})(?:_bucket|_sum|_count)?)|(?P<recorded>"
    r"[a-z_]+:(?:torch|rankwatch)_\w+:\w+))(?![\w:])(?P<brace>\{)?"
)


@dataclass(frozen=True)
class Settings:
    selector: str = ""
    """PromQL matchers, without braces, that pick rankwatch's scraped series."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """Added to every alert and recorded series, so that two rule sets in one Prometheus differ."""
    severities: Mapping[str, str] = field(default_factory=dict)
    """Replacement severities, keyed by alert name or by ``critical`` and ``warning``."""
    runbook_base: str | None = None
    dashboard_base: str | None = None
    agent_base: str = f"http://{INSTANCE}"
    incidents_base: str | None = None
    """The address of ``rankwatch incidents --serve``."""

    def severity(self, default: str, alert: str = "") -> str:
        level = self.severities.get(alert, default)
        return self.severities.get(level, level)

    def agent_url(self, instance: str) -> str:
        """``instance`` is whatever stands for the target's address where the link is filled in."""
        return self.agent_base.rstrip("/").replace(INSTANCE, instance)

    def incidents_url(self, namespace: str) -> str:
        """Each Kubernetes namespace may have a server of its own."""
        return (self.incidents_base or "").rstrip("/").replace(NAMESPACE, namespace)

    def curl(self) -> str:
        """The start of a curl command for the agent's own host, up to the URL's scheme.

        A proxy's scheme says nothing about the agent's. ``-k`` is there because a certificate
        seldom names localhost.
        """
        is_secure = self.agent_base.startswith(f"https://{INSTANCE}")
        return "curl -k 'https" if is_secure else "curl 'http"

    def select(self, expr: str) -> str:
        """Add the selector to a query's scraped metrics, and the labels to its recorded ones."""
        own = ", ".join(
            f"{name}={json.dumps(value, ensure_ascii=False)}"
            for name, value in sorted(self.labels.items())
        )

        def narrow(found: re.Match[str]) -> str:
            name = found["scraped"] or found["recorded"]
            matchers = self.selector if found["scraped"] else own
            if not name or not matchers:
                return found[0]
            return f"{name}{{{matchers}" + (", " if found["brace"] else "}")

        return _SERIES.sub(narrow, expr)


DEFAULTS = Settings()
