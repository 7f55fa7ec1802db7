"""Holding back a timer server's kill until the agent has the worker's trace and stack.

This runs in the server's process, usually torchrun, which calls it ten times a second.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rankwatch import proc, runtime

_MAX_DELAY = 4.0


def capture(agent_dir: runtime.AgentDir, run_id: str, expired: Mapping[int, Iterable[Any]]) -> None:
    requests = []
    for pid, timers in expired.items():
        # The timer may be a DataLoader worker's, and the job may have chosen another port.
        pids = [int(pid), *proc.ancestors(int(pid))]
        found = (path for p in pids for path in agent_dir.path.parent.glob(f"*/worker-{p}-*"))
        directory = next(found, None)
        if directory and runtime.AgentDir(directory.parent, agent_dir.listen).agent().alive:
            with contextlib.suppress(OSError):
                requests.append(_request(directory, run_id, [_fields(timer) for timer in timers]))
    deadline = time.monotonic() + _MAX_DELAY
    while any(map(os.path.exists, requests)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _request(directory: Path, run_id: str, timers: list[dict[str, Any]]) -> Path:
    expiry = {
        "run_id": str(run_id),
        "scopes": [str(timer.get("scope_id"))[:100] for timer in timers],
        "kills": any(timer.get("signal", 1) > 0 for timer in timers),
        "at": min((timer.get("expiration_time", 0) for timer in timers), default=0) or time.time(),
    }
    path = directory / runtime.EXPIRED
    runtime.write_atomically(path, json.dumps(expiry, ensure_ascii=False).encode(errors="replace"))
    return path


def _fields(timer: Any) -> dict[str, Any]:
    """torch passes each timer as JSON, and its older releases the scope alone."""
    text = timer.to_json() if hasattr(timer, "to_json") else timer
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(fields := json.loads(text), dict):
            return fields
    return {"scope_id": text}
