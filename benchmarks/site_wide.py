"""What the variables of ``rankwatch env`` cost a process that is no rank."""

import statistics
import subprocess
import time

from benchmarks.figure import Figure
from tests.harness import site_wide

ROUNDS = 300
TORCH_ROUNDS = 9
# Importing torch varies by more than rankwatch adds, so Python's own account of imports is read.
OURS = ("rankwatch", "rankwatch.probe.session", "rankwatch.probe.torch_api")


def milliseconds(python, env):
    began = time.perf_counter()
    subprocess.run([python, "-c", "pass"], env=env, check=True)
    return 1000 * (time.perf_counter() - began)


def importing_torch(python, env):
    """The milliseconds for all of ``import torch``, and for the probe within that."""
    command = [python, "-X", "importtime", "-c", "import torch"]
    lines = subprocess.run(command, env=env, check=True, capture_output=True, text=True).stderr
    rows = [line.split("|") for line in lines.splitlines()[1:] if line.startswith("import time:")]
    took = {name.strip(): int(total) / 1000 for _, total, name in rows}
    return took["torch"], sum(took[name] for name in OURS)


def run(site):
    python = site_wide.users_python(site.directory)
    site.env.pop("PYTHONPATH", None)
    plain = dict(site.env)
    site_wide.switch_on(site, rankwatch=site_wide.site_installation(site.directory / "site"))
    pairs = [[milliseconds(python, env) for env in (plain, site.env)] for _ in range(ROUNDS)]
    added = statistics.median(on - off for off, on in pairs)
    baseline = "starting Python", statistics.median(off for off, _ in pairs)
    yield Figure("added to a Python that does not import torch", added, "ms", 10, baseline)
    rounds = [importing_torch(python, site.env) for _ in range(TORCH_ROUNDS)]
    whole, ours = map(statistics.median, zip(*rounds, strict=True))
    yield Figure("added to one that does", ours, "ms", None, ("importing torch", whole - ours))
