"""Running the agent."""

import asyncio
import contextlib
import os
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

import rankwatch
from rankwatch import access
from rankwatch.agent import logs, memory
from rankwatch.agent.host import Host
from rankwatch.agent.lock import AgentLock
from rankwatch.agent.scheduling import Clock, Tasks
from rankwatch.agent.transport.certificates import Certificates
from rankwatch.agent.web.app import make_app
from rankwatch.agent.web.connections import Connections
from rankwatch.agent.web.registry_socket import RegistrySocket
from rankwatch.options import Options
from rankwatch.records.journal import Settings

# More than requests can occupy at once, so that a diagnosis never waits for one.
_THREADS = 80
_RESTORE_INTERVAL = 1.0
_THREADS_END_WITHIN = 5.0


def serve(lock: AgentLock, options: Options) -> None:
    """Serve until a signal or, for an agent that a job started, until the last job has gone."""
    logs.configure()
    access.log_no_bad_requests()
    memory.configure()
    try:
        tempfile.gettempdir()
    except FileNotFoundError:  # as in a sidecar, whose root file system is read-only
        tempfile.tempdir = str(lock.agent_dir.path)
    cert, key, authority = options.tls_cert_file, options.tls_key_file, options.tls_ca_file
    certificates = Certificates(cert, key, authority) if cert else None
    asyncio.run(_serve(lock, Settings(**options.of_job()), certificates))


async def _serve(lock: AgentLock, defaults: Settings, certificates: Certificates | None) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    host = Host(lock.agent_dir, defaults, Clock(), certificates)
    host.refresh()  # an empty first scrape would look like the end of the job
    following = asyncio.create_task(host.follow(until_empty=not lock.standalone))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, following.cancel)
    runner = web.AppRunner(make_app(host), access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    assert runner.server
    accepting = asyncio.create_task(Connections(runner.server, certificates).serve(lock.socket))
    where = f"{lock.agent_dir.listen}{' with TLS' if certificates else ''}"
    logs.info(f"agent {rankwatch.__version__} listening on {where}", defaults.run)
    collectors, upkeep = RegistrySocket(host, lock.agent_dir), Tasks(logs.warn_once)

    async def keep_files() -> None:
        lock.restore()
        await collectors.listen()

    upkeep.repeat(keep_files, _RESTORE_INTERVAL)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await following
            lock.finish()
        if following.cancelled() and not lock.standalone:
            await host.outlast_cancellation()
    finally:
        upkeep.cancel()
        collectors.close()
        await host.prepare_to_leave()
        accepting.cancel()
        await runner.cleanup()
        await host.close()
    _exit_despite_threads()


def _exit_despite_threads() -> None:
    """Python waits for the pool's threads, and one may be reading from a file system that hangs."""
    timer = threading.Timer(_THREADS_END_WITHIN, os._exit, [0])
    timer.daemon = True
    timer.start()
