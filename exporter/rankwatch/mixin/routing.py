"""An Alertmanager configuration under which one hang is one notification."""

from __future__ import annotations

from typing import Any

from rankwatch.mixin.rules import JOB


def config() -> dict[str, Any]:
    """The receivers are empty, for the user to fill in."""
    job = JOB.split(", ")
    return {
        "route": {
            "receiver": "rankwatch-warnings",
            "group_by": job,
            "group_wait": "30s",
            "group_interval": "1m",
            "repeat_interval": "4h",
            "routes": [{"matchers": ['severity="critical"'], "receiver": "rankwatch-pages"}],
        },
        "inhibit_rules": [
            {
                "source_matchers": ['alertname=~"Torch.*"', 'severity="critical"'],
                "target_matchers": ['alertname=~"Torch.*|Rankwatch.*"', 'severity="warning"'],
                "equal": job,
            },
        ],
        "receivers": [{"name": "rankwatch-pages"}, {"name": "rankwatch-warnings"}],
    }
