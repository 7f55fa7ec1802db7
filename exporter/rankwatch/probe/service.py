"""The probe thread: it sleeps until the agent asks something that needs Python.

A request is a line of words. A reply is a JSON line, then the parts whose sizes that line gives.
An answer proves that Python can run, so the agent's regular request is also the heartbeat.
"""

import contextlib
import ctypes
import json
import select
import signal
import socket
import struct
import threading
import traceback
from collections.abc import Callable, Iterator

from rankwatch import proc
from rankwatch.probe import introspection
from rankwatch.probe.descriptors import Descriptor

Reply = tuple[dict[str, object], dict[str, bytes]]

_MAX_REQUEST = 1024
_IDLE_INTERVAL = 1.0
_WAKES_PER_CHECK = 6
_SEND_FLAGS = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode
PR_SET_PTRACER = 0x59616D61
_FAULT_SIGNALS = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV}


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Threads started in here never take a signal that was meant for the script."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULT_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="rankwatch", daemon=True)
    with signals_blocked():
        thread.start()
    return thread


class Service:
    def __init__(
        self,
        path: str,
        answer: Callable[[list[str]], Reply],
        while_disconnected: Callable[[], None],
        between_requests: Callable[[], float],
    ) -> None:
        """``between_requests`` returns the seconds until it should be called again."""
        self._between_requests = between_requests
        self._answer = answer
        self._while_disconnected = while_disconnected
        self._connection: Descriptor | None = None
        self._listener = _listen(path)

    def listen_again(self, path: str) -> None:
        """A connection that came through the old socket stays."""
        old, self._listener = self._listener, _listen(path)
        old.close()

    def serve_forever(self) -> None:
        while True:
            self._while_disconnected()
            if not _is_ready(self._listener, select.POLLIN, _IDLE_INTERVAL):
                continue
            with contextlib.suppress(ConnectionError, BlockingIOError):
                self._connection = Descriptor(self._listener.as_socket().accept())
                with contextlib.closing(self._connection):
                    self._serve_connection(self._connection)

    def close(self) -> None:
        self._listener.close()
        if self._connection:
            self._connection.close()

    def _serve_connection(self, connection: Descriptor) -> None:
        _let_peer_read_stacks(connection)
        unread, readable = b"", select.poll()
        readable.register(connection.fileno(), select.POLLIN)
        while received := self._receive(connection, readable.poll):
            *requests, unread = (unread + received).split(b"\n")
            for request in requests:
                _send(connection, self._reply(request))
            if len(unread) > _MAX_REQUEST:  # it will be refused, so keep no more of it
                unread = unread[: _MAX_REQUEST + 1]

    def _reply(self, request: bytes) -> bytes:
        try:
            if len(request) > _MAX_REQUEST:
                raise ValueError(f"a request has at most {_MAX_REQUEST} bytes")
            return _encode(*self._answer(request.decode().split()))
        except Exception as error:
            why = f"{type(error).__name__}: {error}"[:500]
            return _encode({"error": why}, {})

    def _receive(self, connection: Descriptor, wait: Callable[[float], object]) -> bytes:
        """A wait on a number that is now the script's does no harm, so it is seldom checked."""
        wakes = 0
        while not wait(1000 * self._between_requests()):
            if (wakes := wakes + 1) % _WAKES_PER_CHECK == 0:
                connection.fileno()
        return connection.as_socket().recv(_MAX_REQUEST, socket.MSG_DONTWAIT)


def _listen(path: str) -> Descriptor:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        listener.setblocking(False)
        return Descriptor(listener.detach())


def _is_ready(descriptor: Descriptor, event: int, timeout: float) -> bool:
    ready = select.poll()
    ready.register(descriptor.fileno(), event)
    return bool(ready.poll(1000 * timeout))


def _send(connection: Descriptor, data: bytes) -> None:
    unsent = memoryview(data)
    while unsent:
        try:
            unsent = unsent[connection.as_socket().send(unsent, _SEND_FLAGS) :]
        except BlockingIOError:
            _is_ready(connection, select.POLLOUT, _IDLE_INTERVAL)


def _encode(header: dict[str, object], parts: dict[str, bytes]) -> bytes:
    sizes = {name: len(part) for name, part in parts.items()}
    line = _to_json({**header, "parts": sizes})
    return b"".join([line.encode(errors="replace"), b"\n", *parts.values()])


def python_stacks() -> bytes:
    """Every thread's stack in py-spy's JSON shape, for hosts where ptrace is denied."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    threads = [
        {
            "thread_id": ident,
            "thread_name": names.get(ident),
            "frames": [
                {"name": frame.f_code.co_name, "filename": frame.f_code.co_filename, "line": line}
                for frame, line in traceback.walk_stack(innermost)
            ],
        }
        for ident, innermost in introspection.current_frames().items()
        if ident != threading.get_ident()
    ]
    return json.dumps(threads, ensure_ascii=False).encode(errors="replace")


def _let_peer_read_stacks(connection: Descriptor) -> None:
    """Under Yama's default, only an ancestor or a process named here may run py-spy on us."""
    with contextlib.suppress(OSError):
        credentials = connection.as_socket().getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid = struct.unpack("3i", credentials)[0]
        if proc.ptrace_scope() == "1" and pid > 0:
            ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)
