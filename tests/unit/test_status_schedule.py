"""A costly status is read rarely, and the rare reads never cause a page."""

import pytest

from rankwatch.agent.recorders.requests import Read
from rankwatch.agent.recorders.status_schedule import StatusSchedule
from rankwatch.agent.workers.steps import Steps
from rankwatch.probe.status_gate import StatusGate
from rankwatch.records.dump import Dump, Entry, Status
from tests.harness.recorders import activity, entry, group, observe, recorder_of, status_of

ORDINARY, HUGE = 2000, 5_000_000


class Rank:
    """A rank that is sampled twice a second, with a heartbeat each second."""

    def __init__(self, size, *, kind="device", threshold=300, server=True):
        self.recorder = recorder_of(kind, pg_id=0, threshold=threshold)
        self.recorder.observe_handlers(self.recorder.handler_names() if server else ())
        self.by_probe, self.by_server, self.entry_reads = [], [], []
        self.now, self.server_answers, self._size = 0, server, size
        self._schedule = StatusSchedule({"b": self.recorder})
        self._schedule.note_thresholds([threshold])
        self._steps = Steps()

    def run(self, seconds, status, *, step_time=None):
        """Returns, for each sample, the time without progress and the oldest operation's age."""
        recorder, schedule, shown = self.recorder, self._schedule, []
        for _ in range(2 * seconds):
            now = self.now = self.now + 0.5
            if now % 1 and schedule.is_due_by_probe(recorder, now):
                self._read(status(now), self.by_probe)
            if now % 1 and step_time:
                steps = int(now / step_time)
                self._steps.observe_count("optimizer", steps * step_time, steps)
                schedule.note_next_step(self._steps.next_due)
            if self.server_answers and schedule.is_due_by_server(recorder, now):
                self._read(status(now), self.by_server)
            if recorder.next_read(now, probe_is_late=False):
                self.entry_reads.append(now)
                recorder.budget.charge(Read.UNFINISHED, 2000, now)
            shown.append((recorder.in_flight.without_progress(now), activity(recorder, now).oldest))
        return shown

    def _read(self, status, reads):
        reads.append(self.now)
        self.recorder.observe_status(dump := status_of(*status), self.now)
        self._schedule.note_read(self.recorder, dump, self._size, by_probe=reads is self.by_probe)


def training(now):
    return int(10 * now) + 1, int(10 * now)


def test_an_ordinary_status_is_read_with_every_heartbeat():
    rank = Rank(ORDINARY)
    rank.run(100, training)
    assert (len(rank.by_probe), rank.by_server) == (100, [])


@pytest.mark.parametrize("kind", ["device", "gloo", "hook"])
def test_a_healthy_rank_never_looks_quiet_between_rare_reads(kind):
    rank = Rank(HUGE, kind=kind, server=kind != "gloo")
    shown = rank.run(600, training)
    assert 20 <= len(rank.by_probe + rank.by_server) <= 26
    assert max(map(max, shown)) <= 1
    assert rank.entry_reads == []


def test_where_the_server_can_read_it_the_probe_does_so_only_once():
    rank = Rank(140_000)
    rank.run(600, training)
    assert len(rank.by_probe) == 1
    assert 600 / 31 <= len(rank.by_server) <= 600 / 23


@pytest.mark.parametrize(("step_time", "late_by"), [(0.1, 4), (10, 17)])
@pytest.mark.parametrize("trains_for", [100, 110, 120])
def test_an_overdue_step_has_the_status_read_at_once(step_time, late_by, trains_for):
    rank = Rank(HUGE)
    rank.run(trains_for, training, step_time=step_time)
    assert len(rank.by_probe + rank.by_server) <= trains_for / 23 + 1
    shown = [min(pair) for pair in rank.run(60, lambda _: training(trains_for))]
    assert 60 - late_by <= shown[-1] <= 61
    first = next(tick for tick, age in enumerate(shown) if age >= 2) / 2
    assert first <= late_by + 4


def test_a_rank_that_rests_after_its_last_step_is_soon_read_rarely_again():
    rank = Rank(HUGE)
    rank.run(100, training, step_time=0.1)
    rank.by_probe.clear(), rank.by_server.clear()
    rank.run(300, lambda _: (5000, 5000))
    assert len(rank.by_probe + rank.by_server) <= 300 / 23 + 6


@pytest.mark.parametrize("threshold", [20, 300, 3600])
@pytest.mark.parametrize("server", ["answers", "hangs", "is absent"])
def test_a_hang_reaches_the_threshold_never_early_and_one_interval_late_at_most(threshold, server):
    rank = Rank(HUGE, threshold=threshold, server=server != "is absent")
    rank.run(100, training)
    rank.server_answers = server == "answers"
    shown = [min(pair) for pair in rank.run(2 * threshold, lambda _: training(100))]
    found_after = next(tick for tick, age in enumerate(shown) if age > threshold) / 2
    assert threshold - 1 <= found_after <= threshold + min(threshold / 10, 30) + 6
    assert all(age <= tick / 2 + 1 for tick, age in enumerate(shown))


def test_the_end_of_a_wait_shows_at_once():
    rank = Rank(HUGE)
    rank.run(100, training)
    assert min(rank.run(200, lambda _: training(101))[-1]) > 160
    assert rank.run(1, training)[-1] == (0, 0)
    assert len(rank.entry_reads) == 1


def test_a_rank_with_nothing_in_flight_is_read_rarely_and_once_by_the_probe():
    rank = Rank(HUGE)
    rank.run(100, training)
    quiet, _ = rank.run(600, lambda _: (5000, 5000))[-1]
    assert 540 <= quiet <= 600
    assert len(rank.by_server) < 30
    assert len(rank.by_probe) == 2


def test_time_runs_on_when_nothing_answers():
    rank = Rank(HUGE)
    rank.run(1, training)
    assert rank.recorder.in_flight.without_progress(100) > 69


def test_a_gil_that_is_taken_between_rare_reads_has_older_gloos_entries_read_once():
    recorder, made = recorder_of("gloo"), []
    recorder.in_flight.status_interval = 30
    for now in range(100):
        if now == 0 or recorder.next_read(now, probe_is_late=now >= 10):
            made.append(now)
            observe(recorder, (1, 1), [entry(0, 0, retired=True)], now)
            recorder.budget.charge(Read.UNFINISHED, 2000, now)
    assert made == [0, 10]


def test_a_group_that_stays_is_named_although_those_that_passed_used_up_their_budget():
    recorder, status = recorder_of("gloo"), {}
    for now in range(1, 66):
        newest = min(now, 60)
        if now == newest:
            recorder.in_flight.observe_groups({str(now): group(now)}, {}, now)
        status[newest] = Status(now, now)
        recorder.observe_status(Dump(status, ()), now)
        if read := recorder.next_read(now, probe_is_late=False):
            observe(recorder, status, [Entry(now, newest, (str(newest), ""), retired=True)], now)
            recorder.budget.charge(read, 2000, now)
    assert activity(recorder, 65, "60").completed == 65


def test_a_gpus_status_waits_for_a_standstill_that_is_not_in_a_groups_first_call():
    gate = StatusGate()
    for now, numbers, opens in [(0, {"0": 7}, True), (9, {"0": 7, "1": 1}, False)]:
        gate.observe(numbers, now)
        assert (gate.is_open(now + 0.1), gate.is_open(now + 5)) == (False, opens)
    for groups, opens in [(1, False), (2, True)]:
        gate.note_read(b'{"last_enqueued_collective": "1"}' * groups)
        assert gate.is_open(16) is opens


@pytest.mark.parametrize("trains_for", [40, 50, 60])
def test_an_agent_sees_a_hang_within_seconds_although_it_reads_the_status_rarely(
    start_job, trains_for
):
    job = start_job(stuck_after=300)
    answer, read_at, steps = job.ranks[0]._probe_reply, [], {}

    def with_steps_and_a_huge_status(request, *words):
        header, parts = answer(request, *words)
        steps.setdefault(job.done, job.loop.now)
        header |= {"steps": job.done, "stepped_at": steps[job.done], "status_sizes": {"gloo": HUGE}}
        if "without:gloo" in words:
            return header, {}
        read_at.append(job.loop.now)
        return header, parts

    job.ranks[0]._probe_reply = with_steps_and_a_huge_status
    job.run_for(trains_for)
    assert len(read_at) <= 4
    job.ranks[3].trains = False
    job.run_for(10)
    assert job.hosts[0].metrics().value("torch_collective_oldest_in_flight_seconds", rank=0) > 5
