"""One rank's recorder, fed with dumps on a clock that the test holds."""

from rankwatch.agent.recorders.base import ReadPolicy
from rankwatch.agent.recorders.recorder_set import KINDS
from rankwatch.agent.recorders.requests import Read, Request
from rankwatch.records.dump import Config, Dump, Entry, Status
from rankwatch.records.journal import Backend, Group

SECOND = 10**9


def group(number, pg_id=None):
    return Group(number, str(number), ((0, 2, 1),), (Backend("b", 600, pg_id),))


def recorder_of(kind, pg_id=None, threshold=300):
    recorder = KINDS[kind]("b", 0)
    recorder.policy = ReadPolicy(threshold)
    recorder.in_flight.observe_groups({"0": group(0, pg_id)}, {}, 0)
    return recorder


def entry(record, seq, at=0, **more):
    return Entry(record, 0, ("0", "default_pg"), at * SECOND, seq, **more)


def status_of(*counts):
    return Dump({0: Status(*counts)}, ())


def observe(recorder, status, entries, now, wall=None):
    """``status`` is a dict by pg_id, or else the enqueued and completed counts of group 0."""
    status = status if isinstance(status, dict) else {0: Status(*status)}
    # Older Gloo's dumps are known by their one group without a name.
    config = {"": Config("", ())} if isinstance(recorder, KINDS["gloo"]) else {}
    dump, wall_ns = Dump(status, tuple(entries), config), (now if wall is None else wall) * SECOND
    recorder.observe_entries(dump, Request("b", Read.EVERYTHING), now, wall_ns)


def activity(recorder, now, name="0"):
    return recorder.in_flight.activity(name, now, recorder.in_flight.progress_at)
