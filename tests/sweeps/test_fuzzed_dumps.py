"""Any file gives a verdict or a clear error, within the limits on time and memory."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import os
import pickle
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rankwatch.cli import diagnose
from rankwatch.cli.app import app
from rankwatch.diagnosis import engine
from rankwatch.dumps import Unusable, limits, reading, sources, unpacking
from rankwatch.records import RecordError, timeline
from rankwatch.records.dump import read_dump
from rankwatch.records.snapshot import Snapshot
from rankwatch.records.tracks import reduce
from tests.harness.fuzzing import TOO_DEEP, capped, fuzz, with_odd_bytes, with_odd_values
from tests.harness.simulation import RECORDERS, Simulation
from tests.harness.site import ROOT

HANG = ROOT / "tests/data/gloo/2.13-sleep"
INCIDENT = min((ROOT / "tests/data/incidents").glob("*/*"))
FILES = {path.name: path.read_bytes() for path in sorted(HANG.iterdir())}


def simulated(recorder):
    job = Simulation(tp=2, dp=1, pp=2, steps=1)
    job.stops[2] = 3
    job.run()
    return [job.dump(rank, recorder, ahead=3) for rank in range(job.size)]


def recorded(case):
    dumps = [pickle.loads(path.read_bytes()) for path in sorted((HANG.parent / case).iterdir())]
    return [{**dump, "entries": dump["entries"][-4:]} for dump in dumps]


JOBS = [*map(simulated, RECORDERS), *map(recorded, ["2.16-p2p-recv", "2.13-op-mismatch"])]


def as_json(value):
    return json.dumps(value).encode()


def tar_of(files, mode="w", **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, **options) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def zip_of(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return buffer.getvalue()


def saved(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def show(finding):
    text = diagnose.as_text(finding, with_tables=True)
    assert diagnose.printable(text.replace("\n", "")) == text.replace("\n", "")
    assert json.loads(diagnose.as_json(finding, with_tables=True))["tables"].keys() >= {"calls"}


def analyse(files):
    """All that the commands do with a job's files, without their child processes."""
    snapshots, spans = [], {}
    for rank, data in enumerate(files):
        try:
            dump = read_dump(data)
        except RecordError:
            continue
        found = reduce(dump)
        snapshots.append(Snapshot(rank, found.tracks, found.last_call, blind=found.is_cut))
        spans[rank] = timeline.spans(dump)
    show(diagnose.Finding(engine.diagnose(snapshots), snapshots))
    assert "traceEvents" in json.loads(timeline.of_collectives(spans, is_live=False))


def run_commands(files, random):
    with tempfile.TemporaryDirectory() as name:
        folder = saved(Path(name), files)
        command = random.choice(
            [["diagnose", "--tables", "--json"], ["diagnose", "--tables"]] * 2
            + [["timeline", "--out", folder / ".out"]]
        )
        result = CliRunner().invoke(app, [*map(str, command), name], catch_exceptions=False)
    assert result.exit_code in (0, 1, 2)
    assert bool(result.stdout) == (result.exit_code != 2)


@fuzz(400)
def test_odd_values_in_dumps(random):
    job = with_odd_values(random.choice(JOBS), random)
    with capped():
        analyse(map(random.choice([pickle.dumps, as_json]), job if type(job) is list else [job]))


@fuzz(300)
def test_odd_bytes_in_dumps(random):
    encode = random.choice([as_json, pickle.dumps, lambda dump: pickle.dumps(dump, protocol=2)])
    with capped():
        analyse(with_odd_bytes(encode(dump), random) for dump in random.choice(JOBS))


@fuzz(15)
def test_odd_files_under_odd_names(random):
    names = random.choices(["rank_{}", "rank_{}", "h7_{}_9", "{}" + "9" * 30, "\udcff\n_{}"], k=4)
    files = {}
    for rank, dump in enumerate(random.choice(JOBS)):
        data = pickle.dumps(with_odd_values(dump, random), protocol=random.randrange(6))
        data = random.choice([bytes, bytes, gzip.compress, bz2.compress, lzma.compress])(data)
        files[names[rank].format(rank)] = with_odd_bytes(data, random) if rank == 1 else data
    run_commands(files, random)


SMALL = {f"d/{'x' * 60 * rank}rank_{rank}": pickle.dumps(d) for rank, d in enumerate(JOBS[0])}
ARCHIVES = [
    *(("a.tar", tar_of(SMALL, mode)) for mode in ("w", "w:gz", "w:bz2", "w:xz")),
    ("a.tar", tar_of(SMALL, format=tarfile.GNU_FORMAT)),
    *(("a.zip", zip_of(SMALL, method)) for method in (0, 8, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)),
]


@fuzz(300)
def test_odd_bytes_in_archives(random):
    name, data = random.choice(ARCHIVES)
    with tempfile.TemporaryDirectory() as folder, capped():
        found = list(sources.find([saved(Path(folder), {name: with_odd_bytes(data, random)})]))
        for source in found:
            with contextlib.suppress(RecordError):
                assert source.read()


@fuzz(150)
def test_odd_incidents(random):
    names = ["incident.json", "verdict.json", "snapshots.json", "snapshots.json"]
    name = random.choice(names)
    data = as_json(with_odd_values(json.loads((INCIDENT / name).read_bytes()), random))
    with tempfile.TemporaryDirectory() as folder:
        saved(Path(folder), {name: with_odd_bytes(data, random) if random.random() < 0.1 else data})
        try:
            show(diagnose.from_files([Path(folder)]))
        except Unusable as error:
            assert "upgrade rankwatch" in str(error)  # noqa: PT017


# What fuzzing found, and what it would not stumble on


def doubled(times):
    value = ["x"]
    for _ in range(times):
        value = [value, value]
    return value


def entries(count, **fields):
    return {"entries": [{"profiling_name": "nccl:all_reduce", **fields}] * count}


LARGE_GROUP = {"ranks": str([*range(30_000)])}
TUPLE_OF_TWO_LIKE_ITSELF = b"q\x00h\x00\x86"


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"\x80\x02]r\xff\xff\xff\x7f.", "more than plain data"),
        (b"\x80\x04\x8e\xff\xff\xff\xff\xff\x00\x00\x00.", "more than plain data"),
        (b"\x80\x02X\xff\xff\xff\x7fab.", "cut short|damaged"),
        (b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.", "unhashable"),
        (b"\x80\x02})" + TUPLE_OF_TWO_LIKE_ITSELF * 99 + b"Ns.", "unhashable"),
        (b"\x80\x02]q\x00h\x00a.", "nested more than|repeats its own parts"),
        (pickle.dumps({"entries": [], "x": doubled(60)}), "repeats its own parts"),
        (pickle.dumps(entries(999, input_sizes=[[1] * 99] * 999)), "repeats its own parts"),
        (pickle.dumps(entries(9999, thread_name="x" * 99_999)), "repeats its own parts"),
        (pickle.dumps(entries(1, profiling_name="\ud800")), "can't decode"),
        (as_json(entries(1, time_created_ns=10**400)), "time_created_ns"),
        (as_json(entries(1, input_sizes=[[2**62] * 9999])), "input_sizes"),
        (as_json(entries(1, input_sizes=[[2**62] * 20])), "more elements than torch can count"),
        (as_json(entries(1, input_dtypes=["Float" + "9" * 400])), "input_dtypes"),
        (as_json(entries(1, profiling_name="send 0" + " " * 99_999)), "profiling_name"),
        (as_json({"pg_config": {"0": {"ranks": "[0, 2000000]"}}}), "rank outside"),
        (
            pickle.dumps({"pg_config": dict.fromkeys(map(str, range(999)), LARGE_GROUP)}),
            "members in all|repeats its own parts",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bombs_are_refused_even_without_a_child_process_to_contain_them(data, why):
    with limits.memory(200 << 20), capped(), pytest.raises(RecordError, match=why):
        read_dump(data)


def test_two_different_calls_under_one_number_on_one_rank_are_no_mismatch():
    ring = [entries(1, collective_seq_id=1, input_sizes=[[n]])["entries"][0] for n in (4, 8)]
    tracks = reduce(read_dump(as_json({"entries": ring}))).tracks
    ahead = reduce(read_dump(as_json({"entries": ring[:1]}))).tracks
    assert not engine.diagnose([Snapshot(0, tracks), Snapshot(1, ahead)]).culprits


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_both_ways_of_unpickling_agree(protocol):
    dump = pickle.loads(FILES["rank_0"])
    data = pickle.dumps({**dump, "entries": dump["entries"] * 99, "x": "é" * 70_000}, protocol)
    assert reduce(read_dump(data)) == reduce(read_dump(data, is_confined=True))


def tar_header(name, size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


ZEROS = bytes(8 << 20)
BZIPPED = bz2.compress(ZEROS)


@pytest.mark.parametrize(
    ("name", "data", "why"),
    [
        ("rank_9", BZIPPED * 30, "over 1000 times its size"),
        ("a.tar", tar_header("././@LongLink", 2**40, tarfile.GNUTYPE_LONGNAME), "a header claims"),
        ("a.tar", tar_header("x", 2**62, tarfile.XHDTYPE), "a header claims"),
        ("a.tar", tar_header("a", 0) + tar_header("b.log", -512), "damaged"),
        ("a.tar", tar_header("././@LongLink", 0, tarfile.GNUTYPE_LONGNAME) * 2000, "damaged"),
        ("a.tbz", bz2.compress(tar_header("a.log", 2**40)) + BZIPPED * 999, "over 1000 times"),
        ("a.tgz", tar_of({f"{n}.bz2": BZIPPED for n in range(99)}, "w:gz"), "over 1000 times"),
        ("a.zip", zip_of({"rank_9": b"x"})[:-30], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_archive_bombs(tmp_path, name, data, why):
    saved(tmp_path, {name: data})
    with capped(), pytest.raises(RecordError, match=why):
        list(sources.find([tmp_path]))[-1].read()


def test_a_zip_member_that_unpacks_all_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "_WORKING_MEMORY", 1 << 20)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("rank_0", ZEROS * 12)
    with pytest.raises(RecordError, match="far more memory to unpack"):
        next(sources.find([tmp_path])).read()


def test_what_an_archive_holds_besides_files_counts_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_FILES", 10)
    saved(tmp_path, {"a.tar": tar_header("d", 0, tarfile.DIRTYPE) * 11})
    with pytest.raises(Unusable, match="over 10 files"):
        diagnose.from_files([tmp_path])


def test_many_slow_files_end_the_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_BASE_SECONDS", 0.05)
    monkeypatch.setattr(reading, "_SPARE_SECONDS", 0.2)
    slow = b"\x80\x02})" + TUPLE_OF_TWO_LIKE_ITSELF * 99 + b"Ns."
    with pytest.raises(Unusable, match=r"too many files, such as .*rank_"):
        diagnose.from_files([saved(tmp_path, {f"rank_{n}": slow for n in range(99)})])


def test_a_file_whose_records_outgrow_it_is_left_out(tmp_path):
    dump = entries(1, input_dtypes=["x" * 64] * 99_999)
    found = diagnose.from_files([saved(tmp_path, {**FILES, "rank_1": pickle.dumps(dump)})])
    assert "repeats its own parts" in found.warnings[0]


@pytest.mark.parametrize(
    ("limit", "value", "of"), [("_BASE_BYTES", 100 << 20, "memory"), ("_BASE_SECONDS", 0.1, "time")]
)
def test_a_few_bytes_that_claim_a_vast_job(tmp_path, monkeypatch, limit, value, of):
    monkeypatch.setattr(limits, limit, value)
    tracks = {str(n): {"spans": [[n, 1_999_999, 1]]} for n in range(999)}
    saved(tmp_path, {"snapshots.json": as_json([{"rank": 0, "tracks": tracks}])})
    with pytest.raises(Unusable, match=f"the diagnosis takes far more {of}"):
        diagnose.from_files([tmp_path])


@pytest.mark.parametrize(
    "snapshot",
    [
        {"rank": -1},
        {"rank": 0, "world_size": 10**12},
        {"rank": 0, "tracks": {"0": {"spans": [[0, 4, 0]]}}},
        {"rank": 0, "tracks": {"0": {"spans": [[0, 10**30, 1]]}}},
        {"rank": 0, "tracks": {"0": {"finished": [1], "finished_calls": [5]}}},
        b'{"rank": 0, "x": ' + TOO_DEEP + b"}",
    ],
    ids=lambda value: str(value)[:60],
)
def test_impossible_snapshots_are_left_out_and_the_traces_decide(tmp_path, snapshot):
    folder = shutil.copytree(INCIDENT, tmp_path / "incident")
    (folder / "verdict.json").unlink()
    data = snapshot if isinstance(snapshot, bytes) else as_json(snapshot)
    found = diagnose.from_files([saved(folder, {"snapshots.json": b"[" + data + b"]"})])
    assert "snapshots.json is left out" in found.warnings[0]
    assert found.verdict.culprits


def test_names_that_are_not_text_and_folders_that_are_odd(tmp_path):
    saved(tmp_path, {f"\udcff_{name}": data for name, data in FILES.items()} | {"\udcfe": b"?"})
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "self").symlink_to(tmp_path / "self")
    os.mkfifo(tmp_path / "rank_7")
    shown = json.loads(diagnose.as_json(diagnose.from_files([tmp_path]), with_tables=False))
    assert [culprit["rank"] for culprit in shown["culprits"]] == [2]
    assert len(shown["warnings"]) == 1
    with pytest.raises(Unusable, match="does not exist"):
        diagnose.from_files([tmp_path / ("x" * 300)])
