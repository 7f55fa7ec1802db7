"""Keeping the host's agent running for as long as a job needs it."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rankwatch import runtime
from rankwatch.probe import environment

Warn = Callable[[str, str], None]

_PACKAGE_PARENT = str(Path(__file__).parents[2])
_SPAWN_TIMEOUT = 10.0
_SIDECAR_GRACE = 30.0
_QUICK_RESTARTS = 3
_MAX_BACKOFF = 60.0


class Keeper:
    """Call ``check`` about once a second. Many keepers may look after one agent."""

    def __init__(self, place: runtime.Place, *, may_spawn: bool, warn: Warn) -> None:
        self._place = place
        self._may_spawn = may_spawn
        self._warn = warn
        self._began = time.monotonic()
        self._seen: runtime.AgentState | None = None
        self._tries = 0
        self._next_try = 0.0

    def check(self) -> None:
        agent, now = self._place.agent(), time.monotonic()
        if agent.alive:
            self._seen = agent
            if now > self._next_try + _MAX_BACKOFF:
                self._tries = 0
        elif not self._may_spawn or (self._seen and self._seen.standalone):
            # Taking the port would keep the user's service from coming back.
            if self._seen or now - self._began > _SIDECAR_GRACE:
                self._warn(
                    "agent",
                    f"no agent is running for {self._place.listen}, so nothing is exported; "
                    f"start it with: rankwatch agent --listen {self._place.listen}",
                )
        elif now >= self._next_try:
            if self._seen and not agent.finished:
                self._warn(
                    "agent",
                    "the agent stopped and is being started again; if it keeps stopping, "
                    f"the reason is in {self._place.path / runtime.AGENT_LOG}",
                )
            self._tries += 1
            self._next_try = now + min(2 ** min(self._tries - _QUICK_RESTARTS, 8), _MAX_BACKOFF)
            self._spawn()

    def _spawn(self) -> None:
        try:
            runtime.bind(self._place.listen).close()
            subprocess.run(
                [sys.executable, "-m", "rankwatch.agent", str(self._place.path)],
                # The agent may outlive the job, so it gets none of the job's terminal or pipes.
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                cwd="/",
                env=_agent_environment(),
                timeout=_SPAWN_TIMEOUT,
                check=True,
            )
        except runtime.SetupError as error:
            if not self._place.agent().alive:  # another rank's agent may have been quicker
                self._warn("agent", f"{error}. Training goes on without an agent")
        except subprocess.TimeoutExpired:
            pass  # a slow file system; the next check tries again
        except (OSError, subprocess.CalledProcessError) as error:
            self._warn(
                "agent",
                f"the agent did not start ({error}); to see why, run: "
                f"rankwatch agent --listen {self._place.listen}",
            )
        else:
            self._seen = runtime.AgentState(alive=True)


def _agent_environment() -> dict[str, str]:
    """The job's variables without its options: the next job may share this agent."""
    environ = dict(os.environ)
    path = [os.path.abspath(entry) for entry in environment.user_python_path(environ)]
    kept = {name: value for name, value in environ.items() if not name.startswith("RANKWATCH_")}
    return {**kept, "PYTHONPATH": os.pathsep.join([*path, _PACKAGE_PARENT])}
