"""The process that runs the model for all ranks of a job, in real time.

It is also their watchdogs and their C++ servers, so these need no rank's GIL. They stand still
while their rank is stopped. Each read of a recorder is noted in the file STANDIN_READS.
"""

import contextlib
import inspect
import json
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from tests.standin.model.cluster import Cluster
from tests.standin.model.process import Process
from tests.standin.model.recorder import Recorder, as_json

_STEP = 0.02
_EMPTY = '{"version": "2.10", "pg_config": {}, "pg_status": {}}'
cluster, ranks, changed = Cluster(time.time()), {}, threading.Condition()


class Rank:
    """The stand-in calls its methods, and those of its ``Process``, by name."""

    def __init__(self, pid, rank, release, env):
        self.pid, self.pidfd = pid, os.pidfd_open(pid)
        self.process = Process(cluster, rank, release, env)
        self._works, self._replies, self._has_dumped = [], {}, False

    def new_group(self, *args):
        group = yield from self.process.new_group(*args)
        return group and (group.uid, group.backend, self.process.bound_device)

    def set_variables(self, env):
        self.process.env = env

    def enable_timing(self, uid):
        self.process.groups[uid].is_timed = True

    def call(self, uid, name, *args, **keywords):
        work = yield from getattr(self.process.groups[uid], name)(*args, **keywords)
        self._works.append(work)
        return len(self._works) - 1

    def wait(self, index):
        yield from self._works[index].group.wait(self._works[index])

    def synchronize(self, all_streams):
        yield from self.process.gpu.synchronize(all_streams=all_streams)
        return 0.0

    def meet(self, place, members):
        yield from cluster.meet(place, self.process.rank, members)

    def sequence_number(self, uid):
        if not self.process.groups:
            raise RuntimeError("a replayed dump has no sequence numbers")
        return self.process.groups[uid].sequence_number

    def read(self, entries, frames, only_active, *, is_json, by):
        if path := self.process.env.get("STANDIN_READS"):
            with open(path, "a") as reads:
                print(self.process.rank, by, "entries" if entries else "status", file=reads)
        dump = self.process.dump(entries, frames, only_active)
        return as_json(dump).encode() if is_json else pickle.dumps(dump)

    def replay_dump(self, dump):
        self.process.recorder = Recorder.holding(cluster, dump)

    def set_reply(self, handler, reply, if_only_active=None):
        self._replies[handler] = reply, if_only_active or reply

    def cut_the_network(self):
        cluster.is_network_down = True

    def handlers(self):
        def older_trace(includecollectives="true", onlyactive="false"):
            wanted = includecollectives == "true", False, onlyactive == "true"
            return _EMPTY if is_hooked else self.read(*wanted, is_json=True, by="server")

        def trace(backend="gloo"):
            is_ours = is_hooked and backend == "nccl2"
            return self.read(True, False, True, is_json=True, by="server") if is_ours else _EMPTY

        def health():
            unhealthy = [] if self.process.is_healthy else ["nccl2"]
            return json.dumps({"healthy": not unhealthy, "unhealthy_backends": unhealthy})

        def dump_file(backend):
            self._write(self.process.dump(frames=False))
            return ""

        def fixed(replies):
            return lambda onlyactive="false", **_: json.dumps(replies[onlyactive == "true"])

        is_hooked = self.process.kind.backend == "nccl2"
        found = {"ping": lambda: "pong", "dump_nccl_trace_json": older_trace}
        if self.process.release >= (2, 10):
            found |= {"wait_counter_values": lambda: "{}", "fr_trace_json": trace}
        if is_hooked:
            found |= {"c10d_health_check": health, "fr_dump_file": dump_file}
        return found | {name: fixed(replies) for name, replies in self._replies.items()}

    def is_stopped(self):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2][0] == "T"
        return False

    def _has_ended(self):
        self.process.gpu.is_gone = bool(select.select([self.pidfd], [], [], 0)[0])
        return self.process.gpu.is_gone

    def tick(self):
        process = self.process
        if self._has_ended() or self.is_stopped():
            return
        process.watch()
        if process.timeout_dump and not self._has_dumped:
            self._has_dumped = True
            self._write(process.timeout_dump)
        if cluster.now >= process.aborts_at:
            process.aborts_at = float("inf")
            print(f"[rank{process.rank}]: {process.last_words}", file=sys.stderr, flush=True)
            _abort_from_another_thread(self.pid)

    def _write(self, dump):
        env = self.process.env
        usual = env.get("XDG_CACHE_HOME", f"{env['HOME']}/.cache") + "/torch/comm_lib_trace_rank_"
        path = Path(f"{env.get('TORCH_FR_DUMP_TEMP_FILE', usual)}{self.process.rank}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(dump, protocol=2))


def _abort_from_another_thread(pid):
    """Linux prefers the thread whose id is given, and this is the stand-in's idle watchdog."""
    with contextlib.suppress(OSError, StopIteration):
        tasks = Path(f"/proc/{pid}/task").iterdir()
        thread = next(task for task in tasks if "watchdg" in (task / "comm").read_text())
        os.kill(int(thread.name), signal.SIGABRT)


def _advance():
    if has_moved := cluster.advance(time.time()):
        changed.notify_all()
    return has_moved


def _run(rank, name, args, keywords):
    _advance()
    result = (getattr(rank, name, None) or getattr(rank.process, name))(*args, **keywords)
    while inspect.isgenerator(result):
        try:
            next(result)
        except StopIteration as end:
            result = end.value
        else:
            if not _advance():
                changed.wait(min(cluster.next_end() - cluster.now, _STEP))
            if rank.process.gpu.is_gone:
                raise EOFError
    if not _advance() and name in ("meet", "new_group", "call"):
        changed.notify_all()
    return result


def _serve_thread(connection):
    with connection, contextlib.suppress(EOFError, OSError):
        pid, *details = connection.recv()
        with changed:
            rank = ranks[pid] = ranks.get(pid) or Rank(pid, *details)
        while True:
            name, args, keywords = connection.recv()
            if name == "serve":
                _start(_serve_agent, rank, socket.socket(fileno=reduction.recv_handle(connection)))
                continue
            try:
                with changed:
                    reply = _run(rank, name, args, keywords), None
            except RuntimeError as error:
                reply = None, str(error)
            connection.send(reply)


def _serve_agent(rank, listener):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self._reply(200, json.dumps(list(rank.handlers())))

        def do_POST(self):
            url = urlsplit(self.path)
            try:
                with changed:
                    handler = rank.handlers()[url.path.rpartition("/")[2]]
                    body = handler(**dict(parse_qsl(url.query)))
            except TypeError:
                return self._reply(400, "unknown parameter")
            return self._reply(200, body)

        def _reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode() if isinstance(body, str) else body)

        def log_message(self, *_):
            pass

    with listener:
        while rank.pidfd not in select.select([listener, rank.pidfd], [], [])[0]:
            with listener.accept()[0] as client, contextlib.suppress(OSError):
                while rank.is_stopped():
                    time.sleep(_STEP)
                Handler(client, "", None)


def _accept(listener):
    while True:
        _start(_serve_thread, Connection(listener.accept()[0].detach()))


def _start(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


def main():
    if os.fork():  # the agent would take a rank's busy child for work
        return
    _start(_accept, socket.socket(fileno=int(sys.argv[1])))
    while not ranks or not all(rank.process.gpu.is_gone for rank in list(ranks.values())):
        time.sleep(_STEP)
        with changed:
            _advance()
            for rank in ranks.values():
                rank.tick()


main()
