"""What is saved when a real job hangs or dies."""

import os
import pickle
import signal
import stat
import sys

import pytest

from rankwatch.demo.processes import free_port
from tests.harness import needs
from tests.harness.client import PROMETHEUS, blame
from tests.harness.incidents import diagnose, read
from tests.harness.site import PUPPET, PYTHON, rank_variables, together
from tests.harness.waiting import becomes, until

LOAD = "def load_batch():\n  time.sleep(3600)\nload_batch()"
LATE_WITH_ITS_FRAMES = """
from rankwatch.probe import torch_api
dump, delays = torch_api.dump_entries, [1.3]

def late_once(*args, frames):
    time.sleep(delays.pop() if frames and delays else 0)
    return dump(*args, frames=frames)

torch_api.dump_entries = late_once
"""
SECRET = "hf_0123456789abcdef"


@pytest.fixture(autouse=True)
def _records_gloo():
    needs.torch_at_least(2, 8)


def test_a_hang_that_ends_in_a_timeout_is_one_incident_with_the_whole_evidence(site):
    ranks = site.joined_puppets(2, "--run=llm", "--stuck-after=4s", "--linger=5s")
    together(ranks, "import rankwatch; rankwatch.register_source('loader', lambda: {'shard': 7})")
    together(ranks, "quick = dist.new_group(timeout=timedelta(seconds=40)); dist.barrier()")
    ranks[0].begin("dist.barrier(quick)")
    ranks[1].begin(LOAD)
    (folder,) = until(site.saved)
    live = site.verdict()
    assert until(lambda: site.metrics().value("rankwatch_incidents_total", trigger="stuck")) == 1

    saved = diagnose(folder)
    assert (saved["summary"], blame(saved), saved["warnings"]) == (
        live["summary"],
        {1: "absent"},
        [],
    )
    assert pickle.loads((folder / "rank_0").read_bytes())["entries"][-1]["frames"]
    assert "load_batch (/jobs/train.py:2)" in (folder / "stacks.txt").read_text()
    assert "libtorch" in (folder / "native-stacks.txt").read_text()
    assert read(folder, "source-loader.json") == {"0": {"shard": 7}, "1": {"shard": 7}}
    worker = read(folder, "workers.json")["0"]
    assert worker["torch"].startswith(".".join(map(str, needs.torch_release())))
    assert worker["history"][-1]["groups"]["1"] == [0, 1]
    assert (folder / "wait-counters.json").exists() == (needs.torch_release() >= (2, 10))
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}

    (listed,) = site.get("/incidents").json()["incidents"]
    assert (listed["id"], listed["trigger"], listed["summary"]) == (
        folder.name,
        "stuck",
        live["summary"],
    )
    (site.directory / "laptop.tar").write_bytes(site.get(listed["url"]).body)
    assert diagnose(site.directory / "laptop.tar") == saved
    assert site.get(f"{listed['url']}/verdict.json").json()["summary"] == live["summary"]
    for path in ("..", "%2e%2e/output-0.log", f"{folder.name}/..%2f..%2foutput-0.log"):
        assert site.get(f"/incidents/{path}").status == 404

    assert site.job.wait() == 1
    until(lambda: not site.is_up())
    assert list(site.incidents.iterdir()) == [folder]
    assert "Timed out" in read(folder, "endings.json")["0"]["exception"]
    assert "when the job then failed: rank 1 on" in diagnose(folder)["notes"][0]
    assert f"rankwatch diagnose {folder}" in site.job.output
    assert live["incident"] == str(folder)
    assert "Timed out" in (folder / "report.html").read_text()


@pytest.mark.slow
def test_the_report_of_a_hang_says_that_it_was_then_cancelled(site):
    ranks = site.joined_puppets(2, "--stuck-after=3s", "--linger=1s")
    ranks[0].begin("dist.barrier()")
    ranks[1].begin(LOAD)
    (folder,) = until(site.saved)
    site.job.process.terminate()
    site.job.wait()
    becomes(lambda: "The job was cancelled" in (folder / "report.html").read_text(), True)


def test_an_hour_later_the_holder_of_a_crashed_jobs_token_gets_the_whole_story(site):
    site.agent()
    token, holder = site.script("sesame", "token"), {"Authorization": "Bearer sesame"}
    ranks = site.puppets(2, "--run=llm", "--linger=1s", f"--token-file={token}")
    together(ranks, "dist.barrier()")
    ranks[0].begin("dist.barrier()")
    ranks[1].begin("def load_batch():\n  raise KeyError('label')\nload_batch()")
    assert site.job.wait() == 1
    last = until(lambda: (found := site.verdict(holder))["ended"] and found)
    (folder,) = site.saved(complete=False)
    assert (blame(last), last["incident"]) == ({1: "dead"}, str(folder))
    assert "in load_batch" in last["culprits"][0]["traceback"]
    os.unlink(token)
    path = f"/incidents/{folder.name}/report.html"
    assert site.get(path).status == 401
    for text in (site.get(path, holder).text, (folder / "report.html").read_text()):
        assert last["culprits"][0]["site"] in text
        assert "in load_batch" in text


@pytest.mark.slow
def test_a_job_that_goes_on_while_its_incident_is_saved_is_not_paused(site):
    ranks = site.joined_puppets(2, "--stuck-after=6s")
    # The sources are read just before the native stacks, and each source delays the stacks by 2 s.
    ranks[1].do("""
        import rankwatch, threading
        asked = threading.Event()
        for name in "abc":
            rankwatch.register_source(name, lambda: asked.set() or time.sleep(3600))
    """)
    train = "while True: dist.barrier(); time.sleep(0.1)"
    ranks[0].begin(train)
    ranks[1].begin(f"asked.wait()\n{train}")
    folder, *_ = until(site.saved)
    missing = read(folder, "incident.json")["missing"]
    assert missing["native-stacks"] == {"0-1": "it is making progress, and is not paused for them"}


@pytest.mark.slow
def test_a_late_rank_is_asked_again_and_a_new_agent_saves_no_second_incident(site):
    ranks = site.joined_puppets(2, "--stuck-after=3s")
    ranks[0].do(LATE_WITH_ITS_FRAMES)
    ranks[0].begin("dist.barrier()")
    (folder,) = until(site.saved)
    assert pickle.loads((folder / "rank_0").read_bytes())["entries"][-1]["frames"]
    assert "trace-with-frames" not in read(folder, "incident.json")["missing"]
    os.kill(crashed := site.agent_pid(), signal.SIGKILL)
    until(lambda: site.agent_pid() != crashed and site.metrics().select("torch_job_culprit_info"))
    assert len(site.saved(complete=False)) == 1

    ranks[1].do("dist.barrier()")
    ranks[0].finish()
    until(lambda: together(ranks, "dist.barrier()") and not list(site.runtime.glob("*/*/covered")))
    ranks[1].begin("dist.barrier()")
    becomes(
        lambda: [blame(read(found, "verdict.json")) for found in site.saved()],
        [{1: "absent"}, {0: "absent"}],
    )


@pytest.mark.parametrize(
    ("code", "how"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL"),
        ("ctypes.string_at(0)", "killed by SIGSEGV"),
        ("def login():\n  raise KeyError(os.environ['HF_TOKEN'])\nlogin()", "raised KeyError"),
    ],
)
@pytest.mark.slow
def test_a_sudden_death_says_who_went_first_how_and_what_it_was_doing(site, code, how):
    ranks = site.puppets(3, "--linger=1s", env={"HF_TOKEN": SECRET})
    together(ranks, "import rankwatch; dist.barrier(); rankwatch.step()")
    until(lambda: len(site.metrics().select("torch_worker_steps_total")) == 3)
    for rank in ranks[:2]:
        rank.begin("dist.barrier()")
    until(lambda: site.metrics().in_flight(0) and site.metrics().in_flight(1))
    ranks[2].begin(code)
    (folder,) = until(site.saved)
    verdict = diagnose(folder)
    assert (verdict["status"], blame(verdict), verdict["victims"]) == (
        "failed",
        {2: "dead"},
        [0, 1],
    )
    assert f"is dead: {how}" in verdict["summary"]
    assert "it was last seen at step 1" in verdict["culprits"][0]["evidence"]
    if "raised" in how:
        assert verdict["culprits"][0]["site"] == "train.py:2"
        assert "KeyError: '<hidden>'" in read(folder, "workers.json")["2"]["exception"]
        assert (folder / "rank_2").exists()
    assert not any(SECRET.encode() in path.read_bytes() for path in folder.iterdir())


def test_a_survivor_saves_its_trace_on_the_way_down(site):
    """Each rank has its own wrapper here, so no launcher cuts the survivor short."""
    port = free_port()
    jobs = [site.run([PYTHON, PUPPET], env=rank_variables(n, 2, port)) for n in range(2)]
    ranks = site.ranks(2)
    becomes(site.states, {0: "running", 1: "running"})
    ranks[0].begin("dist.all_reduce(torch.ones(5))")
    ranks[1].signal(signal.SIGKILL)
    assert [job.wait() for job in jobs] == [1, -signal.SIGKILL]
    (folder,) = until(site.saved)
    last = pickle.loads((folder / "rank_0").read_bytes())["entries"][-1]
    assert (last["input_sizes"], bool(last["frames"])) == ([[5]], True)
    assert "while others waited in all_reduce #1" in diagnose(folder)["summary"]


def test_a_death_that_is_followed_by_a_restart_is_saved_too(site):
    (rank,) = site.puppets(1, launcher=["--max-restarts=1"])
    rank.begin("raise ValueError('bad batch')")
    (folder,) = until(site.saved)
    assert read(folder, "verdict.json")["will_restart"]
    assert "bad batch" in read(folder, "workers.json")["0"]["exception"]
    becomes(lambda: site.verdict()["status"], "healthy")


def test_torchrun_kills_on_an_expired_timer_only_after_the_capture(site):
    ranks = site.puppets(
        2, env={"TORCHELASTIC_ENABLE_FILE_TIMER": "1"}, launcher=["--rdzv-id=job-7"]
    )
    together(ranks, "dist.barrier()")
    site.metrics(PROMETHEUS)
    ranks[0].begin("dist.barrier()")
    ranks[1].begin(
        "from torch.distributed.elastic import timer\n"
        "client = timer.FileTimerClient(os.environ['TORCHELASTIC_TIMER_FILE'])\n"
        "def load_batch():\n"
        "  with timer.expires(after=10, scope='load', client=client): time.sleep(3600)\n"
        "load_batch()"
    )
    (folder,) = until(site.saved)
    until(lambda: site.states()[1] == "failed")
    # On most kernels, the agent may learn the exit status only when torchrun reports it.
    becomes(
        lambda: site.get("/health").json()["workers"][1]["detail"],
        "killed by SIGKILL when its timer load expired",
    )
    expired = "torch_worker_deadlines_expired_total"
    assert site.metrics().by("rank", expired, source="timer", scope="load") == {1: 1}
    manifest = read(folder, "incident.json")
    timer = manifest["expired"]["1"]
    assert (manifest["trigger"], timer["run_id"], timer["scopes"]) == ("timer", "job-7", ["load"])
    assert "load_batch (/jobs/train.py:4)" in (folder / "stacks.txt").read_text()
    assert pickle.loads((folder / "rank_1").read_bytes())["entries"][-1]["frames"]
    assert blame(diagnose(folder)) == {1: "absent"}
    until(lambda: site.metrics().reasons().get(1) == "dead")
    assert site.saved(complete=False) == [folder]


def test_the_same_capture_for_a_timer_server_of_ones_own(site):
    (rank,) = site.puppets(1)
    rank.do("dist.barrier()")
    rank.begin(LOAD)
    until(lambda: "load_batch" in site.get("/stacks").text)
    expired = {rank.pid: ["step"], 1: []}
    code = f"import rankwatch; rankwatch.capture_expired_timers('mine', {expired})"
    caller = site.start([sys.executable, "-c", code])
    assert (caller.wait(), caller.output) == (0, "")
    (folder,) = until(site.saved)
    assert read(folder, "incident.json")["expired"]["0"]["scopes"] == ["step"]
    assert "load_batch" in (folder / "stacks.txt").read_text()


def test_on_request_and_periodically_within_the_limit(site):
    site.puppets(1, "--incident-every=1s", "--incident-keep=3")[0].do("dist.barrier()")
    (site.incidents / "my-notes").mkdir(parents=True)
    reply = site.get("/incidents", method="POST")
    assert (reply.status, reply.json()["trigger"]) == (201, "request")
    until(lambda: (site.metrics().value("rankwatch_incidents_total", trigger="periodic") or 0) > 4)
    kept = until(lambda: len(found := list(site.incidents.iterdir())) == 4 and found)
    assert {"my-notes", reply.json()["id"]} < {path.name for path in kept}
    assert diagnose(reply.json()["path"])["status"] == "healthy"
    assert site.get("/incidents", {"Origin": "http://elsewhere"}, "POST").status == 403


@pytest.mark.slow
def test_an_incident_that_does_not_fit_is_partial_and_opens(site):
    ranks = site.joined_puppets(2, "--stuck-after=3s", "--incident-bytes=12KB")
    together(ranks, "for _ in range(200): dist.barrier()")
    ranks[0].begin("dist.barrier()")
    (warning,) = until(lambda: site.job.our_lines("warning"))
    assert "change --incident-dir or --incident-bytes" in warning
    (folder,) = site.saved(complete=False)
    assert (
        "it could not be written"
        in read(folder, "incident.json")["missing"]["trace-with-frames"].values()
    )
    verdict = diagnose(folder)
    assert blame(verdict) == {1: "absent"}
    assert "partial" in verdict["warnings"][0]
