"""An Alertmanager configuration under which one hang is one notification."""

from __future__ import annotations

from typing import Any

from rankwatch.mixin.rules import JOB

_OURS = "Torch.*|Rankwatch.*"
# While the alert on the left fires, its job's alerts on the right add nothing.
_SILENCES = [
    ("TorchRankCulprit", 'alertname!="TorchRankCulprit"'),
    ("TorchCollectiveStuck", 'alertname=~"TorchCollectiveNearTimeout|TorchWorkerUnhealthy"'),
    ("Torch.*", 'severity="warning"'),
]


def config() -> dict[str, Any]:
    """The receivers are empty, for the user to fill in."""
    job = JOB.split(", ")
    return {
        "route": {
            "receiver": "rankwatch-warnings",
            "group_by": job,
            # The rules make one hang's alerts start together, so there is little to wait for.
            "group_wait": "2s",
            "group_interval": "30s",
            "repeat_interval": "4h",
            "routes": [{"matchers": ['severity="critical"'], "receiver": "rankwatch-pages"}],
        },
        "inhibit_rules": [
            {
                "source_matchers": [f'alertname=~"{source}"', 'severity="critical"'],
                "target_matchers": [f'alertname=~"{_OURS}"', target],
                "equal": job,
            }
            for source, target in _SILENCES
        ],
        "receivers": [{"name": "rankwatch-pages"}, {"name": "rankwatch-warnings"}],
    }
