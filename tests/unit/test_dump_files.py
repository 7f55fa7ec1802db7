"""``rankwatch diagnose`` on recordings of real jobs, and on dumps as people really have them."""

import gzip
import json
import pickle
import shutil
import sys
import tarfile
import zipfile

import pytest

from rankwatch.cli import diagnose
from rankwatch.dumps import sources
from tests.harness import commands, nccl_hangs
from tests.harness.client import blame
from tests.harness.site import ROOT

GLOO = ROOT / "tests/data/gloo"
ABSENT = {2: "absent"}


def run(*arguments):
    return commands.invoke("diagnose", *arguments)


def verdict(*paths):
    return json.loads(run("--json", *paths).stdout)


def load(case):
    return {int(path.name[-1]): pickle.loads(path.read_bytes()) for path in (GLOO / case).iterdir()}


def save(folder, dumps, name="rank_{}", encode=pickle.dumps):
    for rank, dump in dumps.items():
        path = folder / (name(rank) if callable(name) else name.format(rank))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(dump))
    return folder


def as_json(dump):
    return json.dumps(dump).encode()


@pytest.mark.parametrize(
    ("case", "status", "culprits"),
    [
        ("2.13-sleep", "stuck", ABSENT),
        ("2.13-cascade-json", "stuck", ABSENT),
        ("2.13-op-mismatch", "stuck", {3: "mismatch"}),
        ("2.13-dtype-mismatch", "failed", {2: "mismatch"}),
        ("2.16-order-deadlock", "stuck", {2: "deadlock", 3: "deadlock"}),
        ("2.16-p2p-recv", "stuck", {2: "deadlock", 3: "deadlock"}),
        ("2.16-no-dump", "stuck", {2: "unreachable"}),
        ("2.16-healthy", "healthy", {}),
        ("2.13-healthy-fsdp", "healthy", {}),
    ],
)
def test_recorded_gloo_jobs(case, status, culprits):
    found = verdict(GLOO / case)
    assert (found["format"], found["status"], blame(found)) == (1, status, culprits)
    assert run(GLOO / case).exit_code == (status != "healthy")


@pytest.mark.parametrize("hang", nccl_hangs.HANGS, ids=str)
def test_hung_nccl_jobs(tmp_path, hang):
    folder, culprits = hang.folder(tmp_path), hang.culprits
    found = verdict(folder)
    assert (blame(found), found["warnings"]) == (culprits, [])
    assert found["victims"] == sorted(set(range(16)) - culprits.keys())


def test_the_text_leads_with_one_sentence_and_the_evidence_can_be_checked():
    lines = run(GLOO / "2.13-sleep").stdout.splitlines()
    assert lines[0] == (
        "rank 2 has not entered all_reduce #10 of default_pg; its last recorded operation is "
        "all_reduce #4 of dp (group 3), called in train (faults.py:198)"
    )
    assert lines[2].startswith("What to do: Read the rank's line")
    assert (
        lines[5] == "  ranks 0, 1 and 3 wait in all_reduce #10 of default_pg (Float[16]) for rank 2"
    )
    (culprit,) = verdict(GLOO / "2.13-sleep")["culprits"]
    reported = [culprit[key] for key in ("host", "site", "group", "op", "seq", "shapes", "waiters")]
    assert reported == [None, "faults.py:198", "0", "all_reduce", 10, "Float[16]", "0-1,3"]


def test_tables():
    tables = json.loads(run("--json", "--tables", GLOO / "2.16-p2p-recv").stdout)["tables"]
    assert {"group": "3", "ranks": "0,2"} in tables["memberships"]
    assert [group["desc"] for group in tables["groups"]] == ["default_pg", "tp", "tp", "dp", "dp"]
    stuck = {"group": "0", "seq": 10, "op": "all_reduce", "finished": "", "pending": "0-1,3"}
    assert {**stuck, "absent": "2"} in tables["collectives"]
    assert [call["ranks"] for call in tables["calls"] if call["op"] == "recv 2<-3"] == ["2"]
    text = run("--tables", GLOO / "2.16-p2p-recv").stdout
    assert all(f"\n{name.capitalize()}:\n" in text for name in tables)


def test_a_long_load_shows_progress(monkeypatch):
    monkeypatch.setattr(diagnose, "_PROGRESS_DELAY", 0)
    assert "files read so far: 1" in run(GLOO / "2.13-sleep").stderr


def test_diagnosing_imports_no_torch(site):
    code = "import sys, rankwatch.cli.app as a\n"
    code += "try: a.main()\nfinally: print('torch' in sys.modules)"
    job = site.start([sys.executable, "-c", code, "diagnose", GLOO / "2.13-sleep"])
    assert (job.wait(), job.output.splitlines()[-1]) == (1, "False")


# Names and containers


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("comm_lib_trace_rank_{}", pickle.dumps),
        ("trace_{}.json", as_json),
        ("h100-node17_rank{}_pid4711.json.gz", lambda dump: gzip.compress(as_json(dump))),
        ("rank_00{}.pkl.gz", lambda dump: gzip.compress(pickle.dumps(dump, protocol=2))),
        ("rank_{}.json", lambda dump: json.dumps(dump, indent=2).encode("utf-16")),
        ("rank_{}.json", lambda dump: json.dumps(dump).encode("utf-8-sig")),
        (lambda rank: f"node{rank // 2 + 7}_{rank}", pickle.dumps),
        (lambda rank: f"20260101_{rank}_pid{9000 - 13 * rank}", pickle.dumps),
        (lambda rank: f"rank{rank}_local_rank{rank % 2}", pickle.dumps),
        ("rank_{}/trace.pkl", pickle.dumps),
    ],
)
def test_file_names_and_encodings(tmp_path, name, encode):
    found = verdict(save(tmp_path, load("2.13-sleep"), name, encode))
    assert (blame(found), found["warnings"]) == (ABSENT, [])


def test_one_subfolder_per_host_with_stray_files(tmp_path):
    save(tmp_path, load("2.13-sleep"), lambda rank: f"node-{rank // 2}/trace_{rank}")
    for stray in ("slurm-77.out", "node-0/rank_0.log", "node-1/.DS_Store", "notes.txt"):
        (tmp_path / stray).write_text("step 1 loss 0.3")
    found = verdict(tmp_path)
    assert (blame(found), found["warnings"]) == (ABSENT, [])
    assert found["culprits"][0]["host"] == "node-1"


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz", "zip"])
def test_archives(tmp_path, mode):
    if mode == "zip":
        path = shutil.make_archive(tmp_path / "dumps", "zip", GLOO, "2.13-sleep")
        assert zipfile.is_zipfile(path)
    else:
        with tarfile.open(path := tmp_path / "dumps", mode) as archive:
            archive.add(GLOO / "2.13-sleep", "../job")
    assert blame(verdict(path)) == ABSENT
    assert len(list(tmp_path.iterdir())) == 1


def test_local_ranks_in_the_names_are_put_right_by_the_groups(tmp_path):
    save(tmp_path, load("2.16-order-deadlock"), lambda rank: f"host{rank // 2}/rank_{rank % 2}")
    found = verdict(tmp_path)
    assert blame(found) == {2: "deadlock", 3: "deadlock"}
    assert "host1/rank_0 is rank 2's, going by its groups" in found["warnings"][0]


def test_without_groups_to_go_by_they_are_ambiguous(tmp_path, capfd):
    result = run(save(tmp_path, load("2.13-sleep"), lambda r: f"host{r // 2}/rank_{r % 2}"))
    assert result.exit_code == 2
    assert "rank 0 is ambiguous" in capfd.readouterr().err


def test_two_numbers_that_could_both_be_the_rank(tmp_path):
    found = verdict(save(tmp_path, load("2.13-sleep"), lambda rank: f"gpu{3 - rank}_{rank}"))
    assert blame(found) == ABSENT
    assert "ambiguous" in found["warnings"][0]


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "it is empty"),
        ((GLOO / "2.13-sleep/rank_1").read_bytes()[:999], "it is cut short"),
        (b'{"entries": [{"record_id"', "it is cut short"),
        (gzip.compress(bytes(9999))[:20], "damaged or cut short"),
        (b'{"learning_rate": 0.1}', "neither entries nor process groups"),
        (b'{"entries": [{"collective_seq_id": "many"}]}', "collective_seq_id"),
        (b"[" * 100_000, "nested more than 100 levels"),
        (b'{"entries": [], "x": ' + b"[" * 150 + b"]" * 150 + b"}", "nested more than 100 levels"),
        (b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".", "nested more than 100 levels"),
        (b"\x80\x02})" + b"\x85" * 2_000_000 + b"Ns.", "far more time, memory or nesting"),
        (b"\x80\x02]r\xff\xff\xff\x7f.", "far more memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_the_rest_give_the_verdict(tmp_path, content, why):
    (save(tmp_path, load("2.13-sleep")) / "rank_1").write_bytes(content)
    found = verdict(tmp_path)
    assert (blame(found), found["no_data"]) == (ABSENT, [1])
    assert f"{tmp_path}/rank_1 is left out" in found["warnings"][0]
    assert why in found["warnings"][0]


def test_nothing_from_a_pickle_is_run(tmp_path, capfd):
    marker = tmp_path / "marker"
    (tmp_path / "rank_0").write_bytes(f"cos\nmkdir\n(V{marker}\ntR.".encode())
    dump = {"pg_config": {"0": {"ranks": f"__import__('os').mkdir('{marker}')"}}}
    result = run(save(tmp_path, {1: dump}))
    assert (result.exit_code, marker.exists()) == (2, False)
    assert "refers to os.mkdir" in capfd.readouterr().err


def test_a_file_past_the_size_limit_is_refused_also_when_packed(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 100_000)
    save(tmp_path, load("2.13-sleep"))
    (tmp_path / "rank_0").write_bytes(bytes(100_001))
    (tmp_path / "rank_1").write_bytes(gzip.compress(bytes(100_001)))
    assert ["larger than the limit" in text for text in verdict(tmp_path)["warnings"][:2]] == [
        True
    ] * 2


@pytest.mark.parametrize(("path", "message"), [("absent", "does not exist"), (".", "no usable")])
def test_unusable_input(tmp_path, capfd, path, message):
    result = run(tmp_path / path)
    assert result.exit_code == 2
    assert message in capfd.readouterr().err


def test_an_agent_that_is_not_there(site, capfd):
    result = run(site.url)
    assert result.exit_code == 2
    assert f"no agent answers at {site.url}" in capfd.readouterr().err


# Contents


def edited(case, change):
    dumps = load(case)
    for rank, dump in dumps.items():
        dumps[rank] = change(dump, rank) or dump
    return dumps


def each_entry(change):
    def apply(dump, rank):
        for entry in dump["entries"]:
            change(entry)

    return apply


def first_format(dump, rank):
    kept = ("pg_id", "process_group", "profiling_name", "input_sizes", "state", "retired", "frames")
    return [{"seq_id": e["collective_seq_id"], **{k: e[k] for k in kept}} for e in dump["entries"]]


def newer_format(dump, rank):
    for entry in dump["entries"]:
        entry["new_field"] = {"x": [1]}
    return {**dump, "version": "9.0", "new_section": [None]}


CHANGES = {
    "the first format": first_format,
    "a newer format": newer_format,
    "no status": lambda dump, rank: {k: v for k, v in dump.items() if k != "pg_status"},
    "no frames": each_entry(lambda entry: entry.pop("frames")),
    "another backend": each_entry(
        lambda e: e.update(profiling_name=e["profiling_name"].replace("gloo", "nccl-lazy"))
    ),
    "rings wrapped at different points": lambda d, rank: {**d, "entries": d["entries"][3 * rank :]},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(
    ("case", "culprits"),
    [("2.13-sleep", ABSENT), ("2.16-order-deadlock", {2: "deadlock", 3: "deadlock"})],
)
def test_variations_keep_the_verdict(tmp_path, case, culprits, change):
    assert blame(verdict(save(tmp_path, edited(case, change)))) == culprits


def test_only_unfinished_entries(tmp_path):
    def unfinished(dump, rank):
        return {**dump, "entries": [e for e in dump["entries"] if not e["retired"]]}

    assert blame(verdict(save(tmp_path, edited("2.16-p2p-recv", unfinished)))).keys() == {2, 3}
    assert verdict(save(tmp_path, edited("2.16-healthy", unfinished)))["status"] == "healthy"


def test_entries_that_a_timeout_retired_are_still_pending(tmp_path):
    dumps = edited("2.16-order-deadlock", each_entry(lambda entry: entry.update(retired=True)))
    assert blame(verdict(save(tmp_path, dumps))) == {2: "deadlock", 3: "deadlock"}


def test_only_entries_that_a_timeout_retired(tmp_path):
    def timed_out(dump, rank):
        return {**dump, "entries": [{**dump["entries"][-1], "retired": True}]}

    assert blame(verdict(save(tmp_path, edited("2.16-no-dump", timed_out)))) == {2: "unreachable"}


def test_older_gloo_hides_a_timeout_and_the_verdict_says_so(tmp_path):
    found = verdict(
        save(tmp_path, edited("2.13-sleep", each_entry(lambda e: e.update(retired=True))))
    )
    assert found["notes"][0].startswith("rank 2 had not reached #10 of default_pg")


@pytest.mark.parametrize(("case", "culprits"), [("2.13-sleep", ABSENT), ("2.16-no-dump", {})])
def test_a_waiting_rank_whose_entries_are_lost_is_not_blamed(tmp_path, case, culprits):
    found = verdict(
        save(tmp_path, edited(case, lambda d, rank: d if rank else {**d, "entries": []}))
    )
    assert blame(found).items() <= {**culprits, 2: "absent" if culprits else "unreachable"}.items()
    assert found["status"] != "healthy"
