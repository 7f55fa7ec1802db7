"""A process that has turned out to be a rank."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import rankwatch
from rankwatch import proc, runtime
from rankwatch.options import Options
from rankwatch.probe import (
    exit_report,
    identity,
    introspection,
    profiling,
    progress,
    ray_train,
    service,
    sources,
)
from rankwatch.probe.descriptors import Descriptor, find_listener
from rankwatch.probe.journal import Journal
from rankwatch.probe.sigterm import SigtermTrace
from rankwatch.probe.supervisor import Warn

if TYPE_CHECKING:
    from rankwatch.probe.gpu_timing import GpuTiming
    from rankwatch.probe.groups import GroupWatch
    from rankwatch.probe.heartbeat import Heartbeat
    from rankwatch.probe.stack_sampler import StackSampler

_LOCK_TIMEOUT = 1.0
# The agent asks once a second.
_HEARTBEAT_TIMEOUT = 1.5
_CHECK_INTERVAL = 0.5
_RESTORE_INTERVAL = 4.0


class Worker:
    """The training thread tells it about groups, and the probe thread answers the agent."""

    def __init__(
        self,
        agent_dir: runtime.AgentDir,
        options: Options,
        *,
        launcher: str | None,
        ancestors: list[str],
        supervise_agent: Callable[[], None],
        warn: Warn,
    ) -> None:
        self.run: str | None = None
        self.position: identity.Position | None = None
        self.launcher = launcher
        self._agent_dir = agent_dir
        self._warn = warn
        self._supervise_agent = supervise_agent
        self._groups: GroupWatch | None = None
        self._world: weakref.ref[Any] | None = None
        self._heartbeat: Heartbeat | None = None
        self._status_is_costly = False
        self._check_agent_at = self._restore_at = 0.0
        self._closing = self._has_server = False
        self._reading = threading.Lock()  # held while the probe thread is inside torch
        self._scanning = threading.RLock()
        self.journal = Journal(
            agent_dir,
            "worker",
            host=socket.gethostname(),
            python=sys.version.split()[0],
            rankwatch=rankwatch.__version__,
            launcher=launcher,
            ancestors=ancestors,
            parents=proc.ancestors(os.getpid()),
            fingerprint=identity.fingerprint(os.environ),
            attempt=identity.attempt(os.environ),
            restarts_left=identity.has_restarts_left(os.environ),
            owner=identity.owner(os.environ),
        )
        self._timing: GpuTiming | None = None
        self.configure(options)
        self._sigterm: SigtermTrace | None = None
        self._directory = self._open_directory()
        self._probe_socket = str(self.journal.directory / runtime.PROBE_SOCKET)
        path = self._socket_path(runtime.PROBE_SOCKET)
        self._sampler: StackSampler | None = None
        self._service = service.Service(
            path, self._answer, self._while_disconnected, self._between_requests
        )
        progress.publish_to(self.journal.directory / runtime.PHASES)

    def configure(self, options: Options) -> None:
        self._wants_timing = options.gpu_timing
        self.journal.write_settings(options)

    def serve(self) -> None:
        service.start_thread(self._serve)

    def trace_sigterm(self) -> None:
        self._sigterm = SigtermTrace(self.journal.directory)

    def identify(self, position: identity.Position, url: str | None, *, joined: bool) -> None:
        """``url`` is where the ranks meet, which is known from the start of the rendezvous."""
        # A job keeps its name when it initialises again on another port.
        self.run = self.run or identity.run_name(os.environ, url)
        self.position = position
        run = self.run or identity.last_resort_name()
        self.journal.write(
            "identity",
            run=run,
            joined=joined,
            thread=threading.get_ident(),
            meeting_since=time.monotonic() if url and not joined else None,
            store=identity.store_address(os.environ, url),
            **asdict(position),
        )

    def attach(self) -> None:
        """Call this once torch.distributed is loaded."""
        from rankwatch.probe import groups

        if not self._groups:
            self._groups = groups.GroupWatch(self.journal, self._warn)
            self._start_server()
        if self._wants_timing and not self._timing:
            from rankwatch.probe.gpu_timing import GpuTiming

            self._timing = GpuTiming(self.journal.directory, self._let_server_finish)

    def _start_server(self) -> None:
        from rankwatch.probe import torch_api

        path = self._socket_path(runtime.TORCH_SOCKET)
        try:
            with service.signals_blocked():
                torch_api.start_worker_server(path)
            self._has_server = True
        except Exception as error:
            self._has_server = False
            self._warn(
                "torch",
                f"torch {torch_api.version()} has no usable worker server ({error}), so wait "
                "counters and traces under a held GIL are missing; use torch 2.6 to 2.16",
            )
        server = {"has_server": self._has_server, "listener": find_listener(path)}
        self.journal.write("torch", version=torch_api.version(), **server)

    def group_created(self, *, just_now: bool) -> None:
        """Runs on the training thread, so that a rank which hangs or dies at once is known."""
        from rankwatch.probe import cuda_api, heartbeat, stack_sampler, torch_api

        world = torch_api.default_group()
        assert self._groups
        # The probe thread holds this only for a scan of its own, which waits for nothing.
        with self._scanning:
            self._heartbeat = self._heartbeat or heartbeat.Heartbeat(self._groups, self.journal)
            is_new = self._world is None or self._world() is not world
            if is_new:
                self._world = weakref.ref(world)
                self._sampler = self._sampler or stack_sampler.StackSampler()
                position = identity.position(os.environ, world.rank(), world.size())
                self._heartbeat.local_rank = position.local_rank
                self.identify(position, torch_api.store_url(), joined=True)
                self.journal.write("dump_file", path=torch_api.dump_file(position.rank))
            self._groups.scan(world_is_new=is_new and just_now, is_by_caller=just_now)
            cuda_api.note_current_device(unless_default=True)
            self._heartbeat.note_gpu(is_moving=False)

    def end(self, how: exit_report.Exit, *, is_killed_next: bool, may_stay: bool) -> None:
        """Record how the worker ends, and keep our threads out of torch while it is torn down."""
        error = how.error
        self._closing = True
        is_ours = self._reading.acquire(timeout=_LOCK_TIMEOUT)
        at = time.monotonic()
        profiling.cancel("the worker is ending")
        with contextlib.suppress(OSError):
            # A clean end is not held up for a trace that nobody will want.
            if is_ours and self._groups and error is not None:
                self._groups.save_traces()
            status = ray_train.status(error) if is_killed_next else how.status
            report = exit_report.describe(error)
            self.journal.write("farewell", at=at, status=status, may_stay=may_stay, **report)
            (self.journal.directory / runtime.TORCH_SOCKET).unlink(missing_ok=True)
            self._wait_for_server()
        self.journal.tidy()

    def abandon(self) -> None:
        """Stop exporting, after an error of ours."""
        self._closing = True
        self.journal.close()
        if self._sigterm:
            self._sigterm.close()

    def release_descriptors(self) -> None:
        """In a forked child, which must not keep the parent's sockets open."""
        self.abandon()
        self._service.close()
        self._directory.close()

    def _wait_for_server(self) -> None:
        """The agent holds a shared lock on our directory while the C++ server works for it."""
        deadline = time.monotonic() + _LOCK_TIMEOUT
        while time.monotonic() < deadline:
            try:
                fcntl.flock(self._directory.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.005)
            else:
                return

    def _let_server_finish(self) -> None:
        if not self._closing:
            self._wait_for_server()
            fcntl.flock(self._directory.fileno(), fcntl.LOCK_UN)

    def _serve(self) -> None:
        try:
            self._service.serve_forever()
        except Exception as error:
            if not self._closing:
                self.abandon()
                self._warn(
                    "probe",
                    f"the probe stopped ({error}), so this rank is not exported until it next "
                    "makes a group; have the script close only the descriptors that it opened",
                )

    def _open_directory(self) -> Descriptor:
        return Descriptor(os.open(self.journal.directory, os.O_RDONLY | os.O_DIRECTORY))

    def _socket_path(self, name: str) -> str:
        return runtime.socket_path(self._directory.fileno(), name)

    def _restore_files(self) -> None:
        """Undo what a cleaner of temporary files has done."""
        now = time.monotonic()
        if self._closing or now < self._restore_at:
            return
        self._restore_at = now + _RESTORE_INTERVAL
        with contextlib.suppress(OSError):  # such as a full disk; this is tried again
            if self.journal.restore():
                self._warn("cleaned", runtime.was_cleaned(self._agent_dir))
                progress.publish_to(self.journal.directory / runtime.PHASES)
            if self._timing:
                self._timing.allow_reads()
            if not os.access(self._probe_socket, os.F_OK):
                old, self._directory = self._directory, self._open_directory()
                old.close()
                self._service.listen_again(self._socket_path(runtime.PROBE_SOCKET))

    def _while_disconnected(self) -> None:
        self._restore_files()
        with self._reading:
            # A server's threads never end, so there is a second one only for a new agent. The
            # agent that knew the first still reaches it.
            is_lost = not (self.journal.directory / runtime.TORCH_SOCKET).exists()
            is_usable = self._directory.is_at(self.journal.directory) and not self._closing
            if self._has_server and is_lost and is_usable:
                self._start_server()
        self._check_agent()

    def _check_agent(self) -> None:
        if not self._closing:
            self._supervise_agent()

    def _between_requests(self) -> float:
        """Check on an agent that has gone silent, since a stopped one keeps its connection."""
        self._restore_files()
        if time.monotonic() >= self._check_agent_at:
            self._check_agent()
            self._check_agent_at = time.monotonic() + _CHECK_INTERVAL
        with self._reading:
            wait = self._sampler.sample_if_due() if self._sampler and not self._closing else 1.0
        return max(min(wait, self._check_agent_at - time.monotonic()), 0.0)

    def _answer(self, request: list[str]) -> service.Reply:
        self._check_agent_at = time.monotonic() + _HEARTBEAT_TIMEOUT
        with self._reading:
            if self._closing:
                return {"error": runtime.IS_ENDING}, {}
            match request:
                case ["status", *how]:
                    return self._status(how)
                case ["entries" | "frames" as detail, backend] if self._groups:
                    dump = self._groups.read_entries(backend, frames=detail == "frames")
                    return {}, {backend: dump}
                case ["source" | "source-again" as how, name]:
                    return sources.read(name, is_new=how == "source")
                case ["print-notice"]:
                    os.write(2, (self.journal.directory / runtime.NOTICES).read_bytes())
                    return {}, {}
                case ["ping"]:
                    return {}, {}
                case ["profile", seconds] if self._groups:
                    path = self.journal.directory / runtime.PROFILE
                    if self._status_is_costly:
                        self._status(["costly"])
                    moved_at = self._heartbeat.moved_at if self._heartbeat else 0.0
                    return profiling.begin(float(seconds), path, moved_at)
                case ["profile-outcome"]:
                    return profiling.outcome()
                case ["introspect", thread] if self._groups:
                    found = json.dumps(introspection.describe(int(thread)), ensure_ascii=False)
                    return {}, {"found": found.encode(errors="replace")}
                case ["stacks"]:
                    return {}, {"stacks": service.python_stacks()}
            return {"error": f"unknown request {request}"}, {}

    def _status(self, how: list[str]) -> service.Reply:
        self._status_is_costly, without, known = "costly" in how, set(), None
        for word in how:
            kind, _, value = word.partition(":")
            if kind == "functions":  # an agent of 0.1.0 asks for no samples, so none are taken
                known = int(value)
            # Whether another profile is safe depends on when the status last moved.
            elif kind == "without" and not profiling.is_running():
                without.add(value)
        with self._scanning:
            beat, only_if_still = self._heartbeat, "if-still" in how
            header, parts = beat.read(without, only_if_still=only_if_still) if beat else ({}, {})
        header["steps"], header["stepped_at"] = progress.steps, progress.stepped_at
        header["sources"] = sources.names()
        header["held_up"] = 0.0  # of samples of the status, which an agent of 0.1.0 gets no more
        if known is not None and self._sampler:
            parts[runtime.STACK_SAMPLES] = self._sampler.drain(known, closely="closely" in how)
        return header, parts
