"""The warnings about a job that runs, but slowly.

The activity and the line are only in their text, since a changed label would notify again.
"""

from rankwatch.catalogue import (
    ACTIVITY_WORDS,
    SLOWDOWN,
    STRAGGLER_REASON,
    STRAGGLER_SCORE,
    USUAL_STEP,
)
from rankwatch.mixin.alert import RUN, Alert, first
from rankwatch.mixin.records import JOB, RANK_HOURS_LOST, SLOW

_OF_RANK = "{%s, rank=%[2]q}"
_PERCENT = '{{ printf "%.0f" .Value }}%'
_SLOWDOWN = f"topk(1, 100 * {SLOWDOWN}{{%s}})"


def _activity(before: str, after: str = "") -> str:
    """A sample's activity in words. One that a later release has added is left out."""
    cases = (
        f'if eq (label "activity" .) "{activity.value}" }}}}{before}{words}{after}'
        for activity, words in ACTIVITY_WORDS.items()
    )
    return "{{ " + "{{ else ".join(cases) + "{{ end }}"


ALERTS = [
    Alert(
        "TorchStraggler",
        "warning",
        RANK_HOURS_LOST,
        "One rank slows the rest.",
        f"In {RUN}, rank {{{{ $labels.rank }}}} on {{{{ $labels.host }}}} "
        + first(
            f"100 * max({STRAGGLER_SCORE}{_OF_RANK})",
            f"costs the job {_PERCENT}",
            otherwise="slows the job",
        )
        + first(
            f"topk(1, {STRAGGLER_REASON}{_OF_RANK})",
            _activity(", ") + '{{ with label "site" . }}, at {{ . }}{{ end }}',
        )
        + '. That loses {{ printf "%.2f" $value }} rank-hours per hour.',
        agent=f"topk(1, {SLOW}{{%s}})",
        hold="6s",
    ),
    Alert(
        "TorchJobSlow",
        "warning",
        f"max by ({JOB}) ({SLOWDOWN})",
        "Steps take longer than is usual for this job.",
        f"Steps of {RUN} take "
        + first(_SLOWDOWN, f"{_PERCENT} ")
        + "longer than "
        + first(
            f"max({USUAL_STEP}{{%s}})", 'the usual {{ printf "%.3g" .Value }} s', otherwise="usual"
        )
        + "."
        + first(_SLOWDOWN, _activity(" What grew most is the time that a rank spends ", ".")),
        agent=_SLOWDOWN,
        # Longer than TorchStraggler's, which explains more and so must come first to inhibit it.
        hold="15s",
    ),
]
