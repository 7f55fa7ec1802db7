"""Taking a worker's whole trace, by the best way that is open."""

from __future__ import annotations

import asyncio
import contextlib
import os
from enum import Enum, auto
from pathlib import Path

from rankwatch.agent import memory
from rankwatch.agent.recorders import torchcomms
from rankwatch.agent.recorders.in_flight import InFlightTracker
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers.worker import Worker
from rankwatch.records import RecordError
from rankwatch.records.dump import Dump, read_dump
from rankwatch.records.trace import Part, Trace

_PROBE_PATIENCE = 1.1
_FILE_PATIENCE = 0.8


class Depth(Enum):
    PLAIN = auto()
    """Without frames, so without the GIL where torch allows."""
    FRAMES = auto()
    """With frames, or not at all."""
    BEST = auto()


async def take_packed(worker: Worker, depth: Depth = Depth.BEST, *, asked: bool = True) -> bytes:
    return await memory.in_turn((await take(worker, depth, asked=asked)).pack)


async def rescue(worker: Worker) -> None:
    """Another rank has died, so the launcher is about to end this one."""
    for backend, ledger in list(worker.sampler.ledgers.items()):
        if ledger.kind == "device" and worker.profile.settings.nccl_entries == "off":
            continue
        with contextlib.suppress(Unavailable, RecordError):
            worker.remains.rescued[backend] = await _through_server(worker, ledger)


async def take(worker: Worker, depth: Depth = Depth.BEST, *, asked: bool = True) -> Trace:
    profile, parts, missing = worker.profile, [], {}
    groups = {**profile.destroyed, **profile.groups}
    if worker.has_ended and (left := await memory.in_turn(worker.remains.parts)):
        return Trace(profile.run, profile.rank, tuple(left.values()), groups, {})
    worker.require_running()
    version = profile.torch.version if profile.torch else ""
    for backend, recorder in list(profile.recorders.items()):
        try:
            if recorder.kind == "none":
                raise Unavailable(f"torch {version} does not record {backend}")
            if not recorder.on:
                raise Unavailable("the Flight Recorder is off; set TORCH_FR_BUFFER_SIZE=2000")
            ledger = worker.sampler.ledgers[backend]
            if ledger.kind == "device" and not (asked or _may_read_device(worker)):
                raise Unavailable(f"{backend}'s entries are read unasked only from a stalled rank")
            parts.append(await _take_part(worker, ledger, depth))
        except (Unavailable, RecordError) as error:
            missing[backend] = str(error)
    if not parts:
        raise Unavailable("; ".join(missing.values()) or "it has no process group yet")
    if depth is Depth.FRAMES and not any(part.frames for part in parts):
        raise Unavailable("its frames cannot be read")
    return Trace(profile.run, profile.rank, tuple(parts), groups, missing)


def _may_read_device(worker: Worker) -> bool:
    """A rank with nothing in flight may be capturing a CUDA graph."""
    return worker.profile.settings.nccl_entries != "off" and worker.view().is_waiting


async def _take_part(worker: Worker, ledger: InFlightTracker, depth: Depth) -> Part:
    sampler, backend = worker.sampler, ledger.backend
    has_fallback = sampler.server_handler(ledger) is not None
    plain = None
    if has_fallback and (depth is Depth.PLAIN or ledger.kind == torchcomms.KIND):
        return await _through_server(worker, ledger)
    frames = depth is not Depth.PLAIN
    if ledger.kind == "device" and has_fallback:
        # If the device's driver hangs, let it hang a C++ thread and not one that holds the GIL.
        plain = await _through_server(worker, ledger)
    if not sampler.probe_is_late:
        with contextlib.suppress(asyncio.TimeoutError, Unavailable):
            patience = _PROBE_PATIENCE if has_fallback else 2 * _PROBE_PATIENCE
            dump = await asyncio.wait_for(
                sampler.read_through_probe(ledger, frames=frames), patience
            )
            return Part.of(backend, dump, frames=frames)
    if depth is Depth.FRAMES:
        raise Unavailable("Python cannot run in the worker")
    if ledger.kind == "hook" and (whole := await _through_dump_file(worker, backend)):
        return Part.of(backend, whole, frames=False)
    return plain or await _through_server(worker, ledger)


async def _through_server(worker: Worker, ledger: InFlightTracker) -> Part:
    dump = await worker.sampler.read_through_server(ledger)
    return Part.of(ledger.backend, dump, frames=False, complete=ledger.kind != "hook")


async def _through_dump_file(worker: Worker, backend: str) -> Dump | None:
    """Without the GIL, a hooked recorder gives up its finished entries only into torch's file."""
    process, name = worker.member.process, worker.profile.dump_file
    if not process or not name or "fr_dump_file" not in (worker.sampler.handlers or ()):
        return None
    # Through /proc, because the worker may have other mounts and another working directory.
    path = Path(f"/proc/{process.pid}/{'root' if os.path.isabs(name) else 'cwd'}/{name}")
    async with worker.sampler.dump_file_in_use:
        # A file that is there is the dump of an earlier timeout, which is the user's evidence.
        # It may be on a network file system that hangs, so it is touched only from threads.
        if await asyncio.to_thread(os.path.lexists, path):
            return None
        with contextlib.suppress(OSError, Unavailable):
            await worker.sampler.server.call("fr_dump_file", backend=backend)
            deadline = asyncio.get_running_loop().time() + _FILE_PATIENCE
            while asyncio.get_running_loop().time() < deadline:
                await asyncio.sleep(0.05)
                with contextlib.suppress(FileNotFoundError, RecordError):  # not yet written
                    return await asyncio.to_thread(_take_away, path)
    return None


def _take_away(path: Path) -> Dump:
    dump = read_dump(path.read_bytes())
    path.unlink()
    return dump
