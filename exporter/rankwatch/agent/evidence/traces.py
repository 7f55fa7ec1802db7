"""Taking a worker's whole trace, in the best way that works."""

import asyncio
import contextlib
import os
from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path

from rankwatch.agent import memory
from rankwatch.agent.recorders.base import Recorder
from rankwatch.agent.recorders.requests import Read, Request
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers.worker import Worker
from rankwatch.records import RecordError
from rankwatch.records.dump import Dump, read_dump
from rankwatch.records.trace import Part, Trace

_PROBE_TIMEOUT = 1.1
_FILE_TIMEOUT = 0.8
_CHECK_EVERY = 0.1
_AGENT_SECONDS_PER_ENTRY = 0.0005  # five times what an idle core needs
_IS_OFF = "the Flight Recorder is off; set TORCH_FR_BUFFER_SIZE=2000"


class Depth(Enum):
    PLAIN = auto()
    """Without frames, so without the GIL where torch allows."""
    FRAMES = auto()
    """With frames, or not at all."""
    BEST = auto()


def deadline(workers: Collection[Worker]) -> float:
    """For the traces of one host's workers, beyond what any question takes. The workers make
    theirs side by side, and the agent then goes through them one by one."""
    requests = [one.probe_request(frames=True) for worker in workers for one in worker.recorders()]
    slowest = max((request.takes for request in requests), default=0.0)
    return slowest + _AGENT_SECONDS_PER_ENTRY * sum(request.entries for request in requests)


async def take_packed(worker: Worker, depth: Depth = Depth.BEST, *, asked: bool = True) -> bytes:
    return await memory.one_at_a_time((await take(worker, depth, asked=asked)).pack)


async def take(worker: Worker, depth: Depth = Depth.BEST, *, asked: bool = True) -> Trace:
    info, parts = worker.info, []
    view = worker.outcome.last_view if worker.outcome else worker.view()
    groups = info.destroyed | {found.group.name: found.group for found in view.progress.groups}
    if worker.has_ended and (saved := await memory.one_at_a_time(worker.saved_traces)):
        return Trace(info.run, info.rank, tuple(saved), groups, {})
    worker.require_running()
    version = info.torch.version if info.torch else ""
    missing = {name: f"torch {version} does not record {name}" for name in info.unrecorded}
    missing |= dict.fromkeys(info.switched_off, _IS_OFF)
    for recorder in worker.recorders():
        try:
            # A rank with nothing in flight may be capturing a CUDA graph, which a read can break.
            is_stalled = recorder.may_read_unasked and worker.view().progress.is_waiting
            if recorder.calls_device and not (asked or is_stalled):
                name = recorder.backend
                raise Unavailable(f"{name}'s entries are read unasked only from a stalled rank")
            parts.append(await _take_part(worker, recorder, depth))
        except (Unavailable, RecordError) as error:
            missing[recorder.backend] = str(error)
    if not parts:
        raise Unavailable("; ".join(missing.values()) or "it has no process group yet")
    if depth is Depth.FRAMES and not any(part.frames for part in parts):
        raise Unavailable("its frames cannot be read")
    return Trace(info.run, info.rank, tuple(parts), groups, missing)


async def _take_part(worker: Worker, recorder: Recorder, depth: Depth) -> Part:
    plain = None
    if recorder.handler and depth is Depth.PLAIN:  # it is only saved, and a later read is used
        request = recorder.trace_request()
        return await request.send_for(worker.client, request.as_part)
    if recorder.handler and not recorder.probe_can_read:
        return await worker.read_trace(recorder.trace_request())
    if recorder.handler and recorder.calls_device:
        # If the GPU's driver hangs, let it hang a C++ thread and not one that holds the GIL.
        plain = await worker.read_trace(recorder.trace_request())
    request = recorder.probe_request(frames=depth is not Depth.PLAIN)
    with contextlib.suppress(Unavailable):
        return await _unless_silent(
            worker, request, _PROBE_TIMEOUT * (1 if recorder.handler else 2)
        )
    if depth is Depth.FRAMES:
        raise Unavailable("Python cannot run in the worker")
    request = recorder.trace_request()
    if request.gives is Read.UNFINISHED and (dump := await _through_dump_file(worker, recorder)):
        return Part.of(recorder.backend, dump.source, frames=False)
    return plain or await worker.read_trace(request)


async def _unless_silent(worker: Worker, request: Request, limit: float) -> Part:
    """Only the worker's own delay counts, and not the wait for the agent to parse other replies."""
    reading = asyncio.create_task(worker.read_trace(request))
    try:
        while not (await asyncio.wait([reading], timeout=_CHECK_EVERY))[0]:
            if worker.client.probe.silence() > limit:
                raise Unavailable("Python cannot run in the worker")
        return reading.result()
    finally:
        reading.cancel()


async def _through_dump_file(worker: Worker, recorder: Recorder) -> Dump | None:
    """Some recorders give their finished entries without the GIL only into torch's dump file."""
    client, name = worker.client, worker.info.dump_file
    if not client.process or not name or "fr_dump_file" not in (client.server.handlers or ()):
        return None
    path = Path(client.process.path_to(name))
    async with client.dump_file_in_use:
        # A file that is there is the dump of an earlier timeout, which is the user's evidence.
        # It may be on a network file system that hangs, so it is touched only from threads.
        if await asyncio.to_thread(os.path.lexists, path):
            return None
        with contextlib.suppress(OSError, Unavailable):
            await client.server.call("fr_dump_file", {"backend": recorder.backend})
            until = worker.clock() + _FILE_TIMEOUT + recorder.probe_request().takes
            while worker.clock() < until:
                await asyncio.sleep(0.05)
                with contextlib.suppress(FileNotFoundError, RecordError):  # not yet written
                    return await asyncio.to_thread(_take_away, path)
    return None


def _take_away(path: Path) -> Dump:
    dump = read_dump(path.read_bytes())
    path.unlink()
    return dump
