"""Logs as people really have them: prefixed, packed, damaged, vast, and beside dumps."""

import bz2
import gzip
import os
import shutil
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.logs import events, search
from tests.harness.site import ROOT
from tests.unit.log_lines import (
    ECC,
    LOST,
    OOM,
    TYPO,
    caught,
    each,
    named,
    prefixed,
    raised,
    run,
    signalled,
    steps,
    timed_out,
    torchrun,
    uncaught,
    verdict,
)
from tests.unit.test_log_verdicts import CASES

GLOO = ROOT / "tests/data/gloo"
CRASH = steps() + raised(0, LOST) + raised(2, ECC) + torchrun({0: 1, 2: 1, 1: -15})
HANG = steps() + each(timed_out, [0, 1, 3]) + signalled(2)
BAD_MEMORY = ({2: "dead"}, "machine", ["gpu-a"])
ABSENT = ({2: "absent"}, "unknown", [])


def save(folder, content, name="job.out"):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    ("case", "culprits", "suspects", "origin"),
    [
        ("sleep", {}, [2], "unknown"),
        ("subgroup-cascade", {}, [2], "unknown"),
        ("early-exit", {}, [2], "unknown"),
        ("size-mismatch", {}, [], "code"),
        ("tee", {2: "dead"}, [], "code"),
        ("all", dict.fromkeys(range(3), "dead"), [], "code"),
        ("full", {2: "dead"}, [], "storage"),
        ("loader", {2: "dead"}, [], "code"),
        ("monitored", {2: "absent"}, [], "unknown"),
        ("segv", {2: "dead"}, [], "unknown"),
        ("restart", {}, [], "unknown"),
    ],
)
def test_recorded_gloo_jobs(case, culprits, suspects, origin):
    """These ran on torch 2.13, and only their paths are changed. The fault is on rank 2, except in
    "all", and in "restart", whose second attempt could not connect."""
    found = verdict(ROOT / f"tests/data/logs/{case}.out")
    assert named(found) == (culprits, origin, [])
    assert [suspect["rank"] for suspect in found["suspects"]] == suspects


FORMS = {
    "srun": lambda text: prefixed(" 0: ", text),
    "mpirun": lambda text: prefixed("[1,0]<stderr>:", text),
    "tee": lambda text: text.replace("[rank", "[default0]:[rank"),
    "a role named rank": lambda text: text.replace("[rank", "[rank7]:[rank"),
    "Ray": lambda text: prefixed("\x1b[36m(Worker pid=41)\x1b[0m ", text),
    "pdsh": lambda text: prefixed("gpu-a: ", text),
    "kubectl": lambda text: prefixed("[pod/job-0/main] 2026-05-02T03:04:05.123456789Z ", text),
    "CRI": lambda text: prefixed("2026-05-02T03:04:05.123456789+02:00 stderr F ", text),
    "an unknown prefix": lambda text: prefixed("<main | 03:04> ", text),
    "colours": lambda text: text.replace("RuntimeError", "\x1b[1;35mRuntimeError\x1b[0m"),
    "bars": lambda text: text.replace("[rank", "\r 4%|█ | 4/99\r 5%|█ | 5/99 [1.2it/s][rank"),
    "CRLF and a BOM": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "invalid UTF-8": lambda text: b"\xff\xc3" + text.encode().replace(b"loss", b"\xe9\x80"),
    "zeros": lambda text: "\0" * 5000 + text,
    "UTF-16": lambda text: text.encode("utf-16"),
    "no last line end": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_logs_form_keeps_its_verdict_and_its_line_numbers(tmp_path, form):
    for text, expected, number in [(CRASH, BAD_MEMORY, 17), (HANG, ABSENT, 21)]:
        found = verdict(path := save(tmp_path, form(text)))
        assert (named(found), found["warnings"]) == (expected, [])
        assert found["evidence"][0].startswith(f"{path}:{number}: ")


@pytest.mark.parametrize(
    ("text", "host"),
    [
        (prefixed("(Worker pid=41, ip=10.1.0.7) ", raised(2, ECC)), "10.1.0.7"),
        (prefixed("node7: ", raised(2, ECC)), "node7"),
        (
            prefixed("1: ", raised(2, ECC)) + "srun: error: n7: task 1: Exited with exit code 1",
            "n7",
        ),
        (prefixed("2: ", uncaught(ECC)) + "srun: error: n7: task 2: Exited with exit code 1", "n7"),
        (prefixed("[default2]:", uncaught(ECC)) + torchrun({2: 1, 0: 1}, "n7"), "n7"),
    ],
    ids=["Ray", "pdsh", "srun with torchrun", "srun alone", "tee"],
)
def test_a_prefix_gives_the_rank_or_the_host(tmp_path, text, host):
    assert named(verdict(save(tmp_path, text))) == ({2: "dead"}, "machine", [host])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_standard_input(pack):
    found = verdict("-", input=pack(CRASH.encode()))
    assert (named(found), found["evidence"][0][:9]) == (BAD_MEMORY, "stdin:17:")


def test_a_pipe_holds_a_log_or_a_dump():
    def through_a_pipe(content):
        source, sink = os.pipe()
        os.write(sink, gzip.compress(content))
        os.close(sink)
        with open(source):
            return verdict(f"/dev/fd/{source}")

    assert named(through_a_pipe(CRASH.encode())) == BAD_MEMORY
    assert through_a_pipe((GLOO / "2.13-sleep/rank_0").read_bytes())["waits"][0]["seq"] == 10


@pytest.mark.parametrize("name", ["output", "job.o81", "slurm-81.out.1", "a/b/stderr"])
def test_names_in_a_folder(tmp_path, name):
    save(tmp_path, CRASH, name)
    save(tmp_path, raised(1, TYPO), "test_it.py")
    assert named(verdict(tmp_path)) == BAD_MEMORY


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive(tmp_path, kind):
    save(tmp_path, CRASH, "job/job.out")
    assert named(verdict(shutil.make_archive(tmp_path / "a", kind, tmp_path / "job"))) == BAD_MEMORY


def test_one_file_for_each_rank(tmp_path):
    save(tmp_path, uncaught(LOST), "rank_0.log")
    save(tmp_path, uncaught(TYPO), "rank_2.log")
    assert named(verdict(tmp_path)) == ({2: "dead"}, "code", [])


def test_only_the_last_attempt_in_a_log_dir_counts(tmp_path):
    save(tmp_path, raised(1, ECC), "run/attempt_9/1/stderr.log")
    save(tmp_path, raised(2, TYPO), "run/attempt_10/2/stderr.log")
    assert named(verdict(tmp_path)) == ({2: "dead"}, "code", [])


def test_the_logs_of_two_jobs_are_not_mixed(tmp_path, capfd):
    save(tmp_path, CRASH, "slurm-81.out")
    save(tmp_path, HANG, "slurm-82.out")
    assert run(tmp_path).exit_code == 2
    assert "are of different jobs" in capfd.readouterr().err


def test_a_packed_log_that_is_cut_short(tmp_path):
    found = verdict(save(tmp_path, gzip.compress((CRASH + steps(2)).encode())[:-9], "job.log.gz"))
    assert named(found) == BAD_MEMORY
    assert "is read only in part" in found["warnings"][0]


def test_secrets_are_hidden_and_control_characters_escaped(tmp_path):
    path = save(tmp_path, raised(2, "ValueError: s3://me:hunter22@bucket \x07\x1b]0;title\x9b"))
    assert verdict(path)["evidence"][0].endswith(r"me:<hidden>@bucket \x07\x1b]0;title\x9b")
    assert "hunter22" not in run(path).stdout + run("--json", path).stdout


# Beside dumps


@pytest.fixture
def dumps(tmp_path):
    return lambda case: shutil.copytree(GLOO / case, tmp_path / "job")


@pytest.mark.parametrize("case", ["2.13-sleep", "2.13-op-mismatch", "2.16-healthy"])
def test_another_runs_log_only_adds_a_note_to_the_dumps_verdict(dumps, case):
    before = verdict(folder := dumps(case))
    save(folder, raised(1, ECC))
    after = verdict(folder)
    assert "rank 1 is dead" in after["notes"].pop()
    assert after == before


def test_a_log_says_why_a_rank_left_no_dump(dumps):
    found = verdict(save(dumps("2.16-no-dump"), CRASH).parent)
    assert named(found) == BAD_MEMORY
    assert found["waits"][0]["awaited"] == "2"


def test_a_log_that_is_named_outweighs_healthy_dumps(tmp_path):
    assert named(verdict(GLOO / "2.16-healthy", save(tmp_path, CRASH))) == BAD_MEMORY


# Size


@pytest.mark.parametrize("filler", ["x", "x\n", "Error ", "\r 5%|"])
def test_the_edges_of_blocks_lose_no_line(tmp_path, monkeypatch, filler):
    monkeypatch.setattr(search, "_BLOCK", 8192)
    for size in range(16_100, 16_400, 41):
        start = (filler * size)[:size]
        found = verdict(save(tmp_path, f"{start} [rank2]: {OOM} {'y ' * 9000}\n"))
        assert named(found) == ({2: "dead"}, "code", []), size
        assert f":{start.count(chr(10)) + 1}: " in found["evidence"][0]


def test_a_flood_of_errors_hides_neither_a_rare_line_nor_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_BLOCK", 8192)
    monkeypatch.setattr(search, "_LINES_PER_NEEDLE", 500)
    flood = caught("ValueError: bad sample") * 2000
    found = verdict(save(tmp_path, flood + signalled(2) + flood + each(timed_out, [0, 1, 3])))
    assert named(found) == ABSENT
    assert "only the first and the last of those were read" in found["warnings"][0]


def test_what_is_kept_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "_MAX_BYTES", 50_000)
    found = verdict(save(tmp_path, "".join(f"[rank{n}]: {TYPO}\n" for n in range(500))))
    assert 20 < len(found["culprits"]) < 100
    assert "only the later ones were kept" in found["warnings"][0]


def test_one_vast_line_is_not_held_in_memory(tmp_path):
    path = save(tmp_path, b"x" * 40_000_000 + b"\n" + CRASH.encode())
    verdict(save(tmp_path, CRASH, "imports.out"))
    tracemalloc.start()
    found = verdict(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert named(found) == BAD_MEMORY
    assert peak < 10_000_000


LINES = sorted({line for text, _ in CASES.values() for line in text.splitlines()})


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(LINES), st.sampled_from([None, None, 60, 150]))))
def test_any_jumble_of_cut_lines_gives_a_verdict_or_a_message(lines):
    text = "\n".join(line[:length] for line, length in lines)
    assert run("-", input=text).exit_code in (1, 2)
