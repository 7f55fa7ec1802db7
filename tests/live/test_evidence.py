"""Traces and stacks of one real job in which rank 2 keeps the others waiting."""

import io
import pickle
import signal
import subprocess
import tarfile

import pytest

from tests.harness import needs
from tests.harness.client import from_all
from tests.harness.site import PYTHON, together
from tests.harness.waiting import becomes, until

NO_DATA = "X-Rankwatch-No-Data"


@pytest.fixture(scope="module")
def site(shared_site):
    return shared_site


@pytest.fixture(scope="module")
def ranks(site):
    needs.torch_at_least(2, 8)
    found = site.joined_puppets(3, "--run=llm", "--stuck-after=2s")
    together(found, "pair = dist.new_group([0, 2], group_desc='dp')")
    together(found, "for _ in range(4): dist.all_reduce(torch.ones(4))")
    together(found[::2], "dist.broadcast(torch.ones(2), 0, group=pair)")
    found[2].do(
        "import threading; threading.Thread(target=time.sleep, args=[999], name='io').start()"
    )
    for rank in found[:2]:
        rank.begin("def average():\n  dist.all_reduce(torch.ones(8))\naverage()")
    until(lambda: site.states()[0] == site.states()[1] == "stuck")
    # Saving an incident reads native stacks, which pauses ranks so that they give no trace.
    until(site.saved)
    return found


@pytest.fixture
def gil_held(site, ranks):
    ranks[2].begin("hold_gil()")
    until(lambda: site.states()[2] == "gil")
    yield
    ranks[2].release_gil()
    until(lambda: site.states()[2] != "gil")


def operations(trace):
    return [entry["profiling_name"].removeprefix("gloo:") for entry in trace["entries"]]


def has_frames(reply):
    return reply.json()["rankwatch"]["frames"]


def test_a_trace_is_complete_and_has_frames_and_group_ranks(site, ranks):
    trace = site.answer("/trace?rank=0", has_frames).json()
    assert operations(trace) == [*["all_reduce"] * 4, "broadcast", "all_reduce"]
    last = trace["entries"][-1]
    assert (last["input_sizes"], last["retired"]) == ([[8]], False)
    assert {"name": "average", "filename": "/jobs/train.py", "line": 2} in last["frames"]
    members = {name: group["ranks"] for name, group in trace["pg_config"].items()}
    assert members == {"0": "[0, 1, 2]", "1": "[0, 2]"}


def test_reading_frames_imports_nothing_into_the_job(site, ranks):
    before = ranks[2].do("result = sorted(sys.modules)")
    site.answer("/trace?rank=2", has_frames)
    assert ranks[2].do("result = sorted(sys.modules)") == before


def test_a_trace_comes_without_frames_under_a_held_gil(site, gil_held):
    needs.torch_at_least(2, 10)
    trace = site.answer("/trace?rank=2").json()
    assert operations(trace) == [*["all_reduce"] * 4, "broadcast"]
    assert not any(entry.get("frames") for entry in trace["entries"])
    assert trace["pg_config"]["1"]["ranks"] == "[0, 2]"


def test_an_earlier_timeout_dump_is_left_as_it_was(site, gil_held):
    needs.torch_at_least(2, 15)
    earlier = site.directory / "cache/torch/comm_lib_trace_rank_2"
    earlier.parent.mkdir(parents=True, exist_ok=True)
    earlier.write_bytes(b"evidence")
    assert not site.answer("/trace?rank=2").json()["rankwatch"]["complete"]
    assert [path.read_bytes() for path in earlier.parent.iterdir()] == [b"evidence"]


def test_torchfrtrace_reads_the_tar_and_finds_the_missing_rank(site, ranks, tmp_path):
    needs.torch_at_least(2, 10)
    tar = site.answer("/trace?format=tar", lambda reply: not reply.headers.get(NO_DATA))
    with tarfile.open(fileobj=io.BytesIO(tar.body)) as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rank_0", "rank_1", "rank_2"]
    command = [PYTHON, "-m", "torch.distributed.flight_recorder.fr_trace", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "missing ranks: {2}" in (done.stdout + done.stderr).lower()


def test_the_pickle_and_the_json_hold_the_same_entries(site, ranks):
    pickled = pickle.loads(site.answer("/trace?rank=1&format=pickle").body)
    assert operations(pickled) == operations(site.answer("/trace", from_all).json()["ranks"]["1"])
    assert isinstance(pickled["pg_status"]["0"]["last_enqueued_collective"], int)


def test_stacks_show_every_thread_under_a_held_gil(site, gil_held):
    threads = site.answer("/stacks?rank=2&format=json").json()["ranks"]["2"]["threads"]
    assert threads[0]["thread_name"] == "MainThread"
    assert threads[0]["owns_gil"]
    assert threads[0]["frames"][0]["name"] == "hold_gil"
    assert "io" in [thread["thread_name"] for thread in threads]
    text = site.answer("/stacks", lambda reply: "stacks unavailable" not in reply.text).text
    assert "average (" in text
    assert "(rank 2: holds the GIL)" in text


def test_a_stopped_rank_is_listed_and_the_rest_still_answer(site, ranks):
    ranks[2].signal(signal.SIGSTOP)
    try:
        until(lambda: site.states()[2] == "frozen")
        reply = site.answer("/trace", lambda reply: len(reply.json()["ranks"]) >= 2).json()
        assert (sorted(reply["ranks"]), reply["no_data"]) == (["0", "1"], [2])
        becomes(lambda: site.get("/trace?format=tar").headers[NO_DATA], "2")
        named = 'attachment; filename="trace-without-rank-2.tar"'
        becomes(lambda: site.get("/trace?format=tar").headers.get("Content-Disposition"), named)
        alone = site.get("/trace?rank=2")
        assert alone.status == 503
        assert alone.text == "rank 2: trace unavailable: the process is stopped\n"
        assert "obey (" in site.answer("/stacks?rank=2").text
    finally:
        ranks[2].signal(signal.SIGCONT)
    becomes(lambda: site.get("/health").status, 200)


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/trace?rank=two", 400, "rank must be a global rank such as 3, not 'two'"),
        ("/trace?rank=-1", 400, "rank must be"),
        ("/trace?rank=0&rank=1", 400, "rank is given more than once"),
        ("/trace?format=xml", 400, "format must be one of json, pickle, tar, perfetto"),
        ("/trace?format=pickle", 400, "add rank=N, or use format=tar"),
        ("/stacks?rnak=1", 400, "unknown parameter 'rnak'"),
        ("/metrics?rank=9", 404, "ranks here: 0, 1, 2"),
        ("/trace?rank=9", 404, "there is no rank 9; the job has 3 ranks"),
        ("/health?run=other", 404, "runs here: 'llm'"),
        ("/traces", 404, "there is no route '/traces'; routes: /metrics"),
    ],
)
def test_a_bad_request_says_why(site, ranks, path, status, message):
    reply = site.get(path)
    assert reply.status == status
    assert message in reply.text


def test_a_wrong_method_says_which_is_right(site, ranks):
    reply = site.get("/metrics", method="POST")
    assert (reply.status, reply.text) == (405, "/metrics answers GET, not POST\n")
