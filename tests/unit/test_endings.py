import pytest

from rankwatch.agent.metrics.scrapers import Scraper, Scrapers
from rankwatch.agent.workers.endings import Ending, judge
from rankwatch.records.journal import Shutdown


def sudden_death(at, status, **more):
    return Ending(at=at, gone_at=at, status=status, **more)


def python_exit(at, status, error=None, lost_peer=False, **more):
    shutdown = Shutdown(error, lost_peer, at=at)
    return Ending(at=at, gone_at=at + 0.5, status=status, shutdown=shutdown, **more)


def lost_peer(at, **more):
    return python_exit(at, 1, "RuntimeError", lost_peer=True, **more)


SEEN_FIRST = {"launcher_gave_up": True, "launcher_saw_it_first": True}
CASES = {
    "a clean end": ([python_exit(10, 0), python_exit(90, 0)], [None, None]),
    "a kill that is noticed after its victim's error": (
        [lost_peer(10), sudden_death(10.2, -9), sudden_death(10.7, -15)],
        ["aborted", "dead", None],
    ),
    "a stray SIGTERM that is noticed after the launcher has stopped its victim": (
        [
            python_exit(10, -15, "RuntimeError", lost_peer=True, launcher_gave_up=True),
            sudden_death(10.6, -15, launcher_gave_up=True),
        ],
        ["aborted", "dead"],
    ),
    "a signal to torchrun, with the statuses missed": (
        [
            sudden_death(10, None, signalled_at=11, launcher_status=1),
            lost_peer(10.1, signalled_at=11),
        ],
        [None, None],
    ),
    "a kill, and a signal to torchrun while it clears up": (
        [sudden_death(10, -9, signalled_at=30), sudden_death(29, -15, signalled_at=30)],
        ["dead", None],
    ),
    "a kill that is noticed just after the launcher's stop of another rank": (
        [
            sudden_death(10, -15, launcher_gave_up=True),
            sudden_death(10.01, -9, launcher_gave_up=True),
        ],
        [None, "dead"],
    ),
    "a timeout, then the launcher clears up": (
        [lost_peer(10), sudden_death(10.6, -15)],
        ["aborted", None],
    ),
    "an exception, then the launcher clears up": (
        [python_exit(10, 1, "ValueError"), sudden_death(10.55, -15)],
        ["dead", None],
    ),
    "an exception whose `finally` lets its peers fail first": (
        [lost_peer(10), python_exit(10.02, 1, "ValueError")],
        ["aborted", "dead"],
    ),
    "an early exit": ([python_exit(10, 0), lost_peer(11)], ["dead", "aborted"]),
    "an exit long before a timeout": ([python_exit(10, 0), lost_peer(600)], [None, "aborted"]),
    "a cancellation that one rank notices first": (
        [sudden_death(10, -15), lost_peer(10.01)],
        [None, None],
    ),
    "a stray SIGTERM": (
        [
            sudden_death(10, -15, launcher_gave_up=True),
            sudden_death(10.2, -15, launcher_gave_up=True),
        ],
        ["dead", None],
    ),
    "a stray SIGTERM that is noticed after the launcher's own": (
        [sudden_death(10, -15, launcher_gave_up=True), sudden_death(10.01, -15, **SEEN_FIRST)],
        [None, "dead"],
    ),
    "a stray SIGTERM that is noticed after its victim has gone": (
        [lost_peer(10, launcher_gave_up=True), sudden_death(13, -15, **SEEN_FIRST)],
        ["aborted", "dead"],
    ),
    "a kill that is noticed seconds after its victim's error": (
        [lost_peer(10, launcher_gave_up=True), sudden_death(13, -9, **SEEN_FIRST)],
        ["aborted", "dead"],
    ),
    "a kill that is noticed after an end whose status was missed": (
        [sudden_death(10, None, launcher_status=1), sudden_death(10.01, -9, **SEEN_FIRST)],
        ["aborted", "dead"],
    ),
    "an exception whose victim is aborted, and gone, before it": (
        [
            python_exit(10, 1, "ValueError", launcher_gave_up=True),
            sudden_death(11.5, -6, **SEEN_FIRST),
        ],
        ["dead", "aborted"],
    ),
    "a kill after the grace period of a cancellation": (
        [sudden_death(40, -9, stop_requested_at=10)],
        [None],
    ),
    "a timeout that mp.spawn caught": ([python_exit(10, 1, was_stuck=True)], ["aborted"]),
    "NCCL's watchdog": ([sudden_death(10, -6, was_stuck=True)], ["aborted"]),
    "an end that nothing explains": ([sudden_death(10, None)], ["vanished"]),
    "the same, after leaving its groups": ([sudden_death(10, None, left_groups=True)], [None]),
}


@pytest.mark.parametrize(("endings", "reasons"), CASES.values(), ids=CASES)
def test_who_failed(endings, reasons):
    assert judge(endings) == reasons
    assert judge(endings[::-1]) == reasons[::-1]


def test_each_prometheus_of_a_pair_must_see_an_ending_and_curl_does_not_count():
    scrapers = Scrapers()
    first, second = Scraper("a", "Prometheus", True), Scraper("b", "Prometheus", True)

    def served():
        return scrapers.have_seen("llm", 0, since=10, times=1, now=20, periodic_only=False)

    assert served()
    scrapers.record(first, 5)
    scrapers.record(second, 6)
    scrapers.record(Scraper("c", "curl", False), 11)
    scrapers.record(first, 12)
    assert not served()
    scrapers.record(second, 13)
    assert served()
