"""An Alertmanager configuration under which one hang is one notification."""

from typing import Any

from rankwatch.catalogue import PageAlert
from rankwatch.mixin.records import JOB
from rankwatch.mixin.settings import DEFAULTS, Settings

_OURS = "Torch.*|Rankwatch.*"
RECEIVERS = "rankwatch-pages", "rankwatch-warnings"
"""Between them, these get every alert once."""
_BY_ORIGIN = {
    "rankwatch-authors": 'origin="code"',
    "rankwatch-operators": 'origin=~"machine|network|storage"',
}
_SAID_BETTER_BY = {
    "TorchJobStalled": "TorchJobPaused|TorchJobIdle",
    "TorchJobSlow": "TorchStraggler|TorchJobStalled",
}


def config(settings: Settings = DEFAULTS) -> dict[str, Any]:
    """The receivers are empty, for the user to fill in."""
    job, page = JOB.split(", "), settings.severity("critical")
    not_the_culprit, is_page = 'alertname!="TorchRankCulprit"', f'severity="{page}"'
    # While the first alert of a pair pages, it inhibits the job's alerts that match the second.
    _, *rest = (name.value for name in PageAlert)
    silences = [
        ("TorchRankCulprit", [not_the_culprit]),
        *((name, [f'alertname=~"{"|".join(rest[n:])}"']) for n, name in enumerate(rest[:-1], 1)),
        ("Torch.*", [f'severity!="{page}"', not_the_culprit]),
    ]
    inhibitions = [([f'alertname=~"{name}"', is_page], targets) for name, targets in silences]
    inhibitions += [
        ([f'alertname=~"{names}"'], [f'alertname="{lesser}"', f'severity!="{page}"'])
        for lesser, names in _SAID_BETTER_BY.items()
    ]
    return {
        "route": {
            "receiver": "rankwatch-warnings",
            "group_by": job,
            # A page's first alert comes before those that it inhibits, so a short wait will do.
            "group_wait": "2s",
            "group_interval": "30s",
            "repeat_interval": "4h",
            "routes": [
                # With "continue", whoever is on call is paged too, also while these are empty.
                *(
                    {"matchers": [is_page, origin], "receiver": receiver, "continue": True}
                    for receiver, origin in _BY_ORIGIN.items()
                ),
                {"matchers": [is_page], "receiver": "rankwatch-pages"},
            ],
        },
        "inhibit_rules": [
            {
                "source_matchers": sources,
                "target_matchers": [f'alertname=~"{_OURS}"', *targets],
                "equal": job,
            }
            for sources, targets in inhibitions
        ],
        "receivers": [{"name": name} for name in (*RECEIVERS, *_BY_ORIGIN)],
    }
