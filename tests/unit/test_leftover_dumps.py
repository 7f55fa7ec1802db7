"""A folder of dumps in which some files are another run's, and an agent's reply as a file."""

import json

import pytest

from tests.harness.client import blame
from tests.unit.test_dump_files import ABSENT, GLOO, load, run, save, verdict

MINUTE, DAY = 60, 86_400


def dump(size, entered, *, began, is_pending=True, ring=2000, group="0"):
    """One collective each second from ``began`` on."""
    entries = [
        {
            "record_id": seq - 1,
            "process_group": (group, "default_pg"),
            "collective_seq_id": seq,
            "op_id": seq,
            "profiling_name": "nccl:all_reduce",
            "time_created_ns": (10**9 + began + seq) * 10**9,
            "state": "scheduled" if is_pending and seq == entered else "completed",
            "retired": not (is_pending and seq == entered),
        }
        for seq in range(1, entered + 1)
    ]
    config = {group: {"name": group, "desc": "default_pg", "ranks": str(list(range(size)))}}
    return {"pg_config": config, "entries": entries[-ring:]}


def hang(size, culprit, *, began=0, entered=10, **more):
    return {
        rank: dump(
            size, entered - (rank == culprit), began=began, is_pending=rank != culprit, **more
        )
        for rank in range(size)
    }


def left_out(found):
    (warning,) = [text for text in found["warnings"] if "another run" in text]
    return warning


@pytest.mark.parametrize("began", [-MINUTE, -DAY, MINUTE])
@pytest.mark.parametrize("entered", [5, 10, 30])
@pytest.mark.parametrize("ring", [4, 2000])
def test_a_victim_s_file_of_another_run_is_left_out(tmp_path, began, entered, ring):
    other = hang(8, 5, began=began, entered=entered, ring=ring)
    found = verdict(save(tmp_path, hang(8, 2, ring=ring) | {5: other[5]}))
    assert (blame(found), found["no_data"]) == (ABSENT, [5])
    assert "rank_5 is left out" in left_out(found)
    assert ("before" if began < 0 else "after") in left_out(found)


@pytest.mark.parametrize("size", [2, 3, 300])
def test_the_culprit_wrote_no_dump_and_its_old_one_has_got_further(tmp_path, size):
    old = hang(size, 0, began=-DAY, entered=500)
    found = verdict(save(tmp_path, hang(size, 1) | {1: old[1]}))
    assert blame(found) == {1: "unreachable"}
    assert "rank_1 is left out" in left_out(found)


def test_an_earlier_run_had_more_ranks(tmp_path):
    found = verdict(save(tmp_path, hang(16, 9, began=-MINUTE, entered=2) | hang(4, 2)))
    assert (blame(found), found["no_data"]) == (ABSENT, [])
    assert "and 9 more are left out" in left_out(found)


def test_files_of_two_recorded_runs(tmp_path):
    found = verdict(save(tmp_path, load("2.13-op-mismatch") | {2: load("2.13-sleep")[2]}))
    assert blame(found) == {3: "mismatch"}
    assert "rank_2 is left out" in left_out(found)


def test_a_rank_that_came_early_and_then_stopped_is_kept(tmp_path):
    dumps = hang(4, 2, entered=2) | {2: hang(4, 2, began=-5 * MINUTE, entered=2)[2]}
    found = verdict(save(tmp_path, dumps))
    assert (blame(found), found["warnings"]) == (ABSENT, [])


def test_a_culprit_is_kept_although_the_other_rings_have_turned_over_since(tmp_path):
    dumps = hang(4, 2, began=-DAY)
    for rank in (0, 1, 3):
        side = dump(4, 3000, began=0, is_pending=False, group="1")
        later = dump(4, 10, began=3000)["entries"][-1] | {"record_id": 3000}
        side["pg_config"]["1"]["ranks"] = "[0, 1, 3]"
        dumps[rank]["pg_config"] |= side["pg_config"]
        dumps[rank]["entries"] = [*side["entries"], later]
    found = verdict(save(tmp_path, dumps))
    assert (blame(found), found["warnings"]) == (ABSENT, [])


def test_a_host_with_a_wrong_clock_can_be_kept(tmp_path):
    save(tmp_path, hang(4, 2) | {2: hang(4, 2, began=-DAY)[2]})
    assert "--one-run" in left_out(verdict(tmp_path))
    found = verdict(tmp_path, "--one-run")
    assert (blame(found), found["warnings"]) == (ABSENT, [])


def reply(without=()):
    folder = GLOO / "2.13-cascade-json"
    ranks = {n: json.loads((folder / f"rank_{n}.json").read_text()) for n in range(4)}
    errors = dict.fromkeys(without, "the process is stopped")
    kept = {n: trace for n, trace in ranks.items() if n not in errors}
    return {"run": "llm", "ranks": kept, "no_data": list(errors), "errors": errors}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", [{}, {"indent": 2, "sort_keys": True}])
def test_a_whole_job_s_reply_is_read(tmp_path, encoding, layout):
    (path := tmp_path / "trace 2026-12-29.json").write_text(json.dumps(reply(), **layout), encoding)
    found = verdict(path)
    assert (blame(found), found["warnings"]) == (ABSENT, [])


def test_a_reply_says_why_it_lacks_a_rank(tmp_path, capfd):
    (path := tmp_path / "trace").write_text(json.dumps(reply(without=[0])))
    assert f"{path} (rank 0) is left out: the process is stopped" in verdict(path)["warnings"]
    path.write_text(json.dumps(reply(without=range(4))))
    assert run(path).exit_code == 2
    assert "(ranks 0-3) is left out: the process is stopped" in capfd.readouterr().err
