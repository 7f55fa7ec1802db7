"""Running one job under a real Prometheus and Alertmanager, and comparing with its right answer."""

import time
from dataclasses import dataclass

from tests.harness.monitoring import monitoring
from tests.harness.waiting import until

_LONGEST_JOB = 240


@dataclass
class Result:
    pages: int
    named: dict
    text: str
    late: float | None
    """Seconds from when the page was due until it arrived."""
    faults: list


def run(site, case, *, interval="2s", quiet_for=None):
    """``quiet_for`` is how long to listen for a second page after the incident is saved."""
    with monitoring(site, interval=interval) as watched:
        job = case.start(site)
        late, faults = None, []
        if case.culprits is None:
            if status := job.process.wait(_LONGEST_JOB):
                faults.append(f"the job ended with status {status}")
        else:
            until(lambda: "FAULT" in job.output or job.process.poll() is not None, _LONGEST_JOB)
            count, began = 0, time.monotonic()

            def has_paged():
                nonlocal count, began
                if case.launcher and count != (count := job.output.count("FAULT")):
                    began = time.monotonic()  # only the last attempt pages
                return watched.pages()

            until(has_paged, _LONGEST_JOB / 2)
            late = time.monotonic() - began - case.thresholds * case.threshold
            if case.times_out and not job.process.wait(_LONGEST_JOB):
                faults.append("the job did not fail")
            faults += case.faults_in_incident(_incident(site, case))
        if quiet_for:
            time.sleep(quiet_for)
        watched.wait_until_sent()
        pages = watched.pages()
    alerts = [alert for page in pages for alert in page["alerts"]]
    labels = [a["labels"] for a in alerts if a["labels"]["alertname"] == "TorchRankCulprit"]
    named = {int(found["rank"]): found["cause"] for found in labels}
    text = alerts[0]["annotations"]["description"] if alerts else ""
    if len(pages) != (case.culprits is not None):
        faults.append(f"{len(pages)} pages")
    if late is not None and late < -2:
        faults.append(f"paged {-late:.0f} s early")
    faults += case.faults_in_answer(named, text)
    return Result(len(pages), named, text, late, faults)


def _incident(site, case):
    def about_the_page():
        folders = [folder for folder in site.saved() if "-pause-" not in folder.name]
        return folders[-1:] if not case.launcher or site.started[0].process.poll() else None

    return until(about_the_page)[0]
