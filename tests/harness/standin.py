"""Running ranks on the stand-in for torch with NCCL, which ``tests/standin/run.py`` describes."""

import sys

from tests.harness.site import ROOT, rank_variables

RUN = str(ROOT / "tests/standin/run.py")
VERSIONS = {"nccl": "2.13", "nccl2": "2.16"}


def variables(site, backend):
    return {"STANDIN_TORCH": VERSIONS[backend], "STANDIN_READS": str(site.directory / "reads")}


def replay(site, dump, backend, position, *options):
    """``position`` is the rank, the world size and the store's port."""
    command = [sys.executable, str(ROOT / "tests/standin/replay.py"), str(dump)]
    return site.run(command, *options, env=rank_variables(*position) | variables(site, backend))


def reads(site, *words):
    """The rank of each read that was of "status" or "entries", and by "probe" or "server"."""
    path = site.directory / "reads"
    lines = map(str.split, path.read_text().splitlines() if path.exists() else ())
    return sorted(int(line[0]) for line in lines if set(words) <= set(line))
