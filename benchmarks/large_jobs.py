"""The verdict of a very large job, against one request per rank as torch's debug server sends."""

import concurrent.futures
import contextlib
import io
import json
import os
import signal
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.figure import Figure
from benchmarks.usage import peak_megabytes
from tests.harness import large_job
from tests.harness.client import blame
from tests.harness.site import Site
from tests.harness.waiting import until

PINGS = """
import json, sys, time
import aiohttp
from torch.distributed.debug._frontend import fetch_aiohttp
urls = json.load(sys.stdin)
began = time.perf_counter()
replies = fetch_aiohttp(urls, timeout=600)
print(time.perf_counter() - began)
assert all(reply.text == "pong" for reply in replies)
"""


def seconds_for_pings(size, port):
    hosts = [large_job.address_of(max(rank // large_job.PER_HOST, 1)) for rank in range(size)]
    urls = json.dumps([f"http://{host}:{port}/handler/ping" for host in hosts])
    return float(subprocess.check_output([sys.executable, "-c", PINGS], input=urls, text=True))


def timed(site, path):
    began = time.perf_counter()
    reply = site.get(path)
    assert reply.status == 200, reply.text
    return time.perf_counter() - began, reply


def seconds_for_verdict(site, size):
    """Returns the seconds for a verdict, and for the slowest scrape during it.

    It first waits for the agent to be idle, since a request would share a diagnosis that is under
    way.
    """
    agent = psutil.Process(site.agent_pid())
    until(lambda: agent.cpu_percent(0.5) < 20, 300)
    scrapes = []
    with concurrent.futures.ThreadPoolExecutor() as pool:
        asked = pool.submit(timed, site, "/diagnosis")
        while not concurrent.futures.wait([asked], 0.25).done or not scrapes:
            scrapes.append(timed(site, "/metrics")[0])
    seconds, reply = asked.result()
    assert blame(reply.json()) == {large_job.culprit_of(size): "absent"}, reply.json()["summary"]
    assert (len(reply.json()["victims"]), reply.json()["no_data"]) == (size - 1, [])
    return seconds, max(scrapes)


def measure(site, size, rounds):
    """The median verdict, the slowest scrape meanwhile, and the simulated agents' port."""
    port = large_job.start(site, size)
    until(lambda: site.metrics().select("torch_job_culprit_info") and site.saved(), 300)
    verdicts, scrapes = zip(*(seconds_for_verdict(site, size) for _ in range(rounds)), strict=True)
    return statistics.median(verdicts), max(scrapes), port


def run(site):
    seconds, _, port = measure(site, 10_000, rounds=5)
    # The agent's own polling of the workers would slow the baseline.
    for wrapper in site.started[2:]:
        os.killpg(wrapper.process.pid, signal.SIGSTOP)
    psutil.Process(site.agent_pid()).suspend()
    pings = statistics.median(seconds_for_pings(10_000, port) for _ in range(3))
    yield Figure("verdict of 10,000 ranks", seconds, "s", pings / 5, ("10,000 pings", pings))
    site.kill_all()
    larger = Site(site.directory / "larger")
    with contextlib.redirect_stdout(io.StringIO()), contextlib.closing(larger):
        seconds, scrape, _ = measure(larger, 100_000, rounds=3)
        memory = peak_megabytes(larger.agent_pid())
    # 100,000 pings to as many addresses take far more than ten times as long.
    yield Figure("verdict of 100,000 ranks", seconds, "s", 10, ("10,000 pings", pings))
    yield Figure("that agent's peak memory, incident included", memory, "MB", 1000)
    yield Figure("its slowest scrape meanwhile", scrape, "s", 10)
