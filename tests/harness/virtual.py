"""Real agents around scripted ranks, on a clock that the test moves.

The ranks are stand-ins: they write a probe's journal and answer on its two sockets. Everything runs
on one event loop, whose clock jumps ahead whenever nothing is ready, so a minute passes in a
fraction of a second and a test can say exactly when something must happen.
"""

import asyncio
import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import time
from urllib.parse import parse_qs, urlsplit

import msgspec
from aiohttp import web

from rankwatch import proc, runtime
from rankwatch.agent import memory, scheduling
from rankwatch.agent.cluster.roster import Peer, Roster
from rankwatch.agent.host import Host
from rankwatch.agent.scheduling import Clock
from rankwatch.agent.sources.host import reading
from rankwatch.agent.web.app import make_app
from rankwatch.agent.web.connections import Connections
from rankwatch.agent.workers.journal_reader import JournalReader
from rankwatch.options import Address
from rankwatch.records.journal import Settings
from tests.harness.client import Metrics, Reply

STEP = 0.5
_EPOCH = 1.8e9
_BACKENDS = {"gloo": "gloo", "hook": "nccl2", "device": "nccl"}
KINDS = list(_BACKENDS)


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 1000.0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                ready = super().select(0)
                if not ready and timeout:
                    loop.now += timeout + 1e-6
                return ready

        super().__init__(Selector())

    def time(self):
        return self.now

    def run_in_executor(self, executor, function, *arguments):
        """Run the function at once, because the clock would jump ahead while a thread works."""
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class _Process:
    """A directory with a journal, and a real process that does nothing, for the agent to watch."""

    def __init__(self, job, directory, **hello):
        self.process = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        self.directory, self.is_alive = directory, True
        directory.mkdir()
        job.processes[directory] = self
        self.write("hello", pid=self.process.pid, at=time.monotonic(), **hello)

    def write(self, event, **fields):
        with open(self.directory / runtime.JOURNAL, "a", errors="replace") as journal:
            print(json.dumps({"event": event, **fields}, ensure_ascii=False), file=journal)


class Rank(_Process):
    """Enters an all-reduce at every step, for as long as it ``trains``."""

    def __init__(self, job, host, rank):
        directory = host.directory / f"worker-{rank}-{job.restarts}"
        launcher = host.launcher.directory.name
        super().__init__(job, directory, host=host.name, launcher=launcher)
        self.rank, self.trains, self.holds_gil, self.next_op = rank, True, False, "all_reduce"
        self.calls, self.requests = [], []
        self.frames_take = self.entries_take = 0
        """The seconds for a read through the probe with frames, and for one through the server."""
        self.stack = None
        """Pairs of function and file, innermost first, that replace its usual stack."""
        self.samples = None
        """Makes the samples of its stack from a request's words. Without it, it sends none."""
        self.bytes_per_second = self.bytes_moved = self.p2p_seq_id = 0
        self.replies = {"ping": "pong", "wait_counter_values": {}}
        self.replies["c10d_health_check"] = {"healthy": True}
        self._job, self._kind, self._backend = job, job.kind, _BACKENDS[job.kind]
        self._status, self._status_since = None, 0.0
        self.write("settings", **job.settings)
        self.write("torch", version="2.13.0", has_server=True)
        store = ["127.0.0.1", job.store_port]
        self.write("identity", run="llm", rank=rank, joined=True, world_size=job.size, store=store)
        self._begin()

    def _begin(self):
        backend = {"name": self._backend, "timeout": 600}
        self.write("recorder", backend=self._backend, kind=self._kind, on=True)
        self.make_group(0, desc="default_pg", is_default=True, backends=[backend])

    def make_group(self, number, **more):
        group = {"spans": [[0, self._job.size, 1]], "backends": [{"name": self._backend}], **more}
        self.write("group", serial=number, name=str(number), **group)

    def declare_phase(self, name, timeout=None):
        active = [{"name": name, "deadline": timeout and time.monotonic() + timeout}]
        (self.directory / runtime.PHASES).write_text(json.dumps({"active": active}))

    def expire_timer(self):
        """Returns the file whose removal lets torch's timer server kill the rank."""
        path = self.directory / runtime.EXPIRED
        path.write_text(json.dumps({"run_id": "llm", "scopes": ["step"], "at": time.time()}))
        return path

    def raise_error(self, error, *, lost_peer=False, **report):
        report |= {"error": error, "lost_peer": lost_peer}
        self.write("farewell", at=time.monotonic(), status=1, **report)
        self.kill(signal.SIGKILL)

    def kill(self, number):
        self.process.send_signal(number)
        os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)
        self.is_alive = self.trains = False

    def freeze(self):
        """It waits for the kernel, or the clock could jump far ahead of the stop."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def dump(self, *, entries=True, only_unfinished=False):
        done, first = self._job.done, int(self._kind != "hook")
        status = {
            "last_enqueued_collective": len(self.calls) - 1 + first if self.calls else -1,
            "last_completed_collective": done - 1 + first if done else -1,
        }
        kept = self.calls[-50:] if entries else []
        listed = [
            {
                "record_id": index,
                "pg_id": 0,
                "process_group": ["0", "default_pg"],
                "collective_seq_id": index + 1,
                "p2p_seq_id": self.p2p_seq_id,
                "op_id": index + first,
                "profiling_name": f"{self._backend}:{op}",
                "time_created_ns": at,
                "input_sizes": [[4]],
                "input_dtypes": ["Float"],
                "state": "completed" if index < done and self._kind != "gloo" else "scheduled",
                "retired": index < done,
                "timeout_ms": 600_000,
            }
            for index, (op, at) in enumerate(kept, len(self.calls) - len(kept))
            if not (only_unfinished and index < done)
        ]
        members = str(list(range(self._job.size)))
        config = {"": {}} if self._kind == "gloo" else {"0": {"ranks": members}}
        statuses = {"0": status} if self.calls else {}
        return json.dumps({"pg_config": config, "pg_status": statuses, "entries": listed}).encode()

    async def answer_as_probe(self, reader, writer):
        with contextlib.closing(writer):
            while (words := (await reader.readline()).decode().split()) and self.is_alive:
                while self.holds_gil:  # noqa: ASYNC110
                    await asyncio.sleep(STEP)
                self.requests.append(words[0])
                if words[0] == "frames" and self.frames_take:
                    await asyncio.sleep(self.frames_take)
                header, parts = self._probe_reply(*words)
                header["parts"] = {name: len(part) for name, part in parts.items()}
                writer.write(json.dumps(header).encode() + b"\n" + b"".join(parts.values()))

    def _probe_reply(self, request, *words):
        if request == "status":
            if (status := self.dump(entries=False)) != self._status:
                self._status, self._status_since = status, time.monotonic()
            parts = {self._backend: status} | (self.samples(words) if self.samples else {})
            return {"unchanged_for": time.monotonic() - self._status_since}, parts
        if request == "stacks":
            frames = [{"name": "load_batch", "filename": "/jobs/train.py", "line": 7}]
            if len(self.calls) > self._job.done:
                inner = {"name": "all_reduce", "filename": "torch/distributed/distributed_c10d.py"}
                frames = [inner, {"name": "train", "filename": "/jobs/train.py", "line": 20}]
            if self.stack:
                frames = [{"name": name, "filename": file, "line": 1} for name, file in self.stack]
            threads = [{"thread_id": 1, "thread_name": "MainThread", "frames": frames}]
            return {}, {"stacks": json.dumps(threads).encode()}
        return {}, {self._backend: self.dump()}

    async def answer_as_torch(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            url = urlsplit((await reader.readuntil(b"\r\n\r\n")).split()[1].decode())
            handler = url.path.removeprefix("/handler/")
            trace = "dump_nccl_trace_json" if self._kind == "device" else "fr_trace_json"
            if not self.is_alive:
                return
            self.requests.append(handler)
            if handler == trace:
                entries = parse_qs(url.query).get("includecollectives") != ["false"]
                self.requests += [f"{handler} with entries"] * entries
                if entries and self.entries_take:
                    await asyncio.sleep(self.entries_take)
                body = self.dump(entries=entries, only_unfinished=self._kind == "hook")
            else:
                reply = self.replies[handler] if handler else [trace, *self.replies]
                body = json.dumps(reply).encode()
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))


class VirtualHost:
    def __init__(self, job, name, directory):
        self.name, self.directory, self._job = name, directory, job
        directory.mkdir()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = Address(*self._listener.getsockname())
        self.launcher = _Process(job, directory / "launcher-1-0")
        self.agent = self._running = None

    def start_agent(self):
        async def serve():
            agent_dir = runtime.AgentDir(self.directory, self.address)
            agent = self.agent = Host(agent_dir, Settings(), Clock(self._job.loop.time))
            runner = web.AppRunner(make_app(agent), shutdown_timeout=0.2)
            await runner.setup()
            try:
                connections = Connections(runner.server, None).serve(self._listener.dup())
                await asyncio.gather(agent.follow(until_empty=False), connections)
            finally:
                await runner.cleanup()
                await agent.close()

        self._running = self._job.loop.create_task(serve())

    def stop_agent(self):
        self._running.cancel()
        self._job.loop.run_until_complete(asyncio.wait([self._running]))

    def close(self):
        self.stop_agent()
        self._listener.close()

    def get(self, path, method="GET"):
        return self.request(path, method).text

    def request(self, path, method="GET", token=None):
        head = "Host: localhost\r\n" + (f"Authorization: Bearer {token}\r\n" if token else "")

        async def ask():
            reader, writer = await asyncio.open_connection(self.address.host, self.address.port)
            with contextlib.closing(writer):
                writer.write(f"{method} {path} HTTP/1.0\r\n{head}\r\n".encode())
                status, _, body = (await reader.read()).partition(b"\r\n\r\n")
                return Reply(int(status.split()[1]), {}, body)

        return self._job.loop.run_until_complete(ask())

    def metrics(self):
        return Metrics(self.get("/metrics"))

    def named(self, role="culprit"):
        name, lines = f"torch_job_{role}_info", self.get("/metrics").splitlines(keepends=True)
        found = Metrics("".join(line for line in lines if line.startswith(name)))  # much quicker
        return found.label_by_rank("cause", name)

    def notices(self):
        path = self.launcher.directory / runtime.NOTICES
        return path.read_text().splitlines() if path.exists() else []


class VirtualJob:
    """Four ranks in one group, spread over ``hosts``. ``settings`` are the job's options."""

    size, rank_type, restarts = 4, Rank, 0

    def __init__(self, directory, patch, *, hosts=1, kind="gloo", **settings):
        self.loop, self.kind, self.done, self.processes = _Loop(), kind, 0, {}
        self.incident_dir = directory / "incidents"
        self.lost_time_dir = directory / "lost-time"
        places = {"incident_dir": str(self.incident_dir), "lost_time_dir": str(self.lost_time_dir)}
        self.settings = places | settings
        patch.setattr(time, "monotonic", self.loop.time)
        patch.setattr(time, "time", lambda: _EPOCH + self.loop.now)
        patch.setattr(time, "time_ns", lambda: round(time.time() * 1e9))
        patch.setattr(JournalReader, "_holder", lambda reader: self._lock_holder(reader.directory))
        patch.setattr(runtime, "find_program", lambda name: None)  # so stacks come from the probe
        patch.setattr(proc, "usage", self._usage)
        patch.setattr(proc, "descendants", lambda pid: [])  # which would read all of /proc
        patch.setattr(os, "fsync", lambda fd: None)  # on a busy disk, most of the real time
        patch.setattr(memory, "release_soon", lambda: None)  # which would sweep all of pytest
        self.host_root = directory / "root"
        """Where all its agents look for the kernel's log and InfiniBand."""
        patch.setattr(reading, "ROOT", self.host_root)
        self._cleanup = contextlib.ExitStack()
        # No store answers there, so the agents go by the roster that they find on disk.
        unanswered = self._cleanup.enter_context(runtime.bind(Address("127.0.0.1", 0)))
        self.store_port = unanswered.getsockname()[1]
        self.hosts = [VirtualHost(self, f"host{n}", directory / f"host{n}") for n in range(hosts)]
        per_host = self.size // hosts
        self.ranks = [self.rank_type(self, self.hosts[n // per_host], n) for n in range(self.size)]
        self._write_roster(self.ranks)
        self.loop.run_until_complete(self._listen(self.ranks))
        self._training = self.loop.create_task(self._train())
        for host in self.hosts:
            host.start_agent()

    def restart(self, host):
        """Starts new ranks in the place of a host's dead ones."""
        per_host, self.done = self.size // len(self.hosts), 0
        self.restarts += 1
        own = slice(first := self.hosts.index(host) * per_host, first + per_host)
        self.ranks[own] = [self.rank_type(self, host, old.rank) for old in self.ranks[own]]
        self._write_roster(self.ranks[own])
        self.loop.run_until_complete(self._listen(self.ranks[own]))

    def hang_disk(self, patch):
        """No work on a shared file system returns from now on."""
        patch.setattr(scheduling, "in_daemon_thread", lambda _: self.loop.create_future())

    def run_for(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def seconds_until(self, condition, at_most=120):
        began = self.loop.now
        while not condition():
            assert self.loop.now - began < at_most, f"it did not happen within {at_most} s"
            self.run_for(STEP)
        return self.loop.now - began

    def incidents(self):
        """The folders, oldest first."""
        return sorted(self.incident_dir.glob("*"), key=lambda path: path.stat().st_mtime_ns)

    def triggers(self):
        manifests = (path / "incident.json" for path in self.incidents())
        return sorted(json.loads(path.read_text())["trigger"] for path in manifests)

    def close(self):
        for host in self.hosts:
            host.close()
        self._cleanup.close()
        for task in (tasks := asyncio.all_tasks(self.loop)):
            task.cancel()
        self.loop.run_until_complete(asyncio.wait(tasks))
        self.loop.close()
        for found in self.processes.values():
            found.process.kill()  # a test that fails may leave it frozen
            found.process.communicate()

    def _lock_holder(self, directory):
        found = self.processes[directory]
        return found.process.pid if found.is_alive else None

    def _usage(self, pid, **_):
        return proc.Usage(moved=sum(r.bytes_moved for r in self.ranks if r.process.pid == pid))

    def _write_roster(self, ranks):
        per_host = self.size // len(self.hosts)
        peers = [
            Peer(
                Roster(host.address, self.loop.time).own_id,
                index,
                host.address.host,
                host.address.port,
                host.name,
                ((index * per_host, (index + 1) * per_host, 1),),
            )
            for index, host in enumerate(self.hosts)
        ]
        roster = msgspec.json.encode({"secret": "s", "store_host": "", "peers": peers})
        for rank in ranks:
            (rank.directory / runtime.ROSTER).write_bytes(roster)

    async def _listen(self, ranks):
        for rank in ranks:
            fd = os.open(rank.directory, os.O_RDONLY)
            for name, answer in [
                (runtime.PROBE_SOCKET, rank.answer_as_probe),
                (runtime.TORCH_SOCKET, rank.answer_as_torch),
            ]:
                server = await asyncio.start_unix_server(answer, runtime.socket_path(fd, name))
                self._cleanup.callback(server.close)
            os.close(fd)

    async def _train(self):
        while True:
            for rank in self.ranks:
                rank.bytes_moved += round(rank.bytes_per_second * STEP)
                if rank.trains and not rank.holds_gil and len(rank.calls) == self.done:
                    rank.calls.append((rank.next_op, time.time_ns()))
            ops = {rank.calls[-1][0] if rank.calls[self.done :] else None for rank in self.ranks}
            self.done += len(ops) == 1 and None not in ops
            await asyncio.sleep(STEP)
