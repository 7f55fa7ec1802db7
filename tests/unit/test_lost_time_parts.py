"""How pauses and shares are counted, and the file that keeps the totals."""

import os
import random
import time
from types import SimpleNamespace

import pytest

from rankwatch.agent.lost_time.counting import Count
from rankwatch.agent.lost_time.pauses import KnownPauses, Pause, RankPauses
from rankwatch.agent.lost_time.storage import KEPT_FOR, TotalsFile
from rankwatch.agent.lost_time.totals import Totals
from rankwatch.catalogue import Loss, ThreadActivity

SINCE = "2026-01-01T00:00:00Z"
TOTALS = Totals(SINCE, 100.0, {Loss.HANG: 30.0})


@pytest.mark.parametrize("share", [0.05, 0.5, 1.0])
def test_input_that_ranks_share_is_not_inflated_by_those_that_are_sampled_there_by_chance(share):
    chance, known, counted = random.Random(0), KnownPauses(), 0.0
    ranks = [(RankPauses(), dict.fromkeys(ThreadActivity, 0.0)) for _ in range(8)]
    for now in range(1, 600):
        for rank, (pauses, spent) in enumerate(ranks):
            for _ in range(4):
                is_loading = chance.random() < share
                spent[ThreadActivity.INPUT if is_loading else ThreadActivity.OTHER] += 0.25
            found = pauses.follow(spent, now, is_still=False, is_typical=rank == 0)
            counted += sum(added.seconds for one in found if (added := known.add(one)))
    assert counted == pytest.approx(ranks[0][1][ThreadActivity.INPUT], rel=0.02)


def test_a_checkpoint_that_a_host_reports_minutes_late_is_still_known():
    known, saved = KnownPauses(), Pause(Loss.CHECKPOINT, 0, 10, 9)
    assert known.add(saved) == saved
    assert all(known.add(Pause(Loss.INPUT, now, now + 1, 0.3)) for now in range(10, 600))
    assert known.add(saved) is None


def train(count, until, **shares):
    attempt = SimpleNamespace(began=0, training_since=0, progress_at=until, ended_at=None)
    attempt.is_clean = False
    count.advance(attempt, 2, until, is_hung=False, shares={Loss(k): v for k, v in shares.items()})
    return count.totals(until)


def test_a_straggler_costs_its_share_of_training_and_nothing_of_a_checkpoint():
    count = Count(Totals(SINCE), 0)
    train(count, 60, straggler=0.2, uneven=0.1)
    count.add(Pause(Loss.CHECKPOINT, 20, 60, 40))
    lost = train(count, 140, straggler=0.2, uneven=0.1).lost
    assert lost == pytest.approx({Loss.STRAGGLER: 40, Loss.UNEVEN: 20, Loss.CHECKPOINT: 80})


def test_no_more_is_lost_than_has_passed():
    count = Count(Totals(SINCE), 0)
    count.add(Pause(Loss.INPUT, 0, 10, 9))
    train(count, 10, straggler=0.9, uneven=0.9)
    count.add(Pause(Loss.CHECKPOINT, 0, 10, 500))
    totals = train(count, 11)
    assert sum(totals.lost.values()) == totals.counted == 22


@pytest.fixture
def file(tmp_path):
    saved = TotalsFile(tmp_path, "../llm/\udcff", tmp_path)
    saved.write(TOTALS, time.time())
    assert saved.read()[0] == TOTALS
    (saved.path,) = tmp_path.glob("*/*")
    return saved


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:40],
        lambda data: b"\xff" * 100_000,
        lambda data: data.replace(b"30.0", b"300"),
        lambda data: data.replace(b"30.0", b"-3"),
        lambda data: data.replace(b"Z", b"Z\\n"),
    ],
)
def test_a_damaged_file_is_ignored_and_written_again(file, damage):
    file.path.write_bytes(damage(file.path.read_bytes()))
    assert file.read() is None
    file.write(TOTALS, time.time())
    assert file.read()[0] == TOTALS


def test_a_link_or_a_pipe_in_its_place_is_neither_followed_nor_waited_for(file, tmp_path):
    target = file.path.rename(tmp_path / "target")
    for replace in (lambda: file.path.symlink_to(target), lambda: os.mkfifo(file.path)):
        replace()
        assert file.read() is None
        with pytest.raises(OSError, match=r"symbolic links|No such device"):
            file.write(TOTALS, time.time())
        file.path.unlink()


def test_a_folder_that_another_user_has_made_is_not_used(file, monkeypatch):
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    assert file.read() is None
    with pytest.raises(PermissionError):
        file.write(TOTALS, time.time())


def test_a_job_of_the_same_name_with_other_incidents_has_its_own_totals(file, tmp_path):
    assert TotalsFile(tmp_path, "../llm/\udcff", tmp_path / "other").read() is None


def test_a_run_is_forgotten_after_a_week(file, tmp_path):
    then, recent = time.time() - KEPT_FOR - 60, TotalsFile(tmp_path, "recent", tmp_path)
    file.write(TOTALS, then)
    os.utime(file.path, (then, then))
    assert file.read() is None
    recent.write(TOTALS, time.time())
    recent.remove_old()
    assert recent.read()
    assert not file.path.exists()
