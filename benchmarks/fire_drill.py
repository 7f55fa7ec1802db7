"""Faults and whole jobs, through a real Prometheus and Alertmanager at a 2 s interval.

The faults are those of the demo job, and the jobs those of tests/drill. DRILL_FAULTS narrows it to
some of either, and DRILL_ROUNDS repeats them, each fault with the next rank.
"""

import contextlib
import io
import os
import re
import time
from dataclasses import dataclass

from tests.drill import runner
from tests.drill.case import Case
from tests.drill.cases import CASES
from tests.harness import needs
from tests.harness.client import blame
from tests.harness.monitoring import monitoring
from tests.harness.site import FAULTY_JOB, Site, torchrun
from tests.harness.waiting import until

THRESHOLD = 10
AFTER_THE_PAGE = 8
ALONE = {
    "sleep": "absent",
    "subgroup-cascade": "absent",
    "store-wait": "absent",
    "gil": "gil",
    "sigstop": "frozen",
    "crash": "dead",
    "early-exit": "dead",
    "op-mismatch": "mismatch",
    "size-mismatch": "mismatch",
    "dtype-mismatch": "mismatch",
    "init-hang": "init",
}
UNPAGED = ["none", "checkpoint-pause", "dtype-mismatch", "all-stall"]
FAULTS = list(dict.fromkeys([*ALONE, "order-deadlock", "p2p-recv", *UNPAGED]))


@dataclass(frozen=True)
class Row:
    cells: tuple
    is_missed: bool = False

    def __str__(self):
        return "| " + " | ".join(map(str, self.cells)) + " |"


def right_answer(fault, rank):
    if fault == "order-deadlock":
        return {rank: "deadlock", rank ^ 1: "deadlock"}
    if fault == "p2p-recv":
        is_recorded = needs.torch_release() >= (2, 15)
        return {rank: "deadlock", (rank + 1) % 4: "deadlock"} if is_recorded else {rank: "absent"}
    return {rank: ALONE[fault]} if fault in ALONE else {}


def drill(site, fault, rank):
    expected = right_answer(fault, rank)
    cannot_heal = fault not in UNPAGED and set(expected.values()) <= {
        "dead",
        "mismatch",
        "deadlock",
    }
    threshold = 300 if cannot_heal else THRESHOLD
    steps = 100 if fault in ("none", "checkpoint-pause") else 100_000
    script = [FAULTY_JOB, f"--fault={fault}", f"--rank={rank}", "--at-step=40", f"--steps={steps}"]
    with monitoring(site, interval="2s") as watched:
        job = site.run([*torchrun(4), *script], "--run=drill", f"--stuck-after={threshold}")
        if steps == 100:
            assert job.wait() == 0
        else:
            began = float(until(lambda: re.search(r"FAULT .* t=(\S+)", job.output))[1])
        late, named = None, {}
        if fault in UNPAGED:
            if fault == "all-stall":
                until(lambda: watched.notifications)
            time.sleep(2 * THRESHOLD)
            if steps != 100:
                verdict = site.verdict()
                named = blame(verdict)
                assert fault != "all-stall" or verdict["cause"] == "idle"
        else:
            watched.first_page()
            late = time.time() - began - (0 if cannot_heal else threshold)
            time.sleep(AFTER_THE_PAGE)
        pages = watched.pages()
    alerts = [alert for page in pages for alert in page["alerts"]]
    labels = [alert["labels"] for alert in alerts]
    named |= {int(a["rank"]): a["cause"] for a in labels if a["alertname"] == "TorchRankCulprit"}
    said = ", ".join(f"{number} {cause}" for number, cause in sorted(named.items())) or "nobody"
    is_right = named == expected
    if fault == "size-mismatch" and not named:  # the traces did not survive the abort
        is_right = "a mismatch of sizes" in alerts[0]["annotations"]["description"]
        said = "nobody: a mismatch"
    limit, since = (15, "the fault") if cannot_heal else (10, "the threshold")
    is_met = is_right and len(pages) == (fault not in UNPAGED) and (late or 0) <= limit
    when = "" if late is None else f"{late:.1f} s after {since}"
    return Row((fault, rank, said, len(pages), when, "met" if is_met else "MISSED"), not is_met)


def drill_job(site, case):
    found = runner.run(site, case, quiet_for=AFTER_THE_PAGE * (case.culprits is not None))
    said = ", ".join(f"{rank} {cause}" for rank, cause in sorted(found.named.items())) or "nobody"
    limit, since = (10, "it was due") if case.thresholds else (15, "the fault")
    when = "" if found.late is None else f"{found.late:.1f} s after {since}"
    faults = found.faults + ["late"] * ((found.late or 0) > limit)
    result = f"MISSED: {'; '.join(faults)}; the page: {found.text}" if faults else "met"
    return Row((case, "", said, found.pages, when, result), bool(faults))


def run(parent):
    yield Row(("fault", "planted in rank", "named", "pages", "page arrived", "targets"))
    chosen = os.environ.get("DRILL_FAULTS", "").split()
    for turn in range(int(os.environ.get("DRILL_ROUNDS", "1"))):
        for index, fault in enumerate([*FAULTS, *CASES]):
            if chosen and str(fault).split()[0] not in chosen:
                continue
            site, row = Site(parent.directory / f"{index}-{turn}"), None
            try:
                is_job = isinstance(fault, Case)
                row = drill_job(site, fault) if is_job else drill(site, fault, (index + turn) % 4)
            finally:
                with contextlib.redirect_stdout(io.StringIO()) as logs:
                    site.close()
                if row is None or row.is_missed:
                    print(logs.getvalue())
            yield row
