"""Incidents on disk. Those under tests/data/incidents must open in every later release."""

import asyncio
import errno
import json
import os
import shutil

import pytest

from rankwatch import proc
from rankwatch.agent.sinks.incidents import storage
from rankwatch.agent.sources.oom_kills import OomKills
from rankwatch.cli.diagnose import from_files
from rankwatch.dumps import Unusable
from rankwatch.incidents import index
from tests.harness.incidents import RELEASED, diagnose, read


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(RELEASED[0], tmp_path / RELEASED[0].name)


def test_a_released_incident_opens_with_nothing_missing():
    assert RELEASED
    for folder in RELEASED:
        shown = diagnose(folder)
        saved = read(folder, "verdict.json")
        for old, new in zip(saved.pop("culprits"), shown["culprits"], strict=True):
            assert old.items() <= new.items()
        assert saved.items() <= shown.items()
        assert shown["warnings"] == []
        assert len(from_files([folder]).snapshots) == len(list(folder.glob("rank_*")))
        assert index.look_up(str(folder)).entry.summary == shown["summary"]


def test_it_gives_its_culprit_from_whatever_is_left(copy):
    def culprits():
        return [(c.rank, c.cause, c.site) for c in from_files([copy]).verdict.culprits]

    original = culprits()
    (copy / "verdict.json").write_text('{"format": 1, "stat')
    assert culprits() == original
    (copy / "snapshots.json").unlink()
    (copy / "incident.json").unlink()
    assert [found[:2] for found in culprits()] == [found[:2] for found in original]


def test_one_that_was_killed_after_its_manifest_opens(copy):
    for path in copy.iterdir():
        if path.name != "incident.json":
            path.rename(path.with_name(f".{path.name}"))
    assert from_files([copy]).verdict.status == "unknown"


def test_a_later_format_and_a_folder_of_several_are_refused_with_the_fix(copy):
    shutil.copytree(copy, copy.with_name("second"))
    with pytest.raises(Unusable, match=r"several incidents.*name one"):
        from_files([copy.parent])
    (copy / "incident.json").write_text('{"format": 99}')
    with pytest.raises(Unusable, match="upgrade rankwatch"):
        from_files([copy])


def test_a_full_disk_leaves_the_earlier_file_intact(tmp_path, monkeypatch):
    folder = storage.Folder(tmp_path, "llm", "stuck", 1000)
    folder.write("rank_0", b"without frames")

    def full(fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        folder.write("rank_0", b"with frames")
    assert [path.read_bytes() for path in folder.path.iterdir()] == [b"without frames"]


def test_incidents_of_one_second_and_any_run_name_get_their_own_folders(tmp_path):
    for run in ["../../etc", "../../etc", "a/b\n", "ü" * 256]:
        storage.Folder(tmp_path, run, "stuck", 1000)
    assert len(index.listing(tmp_path).found) == len(list(tmp_path.iterdir())) == 4


def test_the_oldest_go_when_the_bytes_run_out(tmp_path):
    folders = []
    for n in range(4):
        folders.append(storage.Folder(tmp_path, "llm", "stuck", 1000))
        manifest = f'{{"format": 1, "id": "", "run": "", "trigger": "stuck", "created": "{n}"}}'
        folders[-1].write("incident.json", manifest.encode().ljust(400))
    storage.prune(folders[-1].path, max_count=10, max_bytes=1000)
    assert set(tmp_path.iterdir()) == {folder.path for folder in folders[2:]}


def test_a_periodic_incident_never_evicts_one_about_a_fault(tmp_path):
    folders = {
        trigger: storage.Folder(tmp_path, "llm", trigger, 1000) for trigger in ("stuck", "periodic")
    }
    for trigger, folder in folders.items():
        manifest = f'{{"format": 1, "id": "", "run": "", "trigger": "{trigger}", "created": ""}}'
        folder.write("incident.json", manifest.encode())
    storage.prune(folders["periodic"].path, max_count=1, max_bytes=1000)
    assert list(tmp_path.iterdir()) == [folders["stuck"].path]


def test_incidents_that_are_asked_for_evict_each_other_before_one_about_a_fault(tmp_path):
    folders = []
    for n, trigger in enumerate(["stuck", "request", "request", "request"]):
        folders.append(storage.Folder(tmp_path, "llm", trigger, 1000))
        manifest = {"format": 1, "id": "", "run": "", "trigger": trigger, "created": str(n)}
        folders[-1].write("incident.json", json.dumps(manifest).encode())
        storage.prune(folders[-1].path, max_count=2, max_bytes=1000)
    assert set(tmp_path.iterdir()) == {folders[0].path, folders[-1].path}


def test_a_kill_is_put_down_to_memory_only_when_the_kernels_count_rises_with_it(monkeypatch):
    now, vmstat = [0.0], [b"pgfault 1\noom_kill 5\n"]
    monkeypatch.setattr(proc, "_read", lambda path: vmstat[0])
    kills = OomKills(lambda: now[0])
    asyncio.run(kills.read())
    assert not kills.just_happened()
    vmstat[0] = b"pgfault 1\noom_kill 6\n"
    assert kills.just_happened()
    asyncio.run(kills.read())
    assert kills.just_happened()
    now[0] = 60
    assert not kills.just_happened()
