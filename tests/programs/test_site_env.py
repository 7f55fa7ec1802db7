"""What ``rankwatch env`` prints, as read by the programs that it is for."""

import os
import stat
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from rankwatch.cli import site_env
from rankwatch.cli.app import app
from rankwatch.probe.environment import BOOT_DIR
from tests.harness import needs
from tests.harness.site_wide import variables_after

ODD = """it's "a" $(job) `x` [y] {z \\ * é"""
BARE = {"PATH": os.defpath, "LANG": "C.UTF-8"}


@pytest.fixture(autouse=True)
def _no_look_at_the_installation(monkeypatch, request):
    if "warns" not in request.node.name:
        monkeypatch.setattr(site_env, "check", lambda *_: None)


def env(*arguments, **variables):
    return CliRunner().invoke(app, ["env", *arguments], env={"PYTHONPATH": None, **variables})


def as_slurm_reads(output):
    lines = [line for line in output.splitlines() if line.startswith("export ")]
    return dict(line.removeprefix("export ").split("=", 1) for line in lines)


def applied(form, users, tmp_path):
    """The variables that a job gets, if its user has set ``users``."""
    flags = ["--listen=:0", f"--run={ODD}", "--stuck-after=10m"]
    if form in ("eval", "prolog's output"):
        text = env(*flags, **users).stdout
        is_shell = form == "eval"
        return variables_after(text, BARE | users) if is_shell else users | as_slurm_reads(text)
    file = tmp_path / "rankwatch"
    file.write_text(env("--format", form, *flags, PYTHONPATH="/the/admins").stdout)
    if form == "prolog":
        file.chmod(0o755)
        return users | as_slurm_reads(subprocess.check_output(file, env=BARE | users, text=True))
    load = f'eval "$({needs.program("modulecmd")} sh load {file})"' if form == "module" else ""
    return variables_after(f"set -u; {load or f'. {file}'}", BARE | users)


FORMS = ["eval", "prolog's output", "profile", "prolog", "module"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("path", ["", "/mine", "/my code:/$HOME's"])
def test_every_format_keeps_odd_values_and_the_users_path(form, path, tmp_path):
    found = applied(form, {"PYTHONPATH": path} if path else {}, tmp_path)
    assert found["PYTHONPATH"] == ":".join(filter(None, [BOOT_DIR, path]))
    assert {name: value for name, value in found.items() if name.startswith("RANKWATCH_")} == {
        "RANKWATCH_LISTEN": ":0",
        "RANKWATCH_RUN": ODD,
        "RANKWATCH_STUCK_AFTER": "600.0",
        "RANKWATCH_SITE_PYTHON": sys.executable,
    }


@pytest.mark.parametrize("form", FORMS)
def test_applying_it_again_changes_nothing(form, tmp_path):
    users = {"PYTHONPATH": f"{BOOT_DIR}:/mine"}
    assert applied(form, users, tmp_path)["PYTHONPATH"] == users["PYTHONPATH"]


@pytest.mark.parametrize("form", ["profile", "prolog", "module"])
def test_in_a_saved_file_the_users_option_wins(form, tmp_path):
    found = applied(form, {"RANKWATCH_STUCK_AFTER": "1h"}, tmp_path)
    assert found["RANKWATCH_STUCK_AFTER"] == "1h"


def test_unloading_the_module_leaves_what_the_user_had(tmp_path):
    (file := tmp_path / "rankwatch").write_text(
        env("--format=module", "--listen=:0", "--linger=9").stdout
    )
    module = needs.program("modulecmd")
    users = {"PYTHONPATH": "/mine", "RANKWATCH_LINGER": "1"}
    script = "\n".join(f'eval "$({module} sh {verb} {file})"' for verb in ("load", "unload"))
    found = variables_after(script, BARE | users)
    assert {k: v for k, v in found.items() if k.startswith(("RANKWATCH_", "PYTHON"))} == users


def test_a_pods_values_are_text_that_kubernetes_does_not_expand():
    entries = yaml.safe_load(env("--format=pod", f"--run={ODD}", "--no-spawn-agent").stdout)["env"]
    assert {entry["name"]: entry["value"] for entry in entries} == {
        "PYTHONPATH": BOOT_DIR,
        "RANKWATCH_RUN": ODD.replace("$", "$$"),
        "RANKWATCH_SPAWN_AGENT": "False",
        "RANKWATCH_SITE_PYTHON": sys.executable,
    }


def test_a_users_bad_variable_does_not_fail_a_prolog():
    done = env(RANKWATCH_STUCK_AFTER="soon")
    assert done.exit_code == 0
    assert as_slurm_reads(done.stdout).keys() == {"PYTHONPATH", "RANKWATCH_SITE_PYTHON"}


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--format=csh", "expected one of shell, profile, prolog"),
        ("--stuck-after=soon", "expected a duration"),
        ("--run=a\nexport B=c", "expected one line"),
    ],
)
def test_bad_input_prints_no_variable(flag, complaint, capfd):
    done = env(flag)
    assert (done.exit_code, done.stdout) == (2, "")
    assert complaint in capfd.readouterr().err


def test_it_makes_the_targets_directory_for_all_users_or_warns(tmp_path, capfd):
    env(f"--targets-dir={tmp_path}/new/targets")
    assert stat.S_IMODE((tmp_path / "new/targets").stat().st_mode) == 0o1777
    assert capfd.readouterr().err == ""
    (tmp_path / "private").mkdir(0o755)
    assert env(f"--targets-dir={tmp_path}/private").exit_code == 0
    assert "give it mode 1777" in capfd.readouterr().err
