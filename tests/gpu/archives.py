"""An archive of ``make test-gpu`` as a fixture: today's code must still read what torch replied."""

import json
import re
import subprocess
import tarfile

from rankwatch import runtime
from rankwatch.records.dump import read_dump
from rankwatch.records.samples import read_samples
from tests.harness.client import blame
from tests.harness.site import RANKWATCH

_OF_A_RECORDER = re.compile(r"status|entries|frames|.*_trace_json")


def check(archive, scratch):
    """Returns how many replies of a recorder were read. Samples of stacks are read too."""
    with tarfile.open(archive) as packed:
        packed.extractall(scratch, filter="data")
    root, count = scratch / "gpu-drill", 0
    for job in json.loads((root / "results.json").read_text())["jobs"]:
        folder = root / job["folder"]
        for part, path in _replies(folder):
            if part != runtime.STACK_SAMPLES:
                read_dump(path.read_bytes())
                count += 1
            elif samples := path.read_bytes():  # a Python without the GIL sends none
                read_samples(samples)
        planted = set(map(int, job["culprits"] or ()))
        for incident in folder.glob("incidents/*"):
            # A dead rank leaves no trace, so the traces alone may show less than the agent saw.
            traces = [path for path in incident.glob("rank_*") if path.is_file()]
            if not traces and "-straggler-" in incident.name:
                continue
            command = [*RANKWATCH, "diagnose", "--json", *traces]
            verdict = json.loads(subprocess.run(command, capture_output=True).stdout)
            assert blame(verdict).keys() <= planted, (job["job"], verdict["summary"])
    return count


def _replies(folder):
    return {
        (part, index.parent / "bodies" / name)
        for index in folder.glob("replies/*/replies.jsonl")
        for reply in map(json.loads, index.read_text().splitlines())
        for part, name in reply["parts"].items()
        if _OF_A_RECORDER.match(reply["request"])
    }
