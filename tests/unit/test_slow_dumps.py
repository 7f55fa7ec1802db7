"""``rankwatch diagnose`` on dumps that hold durations."""

import copy
import json

import msgspec
import pytest

from rankwatch.diagnosis.verdict import Status, Straggler, Verdict
from tests.harness.timed_jobs import MESH, TimedJob, named, slowed, tensor_parallel
from tests.standin.model.recorder import as_json
from tests.unit.test_dump_files import run, save, verdict

A_FIFTH = pytest.approx(0.2, rel=0.1)


@pytest.fixture(scope="module")
def dumps():
    return slowed(MESH, tensor_parallel, lambda _: {2: 1.25}, steps=16).dumps()


def scores(found):
    return {one["rank"]: one["score"] for one in found["stragglers"]}


def test_the_straggler_is_in_the_text_and_the_json(tmp_path, dumps):
    save(tmp_path, dumps, lambda rank: f"node{rank // 2}/rank_{rank}")
    (found,) = verdict(tmp_path)["stragglers"]
    assert (found["rank"], found["host"], found["score"]) == (2, "node1", A_FIFTH)
    assert found["rank_hours_per_hour"] == pytest.approx(0.8, rel=0.1)
    result = run(tmp_path)
    assert result.exit_code == 0
    assert result.stdout.startswith("nothing is stuck, but rank 2 on node1 costs the job")


@pytest.mark.parametrize("saved", [(), (Straggler(1, 0.5, 2.0),)])
def test_an_incident_gets_them_from_its_traces_unless_it_has_its_own(tmp_path, dumps, saved):
    save(tmp_path, dumps, "traces/rank_{}.json", lambda dump: as_json(dump).encode())
    stuck = Verdict(status=Status.STUCK, summary="as saved", stragglers=saved)
    (tmp_path / "verdict.json").write_bytes(msgspec.json.encode(stuck))
    (tmp_path / "incident.json").write_text(json.dumps({"format": 1, "complete": True}))
    found = verdict(tmp_path)
    assert (found["summary"], scores(found)) == ("as saved", {1: 0.5} if saved else {2: A_FIFTH})


def test_clocks_that_differ_change_nothing(dumps):
    skewed = copy.deepcopy(dumps)
    for rank, dump in skewed.items():
        for entry in dump["entries"]:
            for key in ("time_created_ns", "time_discovered_completed_ns"):
                entry[key] += (rank - 2) * 3600 * 10**9
    assert named(skewed) == {2: A_FIFTH}


@pytest.mark.parametrize(
    ("ranks", "expected"), [((0, 1, 3), {}), ((1, 3), {}), ((2,), {}), ((0, 2), {2: A_FIFTH})]
)
def test_with_some_dumps_missing_nobody_else_is_named(dumps, ranks, expected):
    assert named({rank: dumps[rank] for rank in ranks}) == expected


def test_groups_that_share_a_name_are_kept_apart(dumps):
    renamed = copy.deepcopy(dumps)
    for dump in renamed.values():
        dump["pg_config"] = {found["desc"]: found for found in dump["pg_config"].values()}
        for entry in dump["entries"]:
            entry["process_group"] = (entry["process_group"][1],) * 2
    assert named(renamed) == {2: A_FIFTH}


def test_a_hang_is_no_straggler(tmp_path):
    def step(rank, number):
        return tensor_parallel(rank, 1e9 if (rank.rank, number) == (2, 15) else 1)

    found = verdict(save(tmp_path, TimedJob(MESH, step).dumps()))
    assert (found["status"], scores(found)) == ("stuck", {})


@pytest.mark.parametrize("field", ["duration_ms", "collective_seq_id", "time_created_ns"])
@pytest.mark.parametrize("value", [0, 10**18])
def test_absurd_numbers_raise_nothing_and_name_no_other_rank(dumps, field, value):
    changed = copy.deepcopy(dumps[1])
    changed["entries"][-9][field] = value
    assert named(dumps | {1: changed}).keys() <= {2}
