"""The demo, from packages installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.harness import needs
from tests.harness.site import RANKWATCH, ROOT

pytestmark = pytest.mark.timeout(600)


def sh(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """The work tree as a repository of its own, so that uncommitted changes are tested too."""
    git, copy = needs.program("git"), tmp_path / "checkout"
    # Other tests' imports create and rename files there.
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "exporter", copy / "exporter", ignore=caches)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    sh(git, "init", "-q", cwd=copy)
    sh(git, "add", ".", cwd=copy)
    sh(git, "-c", "user.name=test", "-c", "user.email=test@test", "commit", "-qm.", cwd=copy)
    return copy


def install(tmp_path, requirement):
    """A new environment that borrows our libraries, so that torch is not fetched again."""
    python = tmp_path / "venv/bin/python"
    sh(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    sh(python, "-m", "pip", "install", *offline, requirement)
    found = sh(python, "-c", "import rankwatch; print(rankwatch.__file__)", cwd=tmp_path)
    assert Path(found).is_relative_to(packages)
    return tmp_path / "venv/bin/rankwatch"


def test_from_a_wheel_the_demo_delivers_the_page(tmp_path, checkout):
    needs.torch_at_least(2, 8)
    needs.program("prometheus")
    sh(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=checkout)
    (wheel,) = checkout.glob("dist/*.whl")
    shown = sh(install(tmp_path, wheel), "demo", cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert "Alertmanager delivered this" in shown
    assert "[FIRING] TorchRankCulprit" in shown, shown
    assert "it is in load_batch" in " ".join(shown.split())
    assert "/stacks?rank=2" in shown


@pytest.mark.slow
def test_from_a_git_url_and_without_prometheus_the_demo_shows_the_agents_view(tmp_path, checkout):
    needs.torch_at_least(2, 8)
    rankwatch = install(tmp_path, f"git+file://{checkout}")
    env = {**os.environ, "PATH": str(rankwatch.parent)}
    shown = sh(rankwatch, "demo", cwd=tmp_path, env=env, stdin=subprocess.DEVNULL)
    assert "apt-get install prometheus prometheus-alertmanager" in shown
    assert "stuck: rank 2 on" in shown.partition("The agent's own view")[2]


def test_the_demo_refuses_a_torch_that_does_not_record_gloo(tmp_path):
    (tmp_path / "torch-2.6.0.dist-info").mkdir()
    (tmp_path / "torch-2.6.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.6.0+cpu\n")
    done = subprocess.run([*RANKWATCH, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "torch 2.6.0+cpu does not record Gloo" in done.stderr
    assert "pip install 'torch>=2.8'" in done.stderr
