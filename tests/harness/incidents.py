"""Reading saved incidents, making many, and serving them."""

import json
import os
import subprocess
import time

from rankwatch.incidents import guard
from tests.harness.site import RANKWATCH, ROOT
from tests.harness.waiting import until

RELEASED = sorted((ROOT / "tests/data/incidents").glob("*/*"))


def diagnose(*paths):
    done = subprocess.run(
        [*RANKWATCH, "diagnose", "--json", *paths], capture_output=True, text=True
    )
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)


def read(folder, name):
    return json.loads((folder / name).read_text())


def make(directory, number, run="llm", host="node-7", origin="code", token_file=None, **manifest):
    """A released incident with other names in its list's entry. A higher number is a later one."""
    when = time.gmtime(1_790_000_000 + 60 * number)
    folder = directory / f"{time.strftime('%Y%m%dT%H%M%SZ', when)}-llm-stuck-{number:06x}"
    folder.mkdir(parents=True)
    verdict = read(RELEASED[0], "verdict.json") | {"origin": origin}
    verdict["culprits"][0]["host"] = host
    created = time.strftime("%Y-%m-%dT%H:%M:%S.000+00:00", when)
    manifest = {"id": folder.name, "run": run, "created": created, **manifest}
    write(folder, "incident.json", read(RELEASED[0], "incident.json") | manifest)
    write(folder, "verdict.json", verdict)
    for name in {path.name for path in RELEASED[0].iterdir()} - set(os.listdir(folder)):
        (folder / name).write_bytes((RELEASED[0] / name).read_bytes())
    if token_file:
        (folder / guard.FILE).write_bytes(guard.make([str(token_file)]))
    return folder


def write(folder, name, value):
    (folder / name).write_text(json.dumps(value))


def serve(site, *options):
    """Serves the site's incidents at the site's address."""
    started = site.start([*RANKWATCH, "incidents", f"--serve={site.address}", *options])
    until(site.is_up)
    return started
