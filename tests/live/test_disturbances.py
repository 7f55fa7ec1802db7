"""What scripts and hosts do around the probe: closed descriptors, survived signals and cleaners."""

import json
import os
import shutil
import signal

import pytest

from tests.harness import needs
from tests.harness.client import PROMETHEUS, blame
from tests.harness.monitoring import monitoring
from tests.harness.site import PUPPET, PYTHON, RANKWATCH, free_port, rank_variables, together
from tests.harness.waiting import becomes, until

REUSE = """
def is_socket(fd):
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/self/fd/{fd}").startswith("socket:")

def is_puppets(fd):
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as found:
        return "rankwatch-test" in str(found.getpeername())

ours = [fd for fd in range(3, 64) if not is_puppets(fd) and (%s)]
for fd in ours:
    os.close(fd) if os.path.exists(f"/proc/self/fd/{fd}") else None
# Python flushes these only after our exit handlers have run.
sys.shards = [open(f"shard{n}", "w") for n in range(64)]
"""


def lone_rank(site, *wrapper, script=(), options=()):
    command = [*wrapper, *RANKWATCH, "run", *options, "--", PYTHON, PUPPET, *script]
    job = site.start(command, {**rank_variables(0, 1, free_port()), "TORCHELASTIC_RUN_ID": "llm"})
    (rank,) = site.ranks(1)
    until(lambda: site.metrics(PROMETHEUS).select("rankwatch_collector_supported") or site.states())
    return job, rank


@pytest.mark.parametrize("which", ["True", "is_socket(fd)"])
def test_a_script_keeps_the_files_that_took_our_numbers(site, which):
    job, rank = lone_rank(site, script=["--no-init"], options=["--linger=0"])
    rank.do(REUSE % which)
    assert "the script closed a descriptor" in until(lambda: job.our_lines("warning"))[0]
    rank.do("dist.init_process_group('gloo'); dist.barrier()")
    becomes(site.states, {0: "running"})
    rank.do("[file.write('unflushed') for file in sys.shards]")
    rank.close()
    assert job.wait() == 0
    assert [path.read_text() for path in site.directory.glob("shard*")] == ["unflushed"] * 64


def failures(site):
    return site.metrics(PROMETHEUS).label_by_rank("cause", "torch_job_culprit_info")


def test_a_crash_after_an_ignored_hangup_is_a_failure(site):
    job, rank = lone_rank(site, "nohup")
    os.killpg(job.process.pid, signal.SIGHUP)
    rank.begin("os._exit(3)")
    becomes(lambda: failures(site), {0: "dead"})
    assert "-death-" in until(site.saved)[0].name


@pytest.mark.parametrize(
    ("code", "is_failure"), [("raise ValueError('bad row')", True), ("sys.exit(1)", False)]
)
def test_what_follows_a_handled_sigterm(site, code, is_failure):
    job, rank = lone_rank(site)
    rank.do("signal.signal(signal.SIGTERM, lambda *_: Path('told').touch())")
    job.process.terminate()
    until((site.directory / "told").exists)
    # It trains on for longer than a signal takes to reach all of a job's processes.
    rank.begin(f"for _ in range(20): time.sleep(0.1); dist.barrier()\n{code}")
    if is_failure:
        becomes(lambda: failures(site), {0: "dead"})
    until(lambda: failures(site) is not None and job.process.poll() is not None)
    assert len(site.saved(complete=False)) == is_failure


@pytest.mark.slow
def test_a_hang_after_a_cleaner_is_one_page_and_a_new_agent_finds_the_job_too(site):
    needs.torch_at_least(2, 10)
    with monitoring(site) as watched:
        ranks = site.joined_puppets(2, "--stuck-after=6s")
        together(ranks, "dist.barrier()")
        until(lambda: len(site.metrics().select("torch_collectives_completed_total")) == 2)
        agent = site.agent_pid()
        shutil.rmtree(site.runtime, ignore_errors=True)
        ranks[0].begin("dist.barrier()")
        (alert,) = watched.first_page()["alerts"]
        assert (alert["labels"]["rank"], alert["labels"]["cause"]) == ("1", "absent")
        (folder,) = until(site.saved)
        assert blame(json.loads((folder / "verdict.json").read_text())) == {1: "absent"}
        watched.wait_until_sent()
        assert len(watched.pages()) == 1
    (warning,) = site.job.our_lines("warning")
    assert "were removed while the job ran" in warning
    assert site.agent_pid() == agent

    os.kill(agent, signal.SIGKILL)
    until(lambda: site.agent_pid() != agent)
    becomes(lambda: failures(site), {1: "absent"})
    ranks[1].do("import rankwatch; rankwatch.phase('mending').__enter__()")
    becomes(lambda: site.metrics().label_by_rank("phase", "torch_worker_phase"), {1: "mending"})
