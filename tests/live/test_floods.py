"""Hundreds of slow, abandoned and concurrent requests, at one host of a job on two."""

import contextlib
import http.client
import socket
import threading
from collections import Counter

import msgspec
import psutil
import pytest

from rankwatch.agent.web import admission, connections
from rankwatch.demo.processes import free_port
from rankwatch.records.incident import MANIFEST, Manifest
from tests.harness import needs, training
from tests.harness.client import blame
from tests.harness.site import PUPPET, PYTHON, rank_variables
from tests.harness.waiting import TIMEOUT, becomes, until

TOKEN = {"Authorization": "Bearer sesame"}
COSTLY = [
    *("GET /", "GET /diagnosis", "GET /health", "GET /trace", "GET /stacks?native=1"),
    *("GET /profile?seconds=0.1&rank=1", "GET /store", "GET /sources/held", "GET /doctor"),
    *("GET /incidents", "POST /incidents"),
]
HELD = """
import rankwatch
inside, most = [], 0
def held():
    global most
    inside.append(1)
    most = max(most, len(inside))
    time.sleep(0.05)
    return inside.pop()
rankwatch.register_source("held", held)
"""


def send(site, text):
    """Connect a client that sends this text and reads nothing."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(TIMEOUT)
    client.connect(("127.0.0.1", int(site.address.rpartition(":")[2])))
    with contextlib.suppress(ConnectionError):
        client.sendall(text.encode())
    return client


def request(line):
    return f"{line} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sesame\r\n\r\n"


@contextlib.contextmanager
def flood(site, lines, each, headers=None):
    """Counts the replies by status, and by whether they say when to try again."""
    seen, over = Counter(), threading.Event()

    def ask(method, path):
        while not over.is_set():
            with contextlib.suppress(OSError, http.client.HTTPException):
                reply = site.get(path, headers, method)
                seen[reply.status, "Retry-After" in reply.headers] += 1
            over.wait(0.3)

    threads = [threading.Thread(target=ask, args=line.split()) for line in lines * each]
    for thread in threads:
        thread.start()
    try:
        yield seen
    finally:
        over.set()
        for thread in threads:
            thread.join()


@pytest.mark.slow
def test_a_flooded_host_still_answers_and_is_not_blamed(site, other_site):
    needs.torch_at_least(2, 10)
    (site.directory / "token").write_text("sesame")
    port, flags = free_port(), ["--run=llm", f"--token-file={site.directory / 'token'}"]
    jobs = [
        host.run(
            [PYTHON, PUPPET],
            *flags,
            "--stuck-after=3s",
            "--linger=0",
            env=rank_variables(rank, 2, port),
        )
        for rank, host in enumerate([other_site, site])
    ]
    ranks = training.begin(other_site.ranks(1) + site.ranks(1))
    ranks[1].do(HELD)
    for host in (site, other_site):
        until(lambda host=host: len(host.get("/health", TOKEN).json()["workers"]) == 2)
    agent = psutil.Process(site.agent_pid())
    descriptors, memory = agent.num_fds(), agent.memory_info().rss

    with flood(site, ["GET /", "GET /health", "GET /stacks"], 60) as seen:
        until(lambda: seen[200, False] > 100 and seen[401, False] > 100)
        for path in ("/health", "/diagnosis", "/stacks", "/"):
            assert site.get(path, TOKEN).status == 200

    with contextlib.ExitStack() as held:
        for text in ["", "GET /trace HTTP/1.1\r\nHost: loc", request("GET /trace")] * 250:
            held.enter_context(send(site, text))
        for line in COSTLY * 20:
            send(site, request(line)).close()
        assert site.get("/metrics").status == 200
        assert agent.num_fds() < descriptors + connections.MAX_CONNECTIONS + 64
        with flood(site, COSTLY, 25, TOKEN) as seen:
            until(lambda: seen[429, True] > 100 and seen[200, False] > 20)
            ranks[1].begin("dist.barrier()")
            becomes(lambda: blame(other_site.verdict(TOKEN)), {0: "absent"})
            for _ in range(5):
                assert other_site.get("/health", TOKEN).json()["no_data"] == []
                assert site.get("/-/healthy").status == 200
                assert site.metrics().states().keys() == {1}
            exported = until(
                lambda: (
                    other_site.metrics().select("torch_job_culprit_info")
                    + site.metrics().select("torch_job_culprit_info")
                )
            )
            assert {(s.labels["rank"], s.labels["cause"]) for s in exported} == {("0", "absent")}
            assert agent.memory_info().rss < memory + (100 << 20)
        assert not seen[429, False] + seen[500, False]

    ranks[0].do("dist.barrier()")
    ranks[1].finish()
    until(lambda: site.get("/sources/held", TOKEN).status == 200)
    assert ranks[1].do("result = most") == 1
    until(lambda: agent.num_fds() < descriptors + 10)
    assert "Traceback" not in site.agent_log()
    assert training.outcome(ranks, *jobs) == training.baseline(2)


def test_clients_that_never_read_or_never_finish_hold_little(site):
    folder = site.incidents / "20260101T000000Z-llm-request-abcdef"
    folder.mkdir(parents=True)
    (folder / "rank_0").write_bytes(bytes(30 << 20))
    site.agent()
    agent = psutil.Process(site.agent_pid())
    memory = agent.memory_info().rss
    with contextlib.ExitStack() as held:
        for path in (folder.name, f"{folder.name}/rank_0"):
            for _ in range(100):
                held.enter_context(send(site, request(f"GET /incidents/{path}")))
            assert site.get(f"/incidents/{path}").status == 429
        endless = "GET / HTTP/1.1\r\n" + f"Filler: {'x' * 8000}\r\n" * 100
        for client in [held.enter_context(send(site, endless)) for _ in range(100)]:
            with contextlib.suppress(ConnectionError):
                assert client.recv(1) == b""
        assert b" 400 " in held.enter_context(send(site, "GET / HTTP/1.1\r\n\0\r\n\r\n")).recv(99)
        assert site.get("/incidents").status == site.get("/metrics").status == 200
        assert agent.memory_info().rss < memory + (60 << 20)
    until(lambda: len(site.get(f"/incidents/{folder.name}/rank_0").body) == 30 << 20)
    assert "Traceback" not in site.started[0].output


@pytest.mark.parametrize("read", [0.01, 0.2, 1.0])
def test_back_to_back_reads_get_a_quarter_of_the_time(read):
    throttle, now, reading, first_wait = admission.ReadThrottle(burst=3), 0.0, 0.0, None
    while now < 1000:
        if throttle.left(now) and first_wait is None:
            first_wait = now
        began = now + throttle.left(now)
        now, reading = began + read, reading + read
        for _ in range(admission.AT_ONCE):  # they overlap, and so share the read
            throttle.count(began, now, at_most=1.0)
    assert first_wait >= 3
    assert reading / now == pytest.approx(0.25, abs=0.01)


def test_long_replies_that_nobody_reads_do_not_pile_up(site):
    folder = site.incidents / "20260101T000000Z-llm-request-abcdef"
    folder.mkdir(parents=True)
    manifest = Manifest(1, folder.name, "llm", "request", "2026", summary="x" * (10 << 20))
    (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))
    site.agent()
    agent = psutil.Process(site.agent_pid())
    memory = agent.memory_info().rss
    with contextlib.ExitStack() as held:
        for _ in range(40):
            status = held.enter_context(send(site, request("GET /incidents"))).recv(12)[-3:]
            assert status in (b"200", b"429")
        assert agent.memory_info().rss < memory + (150 << 20)
        until(
            lambda: (
                (reply := site.get("/incidents")).status == 200 and manifest.summary in reply.text
            )
        )
