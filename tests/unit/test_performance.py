"""Figures by op and timelines, without a running job."""

import itertools
import json
import subprocess
from types import SimpleNamespace

import pytest

from rankwatch.agent.metrics import job_metrics
from rankwatch.agent.recorders.op_totals import OpTotals
from rankwatch.records.dump import Dump, Entry
from rankwatch.records.tracks import operations
from tests.harness.site import RANKWATCH, ROOT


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
