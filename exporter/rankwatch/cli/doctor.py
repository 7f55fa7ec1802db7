"""``rankwatch doctor``: what can and cannot be seen here, and how to fix it."""

import importlib.metadata
import os
import shutil
import stat
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from rankwatch import runtime
from rankwatch.cli import remote
from rankwatch.dumps import Unusable
from rankwatch.log import printable
from rankwatch.options import DEFAULT_INCIDENT_BYTES, Address, Options, default_incident_dir
from rankwatch.probe import environment
from rankwatch.probe.service import PR_SET_PTRACER, start_thread
from rankwatch.records.checks import DIRECTORY_ANSWERS_WITHIN, Check, check_torch

# This imitates a worker: it is not py-spy's child, and allows py-spy's parent to trace it.
_PTRACE_TARGET = (
    f"import ctypes, os; ctypes.CDLL(None).prctl({PR_SET_PTRACER}, os.getppid(), 0, 0, 0); "
    "print(flush=True); os.read(0, 1)"
)


def of_this_host(options: Options) -> list[Check]:
    if sys.platform != "linux":
        return [Check("system", "problem", f"this is {sys.platform}", "workers need Linux")]
    checks = [_torch(), _recorder(), _ptrace()]
    incidents = options.incident_dir or default_incident_dir()
    checks.append(_of_directory("incidents", incidents, lambda path: _incident_dir(path, options)))
    if environment.SITE_PYTHON in os.environ or environment.is_disabled():
        checks.append(_site())
    if options.targets_dir:
        checks.append(_of_directory("targets", options.targets_dir, _targets_dir))
    try:
        agent_dir = runtime.open_agent_dir(options)
        agent_dir.remove_if_unused()
    except runtime.SetupError as error:
        return [*checks, Check.failed("runtime", str(error)), _port(options.listen)]
    checks.append(Check("runtime", "ok", f"workers and agent meet in {agent_dir.path}"))
    # Outside its job, nobody knows which port an agent has taken, or which variables it had.
    agents = [agent for agent in runtime.running_agents(options) if not agent.listen.port]
    if agent_dir.agent().alive and (agent_dir.listen.port or agent_dir.slurm_job):
        agents = [agent_dir]
    if not agents:
        peers = Check("peers", "note", "checked only while a job runs")
        return [*checks, *_host_evidence(), _port(options.listen), peers]
    for agent in [agent for agent in agents if agent.slurm_job == options.run] or agents:
        url, trust = remote.on_this_host(agent, options)
        checks += of_agent(url, options.run, trust)
    return checks


def of_agent(url: str, run: str | None, trust: remote.Trust) -> list[Check]:
    try:
        reply = remote.get(url, "/doctor", {"run": run}, trust)
        found = msgspec.json.decode(reply, type=list[Check])
    except (Unusable, msgspec.MsgspecError) as error:
        return [Check.failed("agent", str(error))]
    return [Check("agent", "ok", f"answers at {url}"), *found]


def as_text(checks: Sequence[Check]) -> str:
    lines = []
    for check in checks:
        lines.append(f"{check.result:<8} {check.name:<10} {check.detail}")
        if check.fix:
            lines.append(f"{'':<19} fix: {check.fix}")
    return "\n".join(map(printable, lines))


def _host_evidence() -> list[Check]:
    """A running agent reports these itself, since it may have other rights than this command."""
    from rankwatch.agent.sources.host import checks  # the agent is slow to import

    return checks.without_agent()


def _torch() -> Check:
    try:
        return check_torch(importlib.metadata.version("torch"))
    except importlib.metadata.PackageNotFoundError:
        return Check("torch", "note", "not in this environment; only the workers need it")


def _site() -> Check:
    """Whether the variables of ``rankwatch env`` would export a job that started here."""
    python = os.environ.get(environment.SITE_PYTHON, "")
    if environment.is_disabled():
        return Check("site", "problem", "no job is exported", f"unset {environment.DISABLE}")
    if not any(type(finder).__name__ == "_RankwatchFinder" for finder in sys.meta_path):
        why = "PYTHONPATH lacks rankwatch's directory, or has another sitecustomize ahead of it"
        return Check("site", "problem", why, 'put it first again: eval "$(rankwatch env)"')
    if not os.access(python, os.X_OK):
        why = f"{python} is not here, so an agent runs on the job's own Python"
        return Check("site", "note", why, "install rankwatch there, or mount the site's")
    return Check("site", "ok", f"every torch job is exported, by an agent on {python}")


def _recorder() -> Check:
    name, size = environment.buffer_size()
    if name is None:
        return Check("recorder", "ok", "on by default, or turned on by rankwatch")
    if size:
        return Check("recorder", "ok", f"on, with {name}={os.environ[name]}")
    return Check("recorder", "problem", f"off, by {name}={os.environ[name]}", f"unset {name}")


def _ptrace() -> Check:
    program = runtime.find_program("py-spy")
    if program is None:
        return Check("ptrace", "problem", "py-spy is not installed", "pip install py-spy")
    worker = [sys.executable, "-I", "-c", _PTRACE_TARGET]
    with subprocess.Popen(worker, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        assert target.stdout
        target.stdout.readline()
        command = [program, "dump", "--nonblocking", "--pid", str(target.pid)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    if done.returncode == 0:
        return Check("ptrace", "ok", "py-spy can read a worker's stacks")
    why = " ".join(done.stderr.split())[:150]
    fix = "add the capability SYS_PTRACE, or set the sysctl kernel.yama.ptrace_scope to 1"
    return Check("ptrace", "problem", f"no stacks under a held GIL: {why}", fix)


def _of_directory(name: str, directory: Path, check: Callable[[Path], Check]) -> Check:
    found: list[Check] = []
    start_thread(lambda: found.append(check(directory))).join(DIRECTORY_ANSWERS_WITHIN)
    return found[0] if found else Check.silent(name, directory)


def _incident_dir(directory: Path, options: Options) -> Check:
    if problem := runtime.incident_dir_problem(Options(incident_dir=directory)):
        return Check.failed("incidents", problem)
    free = shutil.disk_usage(directory).free
    detail = f"saved in {directory}, which has {free >> 20} MB free"
    if free < min(options.incident_bytes or DEFAULT_INCIDENT_BYTES, 100 << 20):
        return Check("incidents", "problem", detail, "free space there, or change --incident-dir")
    return Check("incidents", "ok", detail)


def _targets_dir(directory: Path) -> Check:
    if problem := runtime.targets_dir_problem(directory):
        return Check.failed("targets", problem)
    real = directory.resolve()
    for path in (real, *real.parents):
        if not path.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH):
            fix = "unless Prometheus runs as that user or mounts the directory, choose another"
            return Check("targets", "note", f"only its owner can enter {path}", fix)
    return Check("targets", "ok", f"agents can list themselves in {directory}")


def _port(listen: Address) -> Check:
    try:
        runtime.bind(listen).close()
    except runtime.SetupError as error:
        return Check.failed("port", str(error))
    what = f"{listen} is free" if listen.port else "an agent takes any free port"
    return Check("port", "ok", f"{what}, and no agent runs yet")
