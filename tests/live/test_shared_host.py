"""Two jobs on one host: of one user or of two, and of different releases of rankwatch."""

import os
import shutil
import signal
import subprocess
import tempfile

import pytest

from tests.harness import needs
from tests.harness.site import PUPPET, PYTHON, RANKWATCH, ROOT
from tests.harness.training import alone, baseline, begin, outcome
from tests.harness.waiting import becomes, until

NOBODY = 65534


@pytest.fixture(autouse=True)
def _no_wait_for_a_last_scrape(site):
    site.env["RANKWATCH_LINGER"] = "1s"


def runs(site):
    return {sample.labels["run"] for sample in site.metrics().select("torch_worker_info")}


def later_release(site, *changes):
    """A copy of the package whose probe says things that this release has not heard of."""
    package = site.directory / "later/rankwatch"
    temporary_files = shutil.ignore_patterns("*.pyc.*")  # another Python is about to rename them
    shutil.copytree(
        ROOT / "exporter/rankwatch", package, ignore=temporary_files, dirs_exist_ok=True
    )
    for name, old, new in [("__init__.py", '__version__ = "', '__version__ = "9'), *changes]:
        text = (package / name).read_text()
        assert old in text
        (package / name).write_text(text.replace(old, new))
    return {"PYTHONPATH": str(package.parent)}


def test_jobs_of_two_releases_share_an_agent_and_the_second_outlives_the_first(site):
    later = later_release(
        site,
        ("probe/journal.py", '{"event": event, **fields}', '{"event": event, "new": 1, **fields}'),
        ("probe/journal.py", ' + "\\n"', """ + '\\n{"event": "novel"}\\n'"""),
        ("probe/service.py", '{**header, "parts"', '{**header, "new": [], "parts"'),
    )
    first_job = site.run([PYTHON, PUPPET], "--run=first", env=alone())
    first = begin(site.ranks(1))
    second_job = site.run([PYTHON, PUPPET], "--run=second", env={**alone(), **later})
    second = begin(site.ranks(1))
    assert second[0].do("import rankwatch; result = rankwatch.__version__").startswith("9")
    becomes(lambda: runs(site), {"first", "second"})
    for run, (rank,) in {"first": first, "second": second}.items():
        rank.do(f"import rankwatch; rankwatch.register_source('who', lambda: 'I am {run}')")
        until(lambda run=run: f"I am {run}" in site.get(f"/sources/who?run={run}").text)
    assert site.get("/sources/who").status == 400

    # A scheduler clears away all that the first job started, which includes the agent.
    agent = site.agent_pid()
    assert outcome(first, first_job) == baseline(1)
    os.kill(agent, signal.SIGKILL)
    until(lambda: "agent 9" in site.agent_log())
    becomes(lambda: runs(site), {"second"})

    third_job = site.run([PYTHON, PUPPET], "--run=third", env=alone())
    third = begin(site.ranks(1))
    assert outcome(second, second_job) == baseline(1)
    becomes(lambda: runs(site), {"third"})
    assert outcome(third, third_job) == baseline(1)


def test_a_probe_that_is_too_new_is_refused_with_the_fix(site):
    agent = site.agent()
    later = later_release(site, ("probe/journal.py", "FORMAT = 1", "FORMAT = 2"))
    job = site.run(["sh", "-c", "read line; exit 7"], env=later, stdin=subprocess.PIPE)
    until(lambda: "is too new for this agent; upgrade the agent" in agent.output)
    job.process.stdin.close()
    assert job.wait() == 7


@pytest.fixture
def other_user():
    """Returns a command prefix and variables that run a program as another user.

    That user may read anywhere, because this Python may be under /root.
    """
    if os.geteuid() != 0:
        pytest.skip("only root can act as a second user")
    prefix = [needs.program("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    prefix += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    if subprocess.run([*prefix, "true"], check=False).returncode:
        prefix = prefix[:-2]
    if subprocess.run([*prefix, *RANKWATCH, "--help"], capture_output=True, check=False).returncode:
        pytest.skip("a second user cannot run this Python")
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, NOBODY, NOBODY)
        names = ("HOME", "XDG_CACHE_HOME", "RANKWATCH_RUNTIME_DIR", "RANKWATCH_INCIDENT_DIR")
        yield prefix, {name: f"{home}/{name.lower()}" for name in names}


@pytest.mark.slow
def test_a_second_user_on_the_same_port_sees_nothing_and_then_takes_over(site, other_user):
    prefix, theirs = other_user

    def their_curl(path):
        curl = [*prefix, needs.program("curl"), "-s", "--noproxy", "*", site.url + path]
        return subprocess.check_output(curl, text=True)

    first_job = site.run([PYTHON, PUPPET], "--run=first", env=alone())
    first = begin(site.ranks(1))
    command = [*prefix, *RANKWATCH, "run", "--run=second", "--", PYTHON, PUPPET]
    second_job = site.start(command, {**alone(), **theirs})
    second = begin(site.ranks(1))
    assert second[0].do("result = os.getuid()") == NOBODY
    (warning,) = second_job.our_lines("warning")
    assert "--listen" in warning
    assert "not about this job" in warning
    becomes(lambda: runs(site), {"first"})
    for path in ("/stacks", "/trace", "/store"):
        assert "belong to another user" in their_curl(path)
    assert their_curl("/incidents").startswith("These incidents are served by another user")

    os.kill(agent := site.agent_pid(), signal.SIGKILL)
    until(lambda: site.agent_pid() != agent)
    becomes(lambda: runs(site), {"first"})

    assert outcome(first, first_job) == baseline(1)
    becomes(lambda: runs(site), {"second"})
    until(lambda: "obey" in their_curl("/stacks"))
    until(lambda: "obey" in site.get("/stacks").text)  # root may
    second[0].do("ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)")  # PR_SET_DUMPABLE, which denies ptrace
    until(lambda: "ptrace is denied" in their_curl("/stacks?native=1"))
    assert outcome(second, second_job) == baseline(1)
