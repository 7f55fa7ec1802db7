"""The warning for a pod that Kubernetes took from a running job."""

from rankwatch.catalogue import EVICTED, JOB_INFO, STUCK_AFTER
from rankwatch.mixin.alert import RUN, Alert
from rankwatch.mixin.records import JOB

# The job's other agents export the eviction, and may be scraped only once more.
_EVICTED = f"last_over_time({EVICTED}[5m])"
PODS = f"last_over_time({JOB_INFO}[15m]) and on ({JOB}, pod_key) {_EVICTED}"
"""The evicted pods' own series, whose scrape targets give their names and nodes."""

ALERTS = [
    Alert(
        "TorchPodEvicted",
        "warning",
        f"""
        group by ({JOB}, host, pod, node) (
          {PODS}
        )
        or on ({JOB}, host) group by ({JOB}, host) ({_EVICTED})
        """,
        "A pod was evicted or deleted while its job ran.",
        """
        The pod {{ with index $labels "pod" }}{{ . }}{{ else }}of {{ $labels.host }}{{ end }}
        {{- with index $labels "node" }} on {{ . }}{{ end }} was told to stop, and the other pods of
        """
        + f"{RUN} were not. Check that the job starts again.",
        runbook_agent=f"topk(1, {STUCK_AFTER})",
    )
]
