"""What an agent holds on to. Its host runs in this process, where the objects can be counted."""

import asyncio
import gc
import pickle
import signal
import threading
import weakref

import pytest

from rankwatch import options, runtime
from rankwatch.agent.evidence import traces
from rankwatch.agent.host import Host
from rankwatch.agent.recorders import requests
from rankwatch.agent.scheduling import Clock
from rankwatch.records import trace
from rankwatch.records.dump import read_dump
from rankwatch.records.journal import Settings
from tests.harness import needs
from tests.harness.site import PUPPET, together, torchrun
from tests.harness.waiting import TIMEOUT, becomes

OPTIONS = "--run=llm", "--no-spawn-agent", "--linger=1s"
FILL_THE_RING = """
alone = dist.new_subgroups(1)[0]
for _ in range(2000):
    dist.all_reduce(torch.ones(4), group=alone)
"""


@pytest.fixture
def on_loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    gc.disable()  # in an agent, automatic collections of old objects are rare
    yield lambda work: asyncio.run_coroutine_threadsafe(work, loop).result(TIMEOUT)
    gc.enable()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def host(site, on_loop):
    async def start():
        agent_dir = runtime.open_agent_dir(options.resolve({}, site.env)[0])
        made = Host(agent_dir, Settings(), Clock())
        return made, asyncio.create_task(made.follow(until_empty=False))

    async def stop():
        following.cancel()
        await made.close()

    made, following = on_loop(start())
    yield made
    on_loop(stop())


def workers_of(host, ranks):
    """Returns weak references to the workers, once the host can read them all."""

    def readable():
        found = list(host.runs.get("llm", {}).values())
        return {w.info.hello.pid: w for w in found if w.client.server.handlers and w.recorders()}

    becomes(lambda: readable().keys(), {rank.pid for rank in ranks})
    return weakref.WeakSet(readable().values())


def test_the_traces_of_a_host_are_not_all_parsed_at_once(site, host, on_loop, monkeypatch):
    needs.torch_at_least(2, 8)
    held, counts = set(), []

    def counting(data):
        if len(data) < 100_000:
            return read_dump(data)
        held.add(token := object())
        counts.append(len(held))
        dump = read_dump(data)
        weakref.finalize(dump, held.discard, token)
        return dump

    monkeypatch.setattr(requests, "read_dump", counting)
    site.run([*torchrun(4), PUPPET], *OPTIONS)
    ranks = site.ranks(4)
    together(ranks, FILL_THE_RING)
    workers = workers_of(host, ranks)

    async def take_all():
        return await asyncio.gather(*(traces.take(worker) for worker in workers))

    taken = on_loop(take_all())
    assert len(counts) >= 4
    assert max(counts) <= 2  # a thread lets go of its result a moment after it hands it over
    for one in taken:
        assert len(pickle.loads(trace.to_pickle(one.pack()))["entries"]) == 2000


def test_nothing_is_kept_of_a_worker_that_was_restarted_or_whose_job_has_gone(site, host):
    needs.torch_at_least(2, 8)
    site.run([*torchrun(1, "--max-restarts=1"), PUPPET], *OPTIONS)
    (rank,) = site.ranks(1)
    first = workers_of(host, [rank])
    rank.signal(signal.SIGKILL)
    (rank,) = site.ranks(1)
    second = workers_of(host, [rank])
    becomes(lambda: len(first), 0)
    assert len(second) == 1

    rank.signal(signal.SIGKILL)
    becomes(lambda: len(second), 0)
