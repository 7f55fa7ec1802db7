"""Keeping py-spy's own delays out of what the agent reports."""

import asyncio
import contextlib
import socket
import sys

from rankwatch import runtime
from rankwatch.agent.transport import py_spy
from rankwatch.agent.transport.worker_client import WorkerClient
from tests.harness.waiting import TIMEOUT, until

SLEEPER = """
import time
print("ready", flush=True)
time.sleep(3600)
"""


def test_a_recording_that_is_stopped_early_is_still_written(site, tmp_path):
    sleeper = site.start([sys.executable, site.script(SLEEPER)])
    until(lambda: "ready" in sleeper.output)
    output = tmp_path / "recording"
    arguments = ["record", "--nonblocking", "--idle", "--format=raw", "--duration=3600"]
    arguments += [f"--output={output}", f"--pid={sleeper.process.pid}"]

    def recorded():
        """On a starved machine the signal can come before py-spy has begun."""
        asyncio.run(py_spy.run(arguments, TIMEOUT, stop_after=1.0))
        return output.exists() and output.read_text()

    assert "script.py" in until(recorded)


def test_a_pause_for_native_frames_neither_adds_to_a_silence_nor_ends_it(tmp_path, monkeypatch):
    """The probe has been silent for 10 s, as under a held GIL. The server is asked in the pause."""
    monkeypatch.chdir(tmp_path)
    now, requests = 0, []
    worker = WorkerClient(tmp_path, None, lambda: now)
    probe, server = worker.probe, worker.server

    async def leave_unanswered(request, seconds):
        nonlocal now
        requests.append(asyncio.create_task(request))
        await asyncio.sleep(0)
        now += seconds

    async def silences():
        await leave_unanswered(probe.ask("ping"), 10)
        with worker.pausing():
            await leave_unanswered(server.call("ping"), 4)
        found = probe.silence(), server.silence()
        await asyncio.gather(probe.close(), server.close(), *requests, return_exceptions=True)
        return found

    with contextlib.ExitStack() as mute:
        for name in (runtime.PROBE_SOCKET, runtime.TORCH_SOCKET):
            listener = mute.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(name)
            listener.listen()
        assert asyncio.run(silences()) == (10, 0)
