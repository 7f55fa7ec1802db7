"""Running one job under a real Prometheus and Alertmanager, and comparing with its right answer."""

import json
import re
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.harness.monitoring import monitoring
from tests.harness.site import RANKWATCH, torchrun
from tests.harness.waiting import until

JOBS = Path(__file__).with_name("jobs")
THRESHOLD = 8
_LONGEST_JOB = 240


@dataclass(frozen=True)
class Case:
    command: str
    """A script in ``jobs``, and its arguments."""
    ranks: int
    culprits: dict | None = None
    """The cause of each rank that the page names. None for a job that must not page."""
    says: tuple = ()
    """Patterns that the page matches. ``@{text}`` stands for the script's line with that text."""
    never_says: tuple = ()
    site: str | None = None
    """Text on the line that is the first culprit's site."""
    thresholds: int = 1
    """After how many the page is due. 0 for a job that fails, or a hang that cannot heal."""
    saved: dict = field(default_factory=dict)
    """Files of the incident, with a pattern that each matches."""
    options: tuple = ()
    launcher: tuple = ()

    def __str__(self):
        return " ".join([self.command, *self.options])

    @property
    def script(self):
        return JOBS / f"{self.command.split()[0]}.py"

    def line(self, text):
        lines = self.script.read_text().splitlines()
        (number,) = [n for n, line in enumerate(lines, 1) if text in line]
        return f"{self.script.name}:{number}"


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
    command = [*torchrun(case.ranks, *case.launcher), case.script, *case.command.split()[1:]]
    with monitoring(site, interval=interval) as watched:
        job = site.run(command, "--run=drill", f"--stuck-after={THRESHOLD}", *case.options)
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
            late = time.monotonic() - began - case.thresholds * THRESHOLD
            faults += _check_incident(site, case)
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
    if named != (case.culprits or {}):
        faults.append(f"named {named}")
    if late is not None and late < -2:
        faults.append(f"paged {-late:.0f} s early")
    for pattern in case.says:
        if not re.search(
            re.sub(r"@\{(.*?)\}", lambda m: re.escape(case.line(m[1])), pattern), text
        ):
            faults.append(f"does not say {pattern!r}")
    faults += [f"says {pattern!r}" for pattern in case.never_says if re.search(pattern, text)]
    return Result(len(pages), named, text, late, faults)


def _check_incident(site, case):
    def about_the_page():
        folders = [folder for folder in site.saved() if "-pause-" not in folder.name]
        return folders[-1:] if not case.launcher or site.started[0].process.poll() else None

    (folder,) = until(about_the_page)
    verdict = json.loads((folder / "verdict.json").read_text())
    if (saved := {c["rank"]: c["cause"] for c in verdict["culprits"]}) != case.culprits:
        yield f"the incident names {saved}"
    elif case.site and (found := verdict["culprits"][0]["site"]) != case.line(case.site):
        yield f"the site is {found}"
    for name, pattern in case.saved.items():
        if name == "rankwatch diagnose":
            text = subprocess.run([*RANKWATCH, "diagnose", folder], capture_output=True).stdout
        else:
            text = (folder / name).read_bytes()
        if not re.search(pattern, text.decode(), re.DOTALL):
            yield f"{name} lacks {pattern!r}"
