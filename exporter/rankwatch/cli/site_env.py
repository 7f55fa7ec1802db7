"""``rankwatch env``: the variables that export every job started under them, in each format.

Only the plain format is made for the environment at hand. The others are saved once, and work
out at each use how to keep the user's own PYTHONPATH and options.
"""

import json
import os
import re
import shlex
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from rankwatch import runtime
from rankwatch.options import Options, variable
from rankwatch.probe import directories, environment
from rankwatch.probe.supervisor import Warn

_HEADING = "# Exports every torch job to Prometheus. Written by `rankwatch env`."
_BOOT = shlex.quote(environment.BOOT_DIR)
# It goes first even if it is there already, or the user's sitecustomize would hide ours.
_PREPEND = f"""\
case ${{PYTHONPATH-}} in
  {_BOOT} | {_BOOT}:*) ;;
  *) PYTHONPATH={_BOOT}${{PYTHONPATH:+:$PYTHONPATH}} ;;
esac"""


def text(format_name: str, options: Options, given: Mapping[str, object]) -> str:
    """Only the options that were given are printed, so that the others keep their defaults."""
    variables = options.as_environment(only=given)
    variables[environment.SITE_PYTHON] = sys.executable
    for name, value in {"PYTHONPATH": environment.BOOT_DIR, **variables}.items():
        if not value.isprintable():
            raise ValueError(f"{name}: cannot use {value!r}: expected one line of plain text")
    return "\n".join(FORMATS[format_name](variables))


def check(format_name: str, options: Options, warn: Warn) -> None:
    """Prepare the targets directory, and warn of what would keep some user's job unwatched."""
    if format_name == "pod":  # its paths are another container's, and a pod has its own ports
        return
    directories.check_targets(options, warn, for_all_users=True)
    if format_name == "shell":  # it may run before every task, and may be for one user
        return
    if options.listen.port == 0 and not options.targets_dir:
        warn("listen", "Prometheus cannot know which port --listen :0 takes; add --targets-dir")
    if options.listen.port and not options.targets_dir:
        warn(
            "listen",
            f"only one user of a host can have port {options.listen.port}; "
            "if users share hosts, give --listen :0 and --targets-dir",
        )
    for path in (environment.BOOT_DIR, sys.executable):
        if closed := _closed_to_others(Path(path)):
            warn("closed", f"other users cannot enter {closed}; install rankwatch where they can")
    importing = [sys.executable, "-I", "-c", "import rankwatch.agent.serve"]
    if subprocess.run(importing, capture_output=True, check=False).returncode:
        warn("python", f"{sys.executable} alone cannot run the agent; install rankwatch in a venv")


def _closed_to_others(path: Path) -> Path | None:
    folders = (*path.parents, *path.resolve().parents)
    return next((folder for folder in folders if not folder.stat().st_mode & stat.S_IXOTH), None)


def _shell(variables: Mapping[str, str]) -> Iterator[str]:
    """For a shell's eval and as a task prolog's output.

    Slurm knows no quotes, and skips the lines that do not start with ``export``. So a value that
    needs quotes is written twice: for the shell, and for Slurm in a text that the shell skips.
    """
    path = environment.python_path(os.environ)
    for name, value in {"PYTHONPATH": path, **variables}.items():
        if shlex.quote(value) == value:
            yield f"export {name}={value}"
        elif value.isprintable():
            yield f"{name}={shlex.quote(value)}; export {name}"
            yield f": <<'FOR_SLURM'\nexport {name}={value}\nFOR_SLURM"
        else:
            raise ValueError(f"{name}: cannot use {value!r}: expected one line of plain text")


def _profile(variables: Mapping[str, str]) -> Iterator[str]:
    yield from (_HEADING, *_assignments(variables))
    yield f"export PYTHONPATH {' '.join(variables)}"


def _prolog(variables: Mapping[str, str]) -> Iterator[str]:
    """It starts no Python, since a task prolog that fails or is slow does that to the job."""
    yield from ("#!/bin/sh", _HEADING, *_assignments(variables))
    for name in ("PYTHONPATH", *variables):
        yield f"printf 'export {name}=%s\\n' \"${name}\""


def _epilog(variables: Mapping[str, str]) -> Iterator[str]:
    """Only a job that has an agent of its own starts Python here."""
    of_site = variables.get(variable("runtime_dir"))
    roots = [f'{parent}/rankwatch-"$(id -u)"' for parent in runtime.SHARED_PARENTS]
    roots = [
        '"${RANKWATCH_RUNTIME_DIR:-/dev/null}"',
        *([shlex.quote(of_site)] if of_site else roots),
    ]
    python = shlex.quote(variables[environment.SITE_PYTHON])
    yield f"""\
#!/bin/sh
# Lets Prometheus see how a torch job ended. Written by `rankwatch env`.
for root in {" ".join(roots)}; do
  for agent in "$root"/*:0@"$SLURM_JOB_ID"; do
    [ ! -O "$agent" ] || {python} -I -m rankwatch.cli.epilog "$agent"
  done
done
exit 0"""


def _assignments(variables: Mapping[str, str]) -> Iterator[str]:
    yield _PREPEND
    for name, value in variables.items():
        unless_set = "" if name == environment.SITE_PYTHON else f'[ -n "${{{name}-}}" ] || '
        yield f"{unless_set}{name}={shlex.quote(value)}"


def _module(variables: Mapping[str, str]) -> Iterator[str]:
    """Tcl, which Lmod reads too. Unloading leaves alone a variable that the user has set."""

    def word(value: str) -> str:
        return re.sub(r"([^\w/.,:=@+-])", r"\\\1", value)

    yield from ("#%Module", _HEADING)
    yield 'module-whatis "Exports every torch job to Prometheus"'
    yield f"prepend-path PYTHONPATH {word(environment.BOOT_DIR)}"
    for name, value in variables.items():
        setting = f"setenv {name} {word(value)}"
        is_ours = f"![info exists env({name})] || [string equal $env({name}) {word(value)}]"
        yield setting if name == environment.SITE_PYTHON else f"if {{{is_ours}}} {{ {setting} }}"


def _pod(variables: Mapping[str, str]) -> Iterator[str]:
    """Kubernetes expands ``$(NAME)`` in a value, and reads ``$$`` as ``$``."""
    yield "# For the training container. If its image sets PYTHONPATH, add that after a colon."
    yield "env:"
    for name, value in {"PYTHONPATH": environment.BOOT_DIR, **variables}.items():
        quoted = json.dumps(value.replace("$", "$$"), ensure_ascii=False)
        yield f"  - {{name: {name}, value: {quoted}}}"


FORMATS: dict[str, Callable[[Mapping[str, str]], Iterator[str]]] = {
    "shell": _shell,
    "profile": _profile,
    "prolog": _prolog,
    "epilog": _epilog,
    "module": _module,
    "pod": _pod,
}
