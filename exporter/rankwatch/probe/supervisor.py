"""Keeping the host's agent running for as long as a job needs it."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rankwatch import proc, runtime
from rankwatch.options import TLS_OPTIONS, Options, variable
from rankwatch.probe import environment

Warn = Callable[[str, str], None]

_PACKAGE_PARENT = str(Path(__file__).parents[2])
_SPAWN_TIMEOUT = 10.0
_SIDECAR_GRACE = 30.0
_QUICK_RESTARTS = 10
_MAX_BACKOFF = 60.0
# A scheduler stops and continues a job's processes one by one, so a brief stop means nothing.
_STOPPED_GRACE = 1.5
_MAX_CHECK_GAP = 3.0
# A port that becomes free is left this long, so that another user's crashed agent can retake it.
_PORT_GRACE = 5.0
_RESTORE_GRACE = 10.0


class Supervisor:
    """Call ``check`` about once a second. Many supervisors may look after one agent."""

    def __init__(self, agent_dir: runtime.AgentDir, options: Options, *, warn: Warn) -> None:
        self._agent_dir = agent_dir
        self._agent_file = agent_dir.path / runtime.AGENT_FILE
        self._options = options
        self._warn = warn
        self._began = time.monotonic()
        self._seen: runtime.AgentState | None = None
        self._seen_at = -math.inf
        self._tries = 0
        self._next_try = 0.0
        self._port_free_since = -math.inf
        self._stopped_since: float | None = None
        self._checked_at = -math.inf

    def check(self) -> None:
        agent, now = self._agent_dir.agent(), time.monotonic()
        if agent.alive:
            # An agent that has only just taken its lock has yet to say how it runs.
            if self._options.tls_cert_file and not agent.tls and agent == self._seen:
                self._warn("tls", runtime.without_tls(self._agent_dir.listen))
            elif agent.tls and not (self._options.tls_cert_file or agent.standalone):
                self._warn(
                    "tls",
                    f"another job's agent on {self._agent_dir.listen} speaks only TLS, so this "
                    "job's other hosts cannot reach it; give this job the same --tls-cert-file, "
                    "or another port with --listen",
                )
            if (wanted := self._agent_dir.listen.port) and agent.port not in (wanted, 0):
                self._warn(
                    "port",
                    f"port {wanted} is in use, so this job's agent is on port {agent.port}, where "
                    "Prometheus finds it through the targets directory; give --listen :0 to "
                    "always take a free port",
                )
            self._seen, self._seen_at = agent, now
            self.wake(agent)
            if now > self._next_try + _MAX_BACKOFF:
                self._tries = 0
        elif now - self._seen_at < _RESTORE_GRACE and not self._agent_file.exists():
            pass  # a cleaner has removed it, and the agent is about to write it again
        elif not self._options.spawn_agent or (self._seen and self._seen.standalone):
            # Start no agent: taking the port would keep the user's service from coming back.
            if self._seen or now - self._began > _SIDECAR_GRACE:
                self._warn(
                    "agent",
                    f"no agent is running for {self._agent_dir.listen}, so nothing is exported; "
                    f"start it with: rankwatch agent --listen {self._agent_dir.listen}",
                )
        elif now >= self._next_try and self._may_take_port(now):
            if self._seen and not agent.finished:
                self._warn(
                    "agent",
                    "the agent stopped and is being started again; if it keeps stopping, "
                    f"the reason is in {self._agent_dir.path / runtime.AGENT_LOG}",
                )
            self._tries += 1
            self._next_try = now + min(2 ** min(self._tries - _QUICK_RESTARTS, 8), _MAX_BACKOFF)
            self._spawn()

    def wake(self, agent: runtime.AgentState) -> None:
        """Continue an agent that was stopped while its jobs run on, unless it is a sidecar."""
        now = time.monotonic()
        we_were_stopped, self._checked_at = now - self._checked_at > _MAX_CHECK_GAP, now
        if (
            agent.standalone
            or not agent.pid
            or not proc.is_stopped(agent.pid)
            or self._is_suspended()
        ):
            self._stopped_since = None
        elif self._stopped_since is None or we_were_stopped:
            self._stopped_since = now
        elif now - self._stopped_since >= _STOPPED_GRACE:
            self._stopped_since = None
            with contextlib.suppress(OSError):
                os.kill(agent.pid, signal.SIGCONT)
                self._warn(
                    "agent-stopped",
                    "the agent was stopped by a signal while the job ran on, and is continued; "
                    "to control it yourself, run `rankwatch agent` and give --no-spawn-agent",
                )

    def _is_suspended(self) -> bool:
        """Whether all workers are stopped too. A running agent would report them as frozen."""
        with contextlib.suppress(OSError):
            workers = list(self._agent_dir.path.glob("worker-*"))
            # If we are a worker, one is running. Opening our own journal would also drop its lock.
            if not any(path.name.startswith(f"worker-{os.getpid()}-") for path in workers):
                pids = list(filter(None, map(runtime.journal_holder, workers)))
                return bool(pids) and all(map(proc.is_stopped, pids))
        return False

    def _may_take_port(self, now: float) -> bool:
        try:
            runtime.bind(self._agent_dir.listen).close()
        except runtime.SetupError as error:
            if self._agent_dir.agent().alive:  # another rank's agent was quicker
                return False
            if self._seen:  # a killed agent loses its lock a moment before its port
                self._seen = None
                return False
            if isinstance(error, runtime.PortInUse) and self._options.targets_dir:
                return True  # it takes another port, and lists that
            self._port_free_since = math.inf
            self._warn(
                "agent",
                f"{error}. Training goes on without an agent, and what answers there is not "
                "about this job. Users can share a host with --listen :0 and --targets-dir",
            )
            return False
        self._port_free_since = min(self._port_free_since, now)
        return now - self._port_free_since >= _PORT_GRACE

    def _spawn(self) -> None:
        may_move = ["--may-move"] * bool(self._options.targets_dir)
        try:
            subprocess.run(
                [*_agent_python(), "-m", "rankwatch.agent", str(self._agent_dir.path), *may_move],
                # The agent may outlive the job, so it gets none of the job's terminal or pipes.
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                cwd="/",
                env=_agent_environment(self._options),
                timeout=_SPAWN_TIMEOUT,
                check=True,
            )
        except subprocess.TimeoutExpired:
            pass  # a slow file system; the next check tries again
        except (OSError, subprocess.CalledProcessError) as error:
            self._warn(
                "agent",
                f"the agent did not start ({error}); to see why, run: "
                f"rankwatch agent --listen {self._agent_dir.listen}",
            )
        else:
            self._seen, self._seen_at = runtime.AgentState(alive=True), time.monotonic()


def _agent_python() -> list[str]:
    """The site's Python must not see the job's PYTHONPATH, which may be for another version.

    A container may have inherited its name without the program.
    """
    of_site = os.environ.get(environment.SITE_PYTHON, "")
    is_other = of_site != sys.executable and os.access(of_site, os.X_OK)
    return [of_site, "-E"] if is_other else [sys.executable]


def _agent_environment(options: Options) -> dict[str, str]:
    """Of the job's options only those of TLS are passed on, as other jobs may share the agent."""
    environ = dict(os.environ)
    path = [os.path.abspath(entry) for entry in environment.user_python_path(environ)]
    kept = {name: value for name, value in environ.items() if not name.startswith("RANKWATCH_")}
    kept |= {variable(n): str(file) for n in TLS_OPTIONS if (file := getattr(options, n))}
    return {**kept, "PYTHONPATH": os.pathsep.join([*path, _PACKAGE_PARENT])}
