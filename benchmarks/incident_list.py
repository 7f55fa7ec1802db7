"""Listing 10,000 incidents, from the command and from its server."""

import json
import statistics
import sys
import time

from benchmarks.dump_files import measure
from benchmarks.figure import Figure
from tests.harness import incidents
from tests.harness.site import RANKWATCH

COUNT, MAX_SECONDS, ROUNDS = 10_000, 1.0, 5
# The least that a list can do: it reads each manifest, and says nothing of hosts or gaps.
MANIFESTS_ONLY = """
import json, pathlib, sys
paths = pathlib.Path(sys.argv[1]).glob("*/incident.json")
print(json.dumps([json.loads(path.read_bytes()) for path in paths]))
"""


def fill(site):
    """One in ten has a token, and another one in ten lacks a trace."""
    token = site.script("sesame", "token")
    for number in range(COUNT):
        lacks = {"missing": {"trace": {"1": "it did not answer"}}} if number % 10 == 1 else {}
        names = f"run-{number % 500}", f"node-{number % 64}", ["code", "machine"][number % 2]
        token_file = token if number % 10 == 0 else None
        folder = incidents.make(site.incidents, number, *names, token_file, **lacks)
        if lacks:
            (folder / "rank_1").unlink()


def timed(site, path):
    began = time.perf_counter()
    reply = site.get(path, {"Authorization": "Bearer sesame"})
    assert reply.status == 200
    return time.perf_counter() - began, reply


def run(site):
    fill(site)

    def median(command):
        rounds = [measure(site, command) for _ in range(ROUNDS)]
        return rounds[0][0].output, statistics.median(cost.seconds for _, cost in rounds)

    base = (
        "reading the manifests",
        median([sys.executable, "-c", MANIFESTS_ONLY, site.incidents])[1],
    )
    output, seconds = median([*RANKWATCH, "incidents", "--json"])
    assert len(json.loads(output)["incidents"]) == COUNT
    yield Figure("10,000 incidents as JSON, from the command", seconds, "s", MAX_SECONDS, base)
    seconds = median([*RANKWATCH, "incidents"])[1]
    yield Figure("10,000 incidents as text, from the command", seconds, "s", MAX_SECONDS, base)

    incidents.serve(site)
    seconds, reply = timed(site, "/")
    assert f"of {COUNT} incidents" in reply.text
    yield Figure("the server's first page after its start", seconds, "s", MAX_SECONDS, base)
    for what, path in {
        "a later page": "/?offset=9000",
        "a filtered page": "/?host=node-7&origin=machine",
        "all as JSON": "/incidents",
    }.items():
        seconds = statistics.median(timed(site, path)[0] for _ in range(ROUNDS))
        yield Figure(f"the server, {what}", seconds, "s", MAX_SECONDS, base)
