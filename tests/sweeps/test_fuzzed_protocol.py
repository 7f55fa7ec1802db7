"""Whatever a worker and its agent tell each other gives a result or a clear error."""

import asyncio
import contextlib
import functools
import json
import pickle
import tempfile
import time
from pathlib import Path

import msgspec
import pytest
from prometheus_client import generate_latest

from rankwatch import runtime
from rankwatch.agent import logs
from rankwatch.agent.evidence import questions, traces
from rankwatch.agent.metrics.exposition import Exposition
from rankwatch.agent.sources.backend_health import BackendHealth
from rankwatch.agent.sources.host import HostEvidence
from rankwatch.agent.sources.poller import Poller
from rankwatch.agent.sources.wait_counters import WaitCounters
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers.journal_reader import JournalReader
from rankwatch.agent.workers.worker import Worker
from rankwatch.diagnosis import engine
from rankwatch.probe import service
from rankwatch.records import RecordError, journal, replies, timeline, trace
from rankwatch.records.dump import read_dump
from rankwatch.records.samples import read_samples
from tests.harness.fuzzing import TOO_DEEP, capped, fuzz, with_odd_bytes, with_odd_values
from tests.harness.probe_socket import connected, next_reply
from tests.harness.simulation import Simulation


def as_json(value):
    return json.dumps(value).encode()


def as_lines(values):
    return b"".join(as_json(value) + b"\n" for value in values)


def a_dump():
    job = Simulation(tp=1, dp=1, pp=2, steps=1)
    job.stops[1] = 2
    job.run()
    dump = job.dump(0, "hook")
    dump["entries"][0]["duration_ms"] = 1.5
    return dump


DUMP = a_dump()
STATUS = {"pg_status": DUMP["pg_status"]}
HELLO = {"event": "hello", "pid": 77, "at": 1.0, "host": "h", "attempt": 0, "ancestors": ["a"]}
GROUP = {"event": "group", "serial": 0, "name": "0", "spans": [[0, 2, 1]], "is_default": True}
GROUP |= {"backends": [{"name": "gloo", "timeout": 600.0, "pg_id": 0}], "since_ns": 0}
IDENTITY = {"event": "identity", "run": "r", "rank": 0, "joined": True, "world_size": 2}
FAREWELL = {"event": "farewell", "at": 2.0, "error": "E", "frames": [["f", "a.py", 1]], "status": 1}
# These are the records of a worker with one collective pending. Journal lines are keyed by event,
# so that they are damaged evenly.
WORKER = {
    "journal": {
        "hello": HELLO,
        "settings": {"event": "settings", "stuck_after": 5.0, "entry_reads": "on", "linger": 1.0},
        "identity": {**IDENTITY, "local_rank": 0, "meeting_since": 1.0, "store": ["h", 1]},
        "torch": {"event": "torch", "version": "2.16", "has_server": True},
        "recorder": {"event": "recorder", "backend": "gloo", "kind": "hook", "on": True},
        "group": GROUP,
        "second": {**GROUP, "serial": 1, "name": "1", "backends": [{"name": "gloo"}]},
    },
    "ending": {"destroyed": {"event": "destroyed", "serial": 1}, "farewell": FAREWELL},
    "phases": {"active": [{"name": "save", "deadline": 5.0}], "ended": 1},
    "header": {"unchanged_for": 9.0, "steps": 4, "stepped_at": 1.0}
    | {"gloo_counts": {"0": 1}, "sources": ["a"]},
    "status": STATUS,
    "samples": [
        0,
        [["", ""], ["train", "a.py"], ["__next__", "torch/utils/data/dataloader.py"]],
        [1.0, 3],
        [[1.0, 0.1, at, at, 0, None, False, [[2, 5, 1, 9], [1, 2]]] for at in range(6)],
    ],
    "dump": DUMP,
    "wait_counter_values": {
        "compile": {"active_count": 1, "total_calls": 2, "total_time_us": 3, "max_time_us": 4}
    },
    "c10d_health_check": {"healthy": True, "unhealthy_backends": ["gloo"]},
    "": ["ping", "wait_counter_values", "c10d_health_check", "fr_trace_json"],
}


class FakeWorker:
    """A worker's files and its two sockets, which serve ``records`` passed through ``damage``."""

    def __init__(self, directory, records, damage):
        self.directory, self.records, self.damage = directory, records, damage

    def write(self, name, file):
        records = self.records.get(name)
        lines = as_lines(
            records.values() if isinstance(records, dict) and name != "phases" else [records]
        )
        with open(self.directory / file, "ab") as opened:
            opened.write(self.damage(name, lines))

    async def probe(self, reader, writer):
        if (await reader.readline()).startswith(b"status"):
            status = as_json(self.records.get("status"))
            samples = self.damage("samples", as_json(self.records.get("samples")))
            parts = {"gloo": self.damage("status", status), runtime.STACK_SAMPLES: samples}
        else:
            parts = {"gloo": self.damage("dump", pickle.dumps(self.records.get("dump")))}
        header = self.records.get("header")
        sizes = {"parts": {name: len(part) for name, part in parts.items()}}
        line = as_lines([sizes | header if isinstance(header, dict) else header])
        writer.write(self.damage("header", line) + b"".join(parts.values()))
        writer.close()

    async def server(self, reader, writer):
        path = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
        name = path.removeprefix("/handler/").partition("?")[0].replace("fr_trace_json", "dump")
        body = self.damage(name, as_json(self.records.get(name)))
        head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body)
        writer.write(self.damage("http", head) + body)
        writer.close()


async def follow(fake):
    """All that an agent does with a worker, once. Returns its metrics."""
    directory = fake.directory
    fake.write("journal", runtime.JOURNAL)
    fake.write("phases", runtime.PHASES)
    try:
        reader = JournalReader(directory)
    except RecordError:
        return b""
    reader.is_alive = lambda: True  # a process cannot see its own lock
    host_sources = Poller([HostEvidence(time.monotonic)], time.monotonic)
    worker = Worker(reader, None, journal.Settings(), host_sources, time.monotonic)

    async def read_trace():
        packed = await traces.take_packed(worker)
        assert pickle.loads(trace.to_pickle(packed))
        timeline.of_collectives({0: timeline.spans(read_dump(trace.to_json(packed)))}, is_live=True)

    polled = map(worker.source, (WaitCounters, BackendHealth))
    sources = [functools.partial(worker.read_source, source) for source in polled]

    async def show():
        worker.poll()
        snapshot = worker.snapshot()
        details = await questions._details(worker)
        assert msgspec.msgpack.encode([snapshot, details, engine.diagnose([snapshot])])
        return generate_latest(Exposition([worker.view()]))

    async with (
        await asyncio.start_unix_server(fake.probe, directory / runtime.PROBE_SOCKET),
        await asyncio.start_unix_server(fake.server, directory / runtime.TORCH_SOCKET),
    ):
        try:
            worker.poll()
            for step in [worker._take_handlers, *sources, read_trace, worker._take_heartbeat]:
                worker.client.probe._hang_up()  # the fake answers once on each connection
                with contextlib.suppress(Unavailable, RecordError):
                    await step()
            metrics = await show()
            fake.write("ending", runtime.JOURNAL)
            await show()
        finally:
            await worker.stop()
            reader.close()
    return metrics


def metrics_of(records, damage=lambda name, data: data):
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        warnings = []
        patch.setattr(logs, "warn_once", lambda message, *_: warnings.append(message))
        with capped():
            metrics = asyncio.run(follow(FakeWorker(Path(directory), records, damage)))
    assert all(message.startswith("cannot read ") for message in warnings), warnings
    return metrics.decode()


def test_the_undamaged_worker_is_read_completely():
    metrics = metrics_of(WORKER)
    assert 'torch_collectives_in_flight{group="1",rank="0",run="r"} 1' in metrics
    assert 'torch_worker_time_seconds_total{activity="input",rank="0",run="r"} 5.4' in metrics
    for name in ["torch_worker_steps_total{", "torch_wait_active{", "torch_worker_phase{"]:
        assert name in metrics


@fuzz(300)
def test_odd_values_from_a_worker(random):
    name = random.choice([*WORKER, "journal", "journal", "samples", "dump", "dump", "dump"])
    metrics_of({**WORKER, name: with_odd_values(WORKER[name], random)})


@fuzz(150)
def test_odd_bytes_from_a_worker(random):
    chosen = random.choice([*WORKER, "http"])
    metrics_of(WORKER, lambda name, data: with_odd_bytes(data, random) if name == chosen else data)


@pytest.mark.parametrize(
    "read",
    [
        replies.read_backend_health,
        replies.read_probe_header,
        replies.read_phases,
        lambda data: replies.read_wait_counters(b'{"a": %b}' % data),
        lambda data: replies.read_threads(b"[%b]" % data),
        read_samples,
        read_dump,
    ],
)
def test_deep_nesting_in_a_field_that_is_skipped(read):
    with pytest.raises(RecordError):
        read(b'{"new": %b}' % TOO_DEEP)


@pytest.mark.parametrize(
    "header",
    [{"parts": {"a": 2**40}}, {"parts": {"a": -1}}, {"replays": -2}, {"steps": 10**400}],
    ids=lambda header: str(header)[:30],
)
def test_impossible_headers(header):
    with pytest.raises(RecordError, match="not a probe reply"):
        replies.read_probe_header(as_json({"parts": {}, **header}))


def test_impossible_events_are_skipped_and_the_next_is_read():
    impossible = [
        {**GROUP, "spans": [[0, 10**12, 1]]},
        {**GROUP, "spans": [[0, 4, 0]]},
        {**GROUP, "spans": [[0, 2, 10**400]]},
        {**GROUP, "spans": [[0, 1_999_999, 1]] * 999},
        {**IDENTITY, "world_size": 10**12},
        {**IDENTITY, "rank": -3},
        {**IDENTITY, "store": ["h", 70_000]},
        {**FAREWELL, "at": 1e308},
        {"event": "settings", "incident_dir": "a\0"},
    ]
    data = as_lines(impossible) + b'{"event": "gpu", "x": %b}\n' % TOO_DEEP + as_lines([HELLO])
    events, rest = journal.read_events(data + bytes(17 << 20))
    assert ([type(event) for event in events], rest) == ([journal.Hello], b"")


# Requests


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    def answer(words):
        if words == ["unwritable"]:
            return {"value": object()}, {}
        if words == ["raise"]:
            raise ValueError("\ud800")
        return {}, {"words": " ".join(words).encode()}

    def serve():
        with contextlib.suppress(OSError, ValueError):  # closed
            served.serve_forever()

    path = str(tmp_path_factory.mktemp("probe") / "socket")
    served = service.Service(path, answer, lambda: None, lambda: 1.0)
    service.start_thread(serve)
    yield path
    served.close()


@fuzz(200)
def test_each_line_gets_one_reply_however_it_is_cut_up(probe, random):
    lines = random.choices([b"status", b"unwritable", b"raise", b"", b"x" * 5000, b"\xff"], k=3)
    data = with_odd_bytes(b"\n".join(lines), random)[:20_000]
    data = data.replace(b"\n", b" ", max(data.count(b"\n") - 20, 0)) + b"\nping\n"
    cut = random.randrange(len(data))
    with connected(probe) as (connection, stream):
        connection.sendall(data[:cut])
        if random.random() < 0.2:
            return  # the next case shows that it survives being left in the middle
        connection.sendall(data[cut:])
        *others, last = (next_reply(stream) for _ in range(data.count(b"\n")))
    assert all(error or parts for error, parts in others)
    assert last == (None, {"words": b"ping"})


def test_a_request_without_end_is_not_kept(probe):
    with connected(probe) as (connection, stream):
        connection.sendall(bytes(4 << 20) + b"\nunwritable\n")
        assert "at most 1024 bytes" in next_reply(stream)[0]
        assert "TypeError" in next_reply(stream)[0]
