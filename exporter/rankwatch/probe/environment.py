"""The variables that bring the probe into the Python processes that a command starts."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from rankwatch.options import Options

BOOT_DIR = str(Path(__file__).with_name("boot"))
LAUNCHER = "RANKWATCH_LAUNCHER"
SITE_PYTHON = "RANKWATCH_SITE_PYTHON"
"""Set by ``rankwatch env``: the Python that has the agent's libraries, which the job's may lack."""
DISABLE = "RANKWATCH_DISABLE"
BUFFER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def for_children(options: Options, launcher: str | None, base: Mapping[str, str]) -> dict[str, str]:
    """What to add to ``base``. ``launcher`` names the journal of the agent's supervisor."""
    added = options.as_environment()
    added["PYTHONPATH"] = python_path(base)
    if launcher:
        added[LAUNCHER] = launcher
    return added


def python_path(environ: Mapping[str, str]) -> str:
    return os.pathsep.join([BOOT_DIR, *user_python_path(environ)])


def user_python_path(environ: Mapping[str, str]) -> list[str]:
    """Without the boot directory of this or any other installation."""
    entries = value.split(os.pathsep) if (value := environ.get("PYTHONPATH")) else []
    return [entry for entry in entries if not entry.endswith("/rankwatch/probe/boot")]


def is_disabled() -> bool:
    return os.environ.get(DISABLE, "").strip().lower() not in ("", "0", "false", "no", "off")


def buffer_size(names: Iterable[str] = BUFFER_VARIABLES) -> tuple[str | None, int]:
    """The first buffer size variable that is set, and the number that torch reads from it."""
    name = next(filter(os.environ.get, names), None)
    digits = re.match(r"\s*\+?0*([0-9]{1,9})", os.environ[name]) if name else None
    return name, int(digits[1]) if digits else 0
