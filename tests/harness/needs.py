"""What a test needs beyond Python."""

import functools
import os
import shutil
import subprocess

import pytest

from tests.harness.site import PYTHON, ROOT


def program(*names):
    for name in names:
        if path := shutil.which(name):
            return path
    message = f"{names[0]} is not on PATH; docs/development.md says how to get it"
    return pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)


def recordings(name):
    """Third-party data, which is not part of the repository."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the recordings in {name} are not here")
    return path


@functools.cache
def torch_release():
    code = "from importlib.metadata import version; print(version('torch'))"
    version = subprocess.check_output([PYTHON, "-c", code], text=True)
    return tuple(int(part) for part in version.split(".")[:2])


def torch_at_least(*release):
    if torch_release() < release:
        pytest.skip(f"needs torch {'.'.join(map(str, release))}")
