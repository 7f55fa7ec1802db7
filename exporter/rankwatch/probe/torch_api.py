"""Every private torch API that rankwatch touches, apart from those in ``cuda_api``.

Import this only once the script has loaded torch.distributed. Features are detected rather than
inferred from the version, since they came and went at different versions in different builds.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from rankwatch.probe import environment, imports
from rankwatch.probe.patching import call_before
from rankwatch.ranks import to_spans

_TIMER_SERVER = "torch.distributed.elastic.timer.file_based_local_timer"
_LAUNCHER_API = "torch.distributed.elastic.multiprocessing.api"
_PROFILER = "torch.autograd.profiler"
_PEER_ARGUMENTS = {"send": "dst", "isend": "dst", "recv": "src", "irecv": "src"}
_BUFFER_SIZE = 2000
_TRUE = ("1", "y", "yes", "t", "true")
_LOG_LEVEL_ERROR = 2
_CALLBACK_GRACE = 0.25
_TRACES_SAVED_WITHIN = 1.0


@dataclass(frozen=True)
class Backend:
    """One backend of a process group. ``pg_id`` is its key in the recorder, where torch tells."""

    name: str
    timeout: float | None
    pg_id: int | None


def version() -> str:
    return str(sys.modules["torch.version"].__version__)


def _native() -> Any:
    return torch._C._distributed_c10d


# Following the job


def on_group_created(callback: Callable[[], None]) -> None:
    """Call back at the end of ``init_process_group`` and ``new_group``, on the caller's thread.

    torch has no hook for a new group, so a small function that both call once the group is complete
    is patched. Patching them instead would put our frames into the user's tracebacks and warnings.
    Every rank makes every group of a job, so the thousands that it is not in must cost it nothing.
    """
    reported: Callable[[], object] = object

    def report(*_: object, **__: object) -> None:
        nonlocal reported
        try:
            if (newest := next(reversed(c10d._world.pg_names))) is reported():
                return
            reported = weakref.ref(newest)
        except (AttributeError, RuntimeError, StopIteration, TypeError):
            pass  # the callback finds out what is wrong
        callback()

    call_before(c10d, "_is_barrier_after_init", report)


def on_rendezvous(callback: Callable[[str, int | None, int | None], None]) -> None:
    """Call back with the URL, rank and world size before ``init_process_group`` blocks.

    This is a patch because ``register_rendezvous_handler`` refuses the schemes that torch has.
    """

    def known(number: object) -> int | None:
        return number if isinstance(number, int) and number >= 0 else None

    def report(url: str, rank: int = -1, world_size: int = -1, **_: object) -> None:
        callback(url, known(rank), known(world_size))

    call_before(c10d, "rendezvous", report)


def on_expired_timers(callback: Callable[[str, Any], None]) -> None:
    """Call back before a ``FileTimerServer`` kills, if this process ever loads one.

    This is a patch because torchrun makes the server itself, and takes no callback for it.
    """

    def report(run_id: str, expired_timers: Any) -> None:
        if expired_timers:
            callback(run_id, expired_timers)

    def patch() -> None:
        with contextlib.suppress(AttributeError):  # this torch has no such function
            call_before(sys.modules[_TIMER_SERVER], "log_debug_info_for_expired_timers", report)

    imports.after(_TIMER_SERVER, patch)


def delay_teardown_after_abort() -> None:
    """Have torchrun wait a moment before it stops the peers of a worker that was aborted.

    That worker leaves no trace, so only theirs can show the cause, and they are just saving them.
    This is a patch because torchrun has no hook between a failure and its SIGTERM.
    """

    def wait(context: Any, *_: object, **__: object) -> None:
        with contextlib.suppress(AttributeError):
            workers = [handler.proc for handler in context.subprocess_handlers.values()]
            deadline = time.monotonic() + _TRACES_SAVED_WITHIN
            while time.monotonic() < deadline:
                if not {None, -signal.SIGABRT} <= {worker.poll() for worker in workers}:
                    return
                time.sleep(0.02)

    def patch() -> None:
        with contextlib.suppress(AttributeError):
            call_before(sys.modules[_LAUNCHER_API].SubprocessContext, "_close", wait)

    imports.after(_LAUNCHER_API, patch)


def on_launching(starts: Callable[[], None], is_signalled: Callable[[], None]) -> None:
    """Call back when this process, as torchrun, starts its workers and when it is told to stop.

    These are patches because torchrun takes no callbacks. Its signal handler raises that error.
    """

    def patch() -> None:
        api = sys.modules[_LAUNCHER_API]
        with contextlib.suppress(AttributeError):
            call_before(api.PContext, "start", lambda *_, **__: starts())
            call_before(api.SignalException, "__init__", lambda *_, **__: is_signalled())

    imports.after(_LAUNCHER_API, patch)


def default_group() -> Any:
    return c10d._world.default_pg


def live_groups() -> dict[Any, str]:
    """The groups that this rank is a member of, with their names. This is torch's own dict."""
    groups: dict[Any, str] = c10d._world.pg_names
    return groups


def members(group: Any) -> list[int] | None:
    """Global ranks in the group's own order; None while torch is still creating the group."""
    ranks = c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else sorted(ranks, key=ranks.__getitem__)


def blocking_call(stack: Sequence[FrameType]) -> dict[str, object]:
    """What the arguments of a thread's call say: whom it needs, its timeout, and a new group."""
    for frame in stack:
        if frame.f_globals is not vars(c10d):
            continue
        name, given = frame.f_code.co_name, frame.f_locals
        timeout = given["timeout"].total_seconds() if given.get("timeout") else None
        if name == "_new_process_group_helper":
            ranks = list(given["global_ranks_in_group"])
            # With a bound device it is split off the default group, which takes every rank.
            awaited = to_spans(ranks) if bound_device() is None else ()
            found = {"new_group": str(given["group_name"]), "members": to_spans(ranks)}
            return {**found, "awaited": awaited, "timeout": timeout}
        if name.startswith("_") or "group" not in given:
            continue
        group, side = given["group"] or default_group(), _PEER_ARGUMENTS.get(name)
        ranks = members(group) or []
        if (index := given.get(f"group_{side}")) is not None:
            ranks = [ranks[index]]
        elif side and given[side] is not None:
            ranks = [given[side]]
        return {"awaited": to_spans(ranks), "timeout": timeout or backends(group)[0].timeout}
    return {}


def backends(group: Any) -> list[Backend]:
    found = {}
    for device in group._device_types:
        backend = group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
        try:
            timeout = backend.options._timeout.total_seconds()
        except (AttributeError, RuntimeError, TypeError):
            timeout = None
        name = str(backend.name()).lower()
        found[name] = Backend(name, timeout, backend.uid if name in ("nccl", "xccl") else None)
    return list(found.values())


def store_url() -> str | None:
    """Where the ranks met, for a job that passed its own store."""
    store = c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "host"):
        return f"tcp://{f'[{store.host}]' if ':' in store.host else store.host}:{store.port}"
    return f"file://{store.path}" if hasattr(store, "path") else None


def failed_children(error: BaseException | None) -> dict[int, int]:
    """Exit statuses by pid, if this is the error with which torchrun gives up."""
    errors = sys.modules.get("torch.distributed.elastic.multiprocessing.errors")
    if errors is None or not isinstance(error, errors.ChildFailedError):
        return {}
    return {failure.pid: failure.exitcode for failure in error.failures.values()}


def was_told_to_stop(error: BaseException | None) -> bool:
    """Whether this is the error with which torchrun leaves on a signal."""
    api = sys.modules.get(_LAUNCHER_API)
    return isinstance(error, getattr(api, "SignalException", ()))


def bound_device() -> int | None:
    """The GPU that was given to ``init_process_group``."""
    device = getattr(default_group(), "bound_device_id", None)
    return None if device is None else int(device.index)


def sequence_number(group: Any) -> int:
    """How many collectives were called in a group, finished or not. This releases the GIL."""
    return int(group._get_sequence_number_for_group())


# The Flight Recorder


def enable_recorder() -> None:
    """Turn the recorder on where it is off by default, unless the user has chosen a size.

    torch reads the variable once, for the first group. After that, setting it would only mislead.
    """
    if _is_on_by_default() or default_group() or any(map(os.environ.get, _buffer_variables())):
        return
    os.environ[_buffer_variables()[0]] = str(_BUFFER_SIZE)


def enable_timing() -> bool:
    """Have NCCL time each operation from now on. False if the user has turned that off."""
    if os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1").lower() not in _TRUE:
        return False
    for group in live_groups().copy():  # the others read the variable when they are made
        with contextlib.suppress(AttributeError, RuntimeError):  # its backend has no timing
            group._enable_collectives_timing()
    return True


def buffer_size() -> int:
    """How many entries a recorder keeps. 0 where it is off."""
    name, size = environment.buffer_size(_buffer_variables())
    return size if name else _BUFFER_SIZE * _is_on_by_default()


def is_blocking_wait(backend: str) -> bool:
    """Whether the older NCCL backend runs without its watchdog, which is what keeps the status."""
    chosen = os.environ.get("TORCH_NCCL_BLOCKING_WAIT", os.environ.get("NCCL_BLOCKING_WAIT", ""))
    is_older = backend == "nccl" and recorder_kind(backend) == "device"
    return is_older and chosen.lower() in _TRUE


def recorder_fix() -> str:
    return f"set {_buffer_variables()[0]}={_BUFFER_SIZE} before the job starts"


def _release() -> tuple[int, ...]:
    """The version decides only what cannot be detected, such as defaults and variable names."""
    return tuple(int(part) for part in re.findall(r"\d+", version())[:2])


def _is_on_by_default() -> bool:
    return _release() >= (2, 10)


def _buffer_variables() -> tuple[str, ...]:
    names = environment.BUFFER_VARIABLES
    return names if _release() >= (2, 8) else names[1:]


def recorder_kind(backend: str) -> str:
    """Which recorder holds a backend's operations. ``RecorderInfo`` describes the kinds."""
    self_recording = getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", None)
    if hasattr(_native(), f"_dump_{backend}_trace"):
        return "device"
    if self_recording is not None and backend not in self_recording:
        return "hook"
    if backend == "gloo" and hasattr(_native(), "_dump_fr_trace_json"):
        return "gloo"
    return "none"


def dump_status(backend: str, kind: str) -> bytes:
    """A recorder's counters, without entries. This makes no call to the device."""
    as_json = _dump_function(backend, kind, "_json")
    if as_json:
        return bytes(as_json(False, False))
    return bytes(_dump_function(backend, kind)(False, False, False))


def dump_entries(backend: str, kind: str, *, frames: bool) -> bytes:
    """A recorder's whole ring, as a pickle: that holds the GIL a third as long as JSON does."""
    with _without_lazy_imports():
        return bytes(_dump_function(backend, kind)(True, frames, False))


@functools.cache
def _dump_function(backend: str, kind: str, suffix: str = "") -> Any:
    name = f"_dump_{backend if kind == 'device' else 'fr'}_trace{suffix}"
    function = getattr(_native(), name, None)
    return functools.partial(function, backend=backend) if function and kind == "hook" else function


def dump_file(rank: int) -> str | None:
    """Where torch's ``fr_dump_file`` handler will write, if that is settled."""
    if os.environ.get("TORCH_FR_DUMP_DYNAMIC_FILE_NAME"):
        return None
    cache = os.environ.get("XDG_CACHE_HOME", os.environ.get("HOME", "/tmp") + "/.cache")
    prefix = (
        os.environ.get("TORCH_FR_DUMP_TEMP_FILE")
        or os.environ.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
        or f"{cache}/torch/comm_lib_trace_rank_"
    )
    return f"{prefix}{rank}"


@contextlib.contextmanager
def _without_lazy_imports() -> Iterator[None]:
    """Keep this thread from importing ``torch._inductor``.

    To name frames, torch asks ``hasattr(torch, "_inductor")``, which imports some 800 modules:
    seconds of fighting for the GIL, and a race with the script's own imports. The dump has no
    switch for that, so torch's ``__getattr__`` is patched while it runs.
    """
    original = vars(torch).get("__getattr__")
    if original is None:
        yield
        return
    reader = threading.get_ident()

    def guarded(name: str) -> object:
        if threading.get_ident() == reader:
            raise AttributeError(name)
        return original(name)

    vars(torch)["__getattr__"] = guarded
    try:
        yield
    finally:
        vars(torch)["__getattr__"] = original


# The C++ worker server


def start_worker_server(path: str) -> None:
    """Start torch's server on a Unix socket, for the life of the process.

    It must never be destroyed: ``shutdown()`` can hang, and the destructor in a forked child
    aborts the parent. So one reference is leaked.
    """
    with _without_warnings():
        server = _native()._WorkerServer(path)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Silence the harmless C++ warnings of a call, which each rank would add to the job's log.

    libc10's flag is set directly, because TORCH_CPP_LOG_LEVEL is read only when torch is loaded.
    """
    try:
        library = ctypes.CDLL("libc10.so", mode=os.RTLD_NOLOAD)
        level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        level = ctypes.c_int()
    before = level.value
    level.value = max(before, _LOG_LEVEL_ERROR)
    try:
        yield
    finally:
        level.value = before


# The profiler


def on_users_profiler(callback: Callable[..., None], when_watched: Callable[[], None]) -> None:
    """Call back before any of torch's profilers is set up, and after it has stopped.

    torch announces no profiler before it is set up, so the three functions that they all go through
    are patched. Our own profiler bypasses them, so it never calls back.
    """

    def patch() -> None:
        module: Any = sys.modules[_PROFILER]

        def hooked(*args: object, **kwargs: object) -> object:
            try:
                return disable(*args, **kwargs)
            finally:
                callback(is_on=False)

        with contextlib.suppress(AttributeError):  # this torch's profiler works in another way
            for name in ("_prepare_profiler", "_enable_profiler"):
                call_before(module, name, lambda *_, **__: callback(is_on=True))
            disable, module._disable_profiler = module._disable_profiler, hooked
            when_watched()

    imports.after(_PROFILER, patch)


def profiler_is_on() -> bool:
    return bool(getattr(torch.autograd.profiler, "_is_profiler_enabled", False))


def start_profiler() -> None:
    """Bypass ``torch.profiler``, which imports inductor and sets a flag that dynamo guards on."""
    settings = torch.autograd.profiler.profile(
        use_kineto=True,
        use_device="cuda" if torch.cuda.is_initialized() else None,
        record_shapes=False,
        experimental_config=torch._C._profiler._ExperimentalConfig(profile_all_threads=True),
    )
    torch._C._autograd._prepare_profiler(settings.config(), settings.kineto_activities)
    torch._C._autograd._enable_profiler(settings.config(), settings.kineto_activities)


def profiler_stops_safely() -> bool:
    """Older torch frees a profile's events while other threads' callbacks may still use them."""
    return _release() >= (2, 14)


def stop_profiler() -> Any:
    if not profiler_stops_safely():
        # Let no new callback begin, and give those that have begun the time to return.
        with _without_warnings():
            cpu = torch._C._profiler.ProfilerActivity.CPU
            torch._C._autograd._toggle_collection_dynamic(False, {cpu})
        time.sleep(_CALLBACK_GRACE)
    return torch._C._autograd._disable_profiler()


# Older Gloo's sends and receives


def gloo_counts() -> dict[str, int]:
    """Each Gloo group's own count of operations, including those that the recorder leaves out."""
    found, cpu = {}, torch.device("cpu")
    for group, name in live_groups().copy().items():
        try:
            found[name] = group._get_backend(cpu)._get_sequence_number_for_group()
        except (AttributeError, RuntimeError):
            continue
    return found
