"""A host where ``rankwatch env`` is in force, and a Python that has torch and no rankwatch."""

import contextlib
import json
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.harness.client import Client
from tests.harness.site import PUPPET, PYTHON, RANKWATCH, ROOT
from tests.harness.waiting import until

SPAWNER = f"""
import os, runpy, torch.multiprocessing as mp

def work(rank):
    os.environ |= {{"RANK": str(rank), "WORLD_SIZE": "2"}}
    runpy.run_path({PUPPET!r}, run_name="__main__")

if __name__ == "__main__":
    mp.start_processes(work, nprocs=2, start_method="fork")
"""
_PRINT = "import json, os; print(json.dumps(dict(os.environ)))"
_OF_THE_AGENT = ("rankwatch", "aiohttp", "msgspec", "prometheus_client", "typer")


def variables_after(script, env, shell="sh"):
    """The environment that a shell's script leaves behind."""
    command = [shell, "-c", f'{script}\nexec "$0" -I -c "{_PRINT}"', sys.executable]
    return json.loads(subprocess.check_output(command, env=env))


def switch_on(site, *options, rankwatch=RANKWATCH):
    printed = subprocess.check_output([*rankwatch, "env", *options], env=site.env, text=True)
    site.env = variables_after(printed, site.env)


def venv(directory, *paths, python=sys.executable):
    subprocess.run([python, "-m", "venv", "--without-pip", directory], check=True)
    (packages,) = Path(directory).glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(map(str, paths)))
    return str(directory / "bin/python")


def site_installation(directory, python=sys.executable):
    """The command of a rankwatch in a venv of its own."""
    made = venv(directory, ROOT / "exporter", sysconfig.get_path("purelib"), python=python)
    return [made, "-m", "rankwatch"]


def with_an_older_kernel(rankwatch):
    """Have that installation's agent miss an exit status, as it can before Linux 6.15."""
    (packages,) = Path(rankwatch[0]).parents[1].glob("lib/*/site-packages")
    (packages / "kernel.pth").write_text("import os; vars(os).pop('pidfd_open', None)")
    return rankwatch


def users_python(directory, python=sys.executable):
    """It has torch, but neither rankwatch nor the agent's libraries."""
    if sys.executable != PYTHON:
        return PYTHON
    (libraries := directory / "libraries").mkdir(parents=True)
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in _OF_THE_AGENT):
            (libraries / entry.name).symlink_to(entry)
    return venv(directory / "venv", libraries, python=python)


def listed(directory):
    found = []
    for path in directory.glob("*.json"):
        with contextlib.suppress(FileNotFoundError):  # withdrawn meanwhile
            found.append(json.loads(path.read_text()))
    return sorted(target for groups in found for group in groups for target in group["targets"])


def listed_agents(directory, count):
    until(lambda: len(listed(directory)) == count)
    return [Client(address) for address in listed(directory)]
