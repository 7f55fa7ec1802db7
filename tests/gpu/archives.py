"""An archive of ``make test-gpu`` as a fixture: today's code must still read what torch replied."""

import json
import re
import subprocess
import tarfile

from rankwatch.records.dump import read_dump
from tests.harness.client import blame
from tests.harness.site import RANKWATCH

_OF_A_RECORDER = re.compile(r"status|entries|frames|.*_trace_json")


def check(archive, scratch):
    """Returns how many replies of a recorder were read."""
    with tarfile.open(archive) as packed:
        packed.extractall(scratch, filter="data")
    root, count = scratch / "gpu-drill", 0
    for job in json.loads((root / "results.json").read_text())["jobs"]:
        folder = root / job["folder"]
        count += len([read_dump(path.read_bytes()) for path in _recorder_replies(folder)])
        planted = set(map(int, job["culprits"] or ()))
        for incident in folder.glob("incidents/*"):
            # A dead rank leaves no trace, so the traces alone may show less than the agent saw.
            traces = [path for path in incident.glob("rank_*") if path.is_file()]
            command = [*RANKWATCH, "diagnose", "--json", *traces]
            verdict = json.loads(subprocess.run(command, capture_output=True).stdout)
            assert blame(verdict).keys() <= planted, (job["job"], verdict["summary"])
    return count


def _recorder_replies(folder):
    return {
        index.parent / "bodies" / name
        for index in folder.glob("replies/*/replies.jsonl")
        for reply in map(json.loads, index.read_text().splitlines())
        for part, name in reply["parts"].items()
        if _OF_A_RECORDER.match(reply["request"]) and " " not in part
    }
