"""Running promtool."""

import os
import subprocess

from tests.harness import needs

# By default it spends two fifths of its CPU time on collecting garbage and on idle threads.
_THRIFTY = {"GOGC": "800", "GOMEMLIMIT": "1GiB", "GOMAXPROCS": "1"}


def check_with(name, *arguments):
    """``name`` is promtool, or promtool3 for that of Prometheus 3."""
    command = [needs.program(name), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | _THRIFTY)
    assert done.returncode == 0, (done.stdout + done.stderr)[:4000]
