"""Straggler scores, figures by op and timelines, without a running job."""

import itertools
import json
import random
import subprocess
from types import SimpleNamespace

import pytest

from rankwatch.agent.metrics import job_metrics
from rankwatch.agent.recorders.gloo import GlooRecorder
from rankwatch.agent.recorders.op_totals import OpTotals
from rankwatch.agent.recorders.wait_samples import WaitSamples
from rankwatch.catalogue import STRAGGLER_THRESHOLD
from rankwatch.diagnosis.stragglers import Window, hot_spots, needs_more_samples, score, typical
from rankwatch.records.dump import Dump, Entry, Status
from rankwatch.records.snapshot import Site
from rankwatch.records.tracks import operations
from tests.harness.recorders import observe
from tests.harness.site import RANKWATCH, ROOT


def sampled(rng, share):
    """Estimate a true share of waiting from 120 samples in each of three periods."""
    thirds = tuple(sum(rng.random() < share for _ in range(120)) / 120 for _ in range(3))
    return (Window(thirds, (120,) * 3),)


def named(loads):
    usual = typical(loads)
    return [rank for rank, load in enumerate(loads) if score(load, usual) > STRAGGLER_THRESHOLD]


@pytest.mark.parametrize("size", [2, 4, 64])
def test_the_rank_that_waits_least_is_the_straggler(size):
    rng = random.Random(size)
    for slow in range(min(size, 8)):
        assert named([sampled(rng, 0.03 if rank == slow else 0.2) for rank in range(size)]) == [
            slow
        ]


def test_chance_names_nobody_among_thousands():
    rng = random.Random(0)
    assert named([sampled(rng, 0.5) for _ in range(4000)]) == []


def test_one_long_stall_is_not_slowness():
    steady, waited_once = (
        Window((0.05, 0.05, 0.05), (120,) * 3),
        Window((0.05, 0.8, 0.05), (120,) * 3),
    )
    assert named([(steady,), *[(waited_once,)] * 3]) == []


def test_a_gap_that_is_small_against_the_noise_is_named_once_there_are_enough_samples():
    def load(share, *sample_counts):
        return tuple(Window((share,) * 3, (count / 3,) * 3) for count in sample_counts)

    assert named([load(0.4, 300, 450), *[load(0.5, 300, 450)] * 3]) == []
    assert named([load(0.4, 300, 450, 1800), *[load(0.5, 300, 450, 1800)] * 3]) == [0]
    usual = typical([load(0.5, 300, 450, 1800)] * 4)
    assert needs_more_samples(load(0.4, 300), usual)
    assert not needs_more_samples(load(0.48, 300), usual)
    assert not needs_more_samples(load(0.4, 300, 450, 1800), usual)
    recovered = (*load(0.5, 300, 450), *load(0.38, 1800))
    assert score(recovered, usual) == 0


def test_a_hang_starts_the_measurement_afresh():
    now = [0.0]
    waiting = WaitSamples(lambda: now[0])

    def second(quiet=0.0):
        now[0] += 1
        waiting.add([{"0"}] * 3 + [set()] * 7, 2, {"0": None}, quiet)

    for _ in range(30):
        assert waiting.load() == ()
        second()
    assert waiting.load() == (Window((0.25, 0.25, 0.25), (120,) * 3),)
    assert waiting.seconds == {"0": 7.5}
    second(quiet=11)
    assert waiting.load() == ()


def ring(ids, pending=(), **more):
    entries = [
        Entry(
            record_id=i,
            process_group=("0", "default_pg"),
            collective_seq_id=i + 1,
            op_id=i + 1,
            profiling_name="nccl:_allgather_base",
            state="scheduled" if i in pending else "completed",
            input_sizes=((2, 5),),
            input_dtypes=("BFloat16",),
            **more,
        )
        for i in ids
    ]
    return Dump({}, tuple(entries))


def count_ops(totals, dump):
    totals.observe("nccl", dump, operations(dump))


def test_an_operation_is_counted_once_when_it_has_finished_or_else_as_missed():
    totals = OpTotals()
    for dump, ops, missed in [
        (ring(range(5), pending=[3, 4]), 3, 0),
        (ring(range(7), pending=[4]), 6, 0),
        (ring(range(7), pending=[4]), 6, 0),
        (ring(range(20, 30)), 16, 14),
    ]:
        count_ops(totals, dump)
        assert (totals.ops, totals.missed) == ({"all_gather": ops}, missed)
    assert totals.bytes == {"all_gather": 16 * 20}
    assert totals.durations == {}


def test_a_recorder_that_the_script_resets_is_counted_from_its_start():
    totals = OpTotals()
    for count, at in [(1000, 1), (600, 2), (1200, 3)]:
        count_ops(totals, ring(range(count), time_created_ns=at))
    assert (totals.ops, totals.missed) == ({"all_gather": 2200}, 0)


def test_skipped_numbers_and_finishing_out_of_order_are_blind_spots():
    def is_blind(dump):
        recorder = GlooRecorder("gloo", 0)
        observe(recorder, dict(dump.status), dump.entries, now=0)
        return recorder.hides_waits_until > 0

    after_sends = ring(range(4))
    after_sends.entries[-1].op_id += 6
    assert not is_blind(Dump({0: Status(4, 3)}, ring(range(4), pending=[3]).entries))
    assert is_blind(Dump({0: Status(4, 3)}, ring(range(4)).entries))
    assert is_blind(after_sends)
    began_during_the_read = Dump({0: Status(5, 4)}, ring(range(4)).entries)
    assert not is_blind(began_during_the_read)


def test_durations_are_added_up_over_a_hosts_workers():
    class View:
        info = SimpleNamespace(run="llm")

        def __init__(self, milliseconds):
            self.op_totals = OpTotals()
            count_ops(self.op_totals, ring(range(2), duration_ms=milliseconds))

    (total,) = job_metrics.durations([View(0.5), View(20_000)]).values()
    assert (total.counts[2], total.counts[-1], sum(total.counts)) == (2, 2, 4)
    assert total.seconds == pytest.approx(40.001)


def test_a_timeline_from_dump_files(tmp_path):
    folder, out = ROOT / "tests/data/gloo/2.16-order-deadlock", tmp_path / "timeline.json"
    subprocess.run([*RANKWATCH, "timeline", folder, "--out", out], check=True)
    events = json.loads(out.read_text())["traceEvents"]
    slices = sorted(
        (e for e in events if e["ph"] == "X"), key=lambda e: (e["pid"], e["tid"], e["ts"])
    )
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert len(slices) == 19 + 19 + 18 + 18
    assert [names[e["pid"]] for e in slices if "(pending)" in e["name"]] == [
        f"rank {rank}" for rank in range(4)
    ]
    assert not [e for e in slices if e["pid"] == e["tid"]]
    for first, second in itertools.pairwise(slices):
        if (first["pid"], first["tid"]) == (second["pid"], second["tid"]):
            assert first["ts"] + first["dur"] <= second["ts"] + 0.001


def test_code_is_a_hot_spot_only_in_comparison_with_a_peer():
    shared, own = Site("forward", "train.py", 3), Site("decode", "train.py", 9)
    spent = {shared: 0.6, own: 0.4}
    assert [spot.function for spot in hot_spots(spent, [{shared: 0.6}])] == ["decode"]
    assert hot_spots(spent, []) == ()
