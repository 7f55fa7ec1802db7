"""Reading saved incidents."""

import json
import subprocess

from tests.harness.site import RANKWATCH


def diagnose(*paths):
    done = subprocess.run(
        [*RANKWATCH, "diagnose", "--json", *paths], capture_output=True, text=True
    )
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)


def read(folder, name):
    return json.loads((folder / name).read_text())
