"""NCCL, through stand-in workers that replay 16-rank hangs to the real probe and agent."""

import collections
import signal
import subprocess

import pytest

from rankwatch.demo.processes import free_port
from tests.harness import needs, standin
from tests.harness.nccl_hangs import ABSENT_RANK, GPU_ERROR, HANGS, STALLED_GPU, load
from tests.harness.waiting import becomes, until


def replay(site, hang, backend, ranks, *options):
    folder, port = hang.folder(site.directory), free_port()
    jobs = {
        rank: standin.replay(
            site, folder / f"_dump_{rank}", backend, (rank, 16, port), "--run=llm", *options
        )
        for rank in ranks
    }
    return folder, jobs


def pending(folder, rank):
    entries = load(folder, rank).get("entries", [])
    return dict(collections.Counter(entry["process_group"][0] for entry in entries))


def reads(site):
    return standin.reads(site, "entries")


@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
@pytest.mark.parametrize("hang", HANGS, ids=str)
@pytest.mark.slow
def test_in_flight_counts_are_those_of_the_dump(site, hang, backend):
    ranks = sorted({0, 9, 12, *hang.culprits})
    folder, _ = replay(site, hang, backend, ranks, "--stuck-after=6s")
    expected = {rank: pending(folder, rank) for rank in ranks}
    becomes(site.states, {rank: "stuck" if expected[rank] else "idle" for rank in ranks})
    becomes(lambda: {rank: site.metrics().in_flight(rank) for rank in ranks}, expected)
    metrics = site.metrics()
    described = {"rank": 0, "group": 0, "desc": "default_pg", "size": 16, "backend": backend}
    assert metrics.value("torch_process_group_info", **described) == 1
    assert (
        metrics.value("torch_collective_timeout_seconds", rank=0, group=hang.group) == hang.timeout
    )
    trace = site.answer("/trace?rank=0").json()
    assert len(trace["entries"]) == sum(expected[0].values())
    assert trace["nccl_version"] == hang.nccl_version


def test_the_older_backends_entries_are_read_once_per_stall_and_never_when_idle(site):
    replay(site, ABSENT_RANK, "nccl", [0, 6], "--stuck-after=20s")
    oldest = "torch_collective_oldest_in_flight_seconds"
    until(lambda: (site.metrics().value(oldest, rank=0, group=ABSENT_RANK.group) or 0) > 12)
    assert reads(site) == [0]
    # Saving the incident reads the stuck rank again, for its frames.
    until(site.saved)
    assert set(reads(site)) == {0}


@pytest.mark.parametrize(
    ("hang", "pipeline"),
    [
        (STALLED_GPU, "1"),  # Status says 8 enqueued and 5 completed, while send 3 is pending too.
        (GPU_ERROR, "43"),  # The same with 11986, 11983 and send 11981.
    ],
    ids=str,
)
def test_those_reads_can_be_turned_off(site, hang, pipeline):
    replay(site, hang, "nccl", [0], "--stuck-after=8s", "--nccl-entries=off")
    becomes(site.states, {0: "stuck"})
    until(site.saved)
    assert reads(site) == []
    assert site.metrics().in_flight(0)[pipeline] == 3


def test_a_backend_error_makes_the_worker_unhealthy(site):
    _, jobs = replay(site, ABSENT_RANK, "nccl2", [6])
    becomes(site.states, {6: "running"})
    jobs[6].process.send_signal(signal.SIGUSR1)
    until(lambda: site.metrics().reasons() == {6: "backend"})
    assert site.get("/health").json()["workers"][0]["detail"] == "nccl2 reports an error"
    assert "-backend-" in until(site.saved)[0].name


def test_durations_become_one_histogram_for_the_host(site):
    site.env["STANDIN_DURATION_MS"] = "20"
    folder, _ = replay(site, ABSENT_RANK, "nccl", [0, 1], "--entry-reads=on")
    entries = load(folder, 0)["entries"]
    count = sum(entry["profiling_name"] == "nccl:all_reduce" for entry in entries)
    bucket = "torch_collective_duration_seconds_bucket"
    becomes(lambda: site.metrics().value(bucket, op="all_reduce", le=0.03, run="llm"), 2 * count)
    assert site.metrics().value(bucket, op="all_reduce", le=0.01) == 0
    command = [needs.program("promtool"), "check", "metrics"]
    subprocess.run(command, input=site.get("/metrics").body, check=True)


@pytest.mark.parametrize("hang", [STALLED_GPU, GPU_ERROR], ids=str)
@pytest.mark.slow
def test_the_live_verdict_on_a_whole_job(site, hang):
    site.agent("--stuck-after=7s")
    replay(site, hang, "nccl", range(16))
    culprits = "torch_job_culprit_info"
    becomes(lambda: site.metrics().label_by_rank("cause", culprits), hang.culprits)
