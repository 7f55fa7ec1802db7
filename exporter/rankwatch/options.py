"""The options that the command line, ``RANKWATCH_*`` variables and ``start()`` share.

Each option is one field of ``OptionTable``. Its flag, its variable, its place in the journal and
its row in docs/running.md follow from that. Only the keyword of ``start()`` is written by hand.
"""

from __future__ import annotations

import ipaddress
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

DEFAULT_PORT = 29310
DEFAULT_STUCK_AFTER = 300.0
AUTO = 0.0
"""``--stuck-after auto``. An agent of release 0.1.0 takes this for its default threshold, whereas a
word in the journal would make it drop all of the job's settings, and the token with them."""
DEFAULT_LINGER = 60.0
DEFAULT_INCIDENT_KEEP = 50
DEFAULT_INCIDENT_BYTES = 1 << 30
TLS_OPTIONS = ("tls_cert_file", "tls_key_file", "tls_ca_file")
SOURCE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")

_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_DURATION_PART = r"(\d+(?:\.\d+)?)(ms|s|m|h|d)"


@dataclass(frozen=True)
class Address:
    """Where the agent listens. An empty host means all interfaces, and port 0 any free port."""

    host: str = ""
    port: int = DEFAULT_PORT

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def overlaps(self, other: Address) -> bool:
        """Whether two agents on these addresses would fight over the port."""
        hosts = {self.host, other.host}
        return self.port == other.port and (len(hosts) == 1 or bool(hosts & {"", "0.0.0.0", "::"}))


class Problem(NamedTuple):
    """A value that was refused. ``message`` names the option and what it accepts."""

    name: str
    message: str


def variable(name: str) -> str:
    return f"RANKWATCH_{name.upper()}"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def state_dir() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "rankwatch").absolute()


def default_incident_dir() -> Path:
    return state_dir() / "incidents"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def parse_address(value: object) -> Address:
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]{0,200})):(\d{1,5})", str(value).strip())
    if not match or int(match[3]) > 65535:
        raise ValueError(
            "expected HOST:PORT with a port up to 65535, such as 127.0.0.1:29310, "
            "[::1]:29310, :29310 for all interfaces, or :0 for any free port"
        )
    host = match[1] or match[2]
    return Address("127.0.0.1" if host == "localhost" else host, int(match[3]))


def parse_duration(value: object) -> float:
    text = str(value.total_seconds() if isinstance(value, timedelta) else value).strip()
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        seconds = sum(float(n) * _UNITS[unit] for n, unit in re.findall(_DURATION_PART, text))
    else:
        try:
            seconds = float(text)
        except ValueError:
            seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError("expected a duration such as 90s, 5m or 1h30m, or a number of seconds")
    return seconds


def read_token(path: Path) -> str:
    """The token in a file, without the line end or byte order mark that an editor adds."""
    try:
        data = path.read_bytes()
        token = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise ValueError(f"expected a readable file with the token ({error.strerror})") from None
    except UnicodeError:
        token = ""
    if not re.fullmatch(r"[ -~]+", token.strip()):
        raise ValueError("expected a file that holds the token as one line of ASCII text")
    return token.strip()


def _threshold(value: object) -> float:
    seconds = parse_duration(value)
    if seconds == 0:
        raise ValueError("expected a duration above zero, such as 90s or 5m")
    return seconds


def _threshold_or_auto(value: object) -> float:
    try:
        return AUTO if str(value).strip().lower() == "auto" else _threshold(value)
    except ValueError as error:
        raise ValueError(f"{error}, or auto") from None


def _count(value: object) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", str(value).strip()):
        raise ValueError("expected a whole number above zero")
    return int(str(value))


def _size(value: object) -> int:
    match = re.fullmatch(
        r"([0-9]{1,18}(?:\.[0-9]+)?) ?([KMGT]?)(?:I?B?)", str(value).strip().upper()
    )
    size = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else 0
    if size < 1024:
        raise ValueError("expected a size of at least 1KB, such as 500MB or 2GB")
    return size


def _name(value: object) -> str:
    name = str(value)
    if not name.strip() or len(name) > 256 or "\0" in name:
        raise ValueError("expected a name of 1 to 256 characters")
    return name


def _items(value: object) -> list[str]:
    """A list, or a text with commas, as a variable holds it."""
    texts = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return [item.strip() for text in texts for item in str(text).split(",") if item.strip()]


def _function_patterns(value: object) -> tuple[str, ...]:
    """Stacks have bare names, so ``Trainer.evaluate()`` means ``evaluate``."""
    found = tuple(re.split("[.:]", item.removesuffix("()"))[-1] for item in _items(value))
    is_file = any(item.endswith(".py") for item in _items(value))
    if is_file or not all(re.fullmatch(r"[\w*?]{1,200}", n) and n.strip("*?") for n in found):
        raise ValueError("expected a function's name, such as evaluate, or eval_* for several")
    return found


def _packages(value: object) -> tuple[str, ...]:
    found = tuple(item.replace("-", "_") for item in _items(value))
    if not all(part.isidentifier() for name in found for part in name.split(".")):
        raise ValueError("expected a package's name as it is imported, such as acme or acme.train")
    return found


def _path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise ValueError("expected a path")
    return Path(os.path.expanduser(value)).absolute()


def group_id(name: str) -> int:
    import grp  # only for a job that names a group

    if re.fullmatch(r"[0-9]{1,9}", name):
        return int(name)
    try:
        return grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        raise ValueError("expected a group that `getent group` knows, or its number") from None


def _group(value: object) -> str:
    group_id(name := str(value).strip())
    return name


def _token_file(value: object) -> Path:
    path = _path(value)
    read_token(path)
    return path


def _certificate_file(value: object) -> Path:
    from rankwatch import tls  # ssl is slow to import, and most jobs need none

    tls.certificates(path := _path(value))
    return path


def _tls_problem(values: Mapping[str, Any], spell: Callable[[str], str]) -> Problem | None:
    cert_file, key_file = values.get("tls_cert_file"), values.get("tls_key_file")
    if cert_file:
        from rankwatch import tls

        try:
            tls.serving(cert_file, key_file)
        except ValueError as error:
            what = f"cannot use {str(key_file)!r}" if key_file else "not given"
            return Problem("tls_key_file", f"{spell('tls_key_file')}: {what}: {error}")
    elif key_file:
        return Problem("tls_key_file", f"{spell('tls_key_file')} needs {spell('tls_cert_file')}")
    return None


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if value not in choices:
            raise ValueError(f"expected {', '.join(choices[:-1])} or {choices[-1]}")
        return str(value)

    return parse


def _switch(value: object) -> bool:
    text = str(value).lower()
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return text in ("1", "true", "yes", "on")


class Option(NamedTuple):
    """One row of the table."""

    parse: Callable[[object], object]
    metavar: str
    """Empty for a switch, which also gets a ``--no-`` flag."""
    help: str
    default: str = ""
    """What applies when the option is not given, in words."""
    docs: str = ""
    """What docs/running.md adds to ``help``."""
    of_job: bool = True
    """Whether each job has its own value. Otherwise the jobs that share an agent share it."""
    commands: tuple[str, ...] = ("run", "agent", "env")
    client_help: str = ""
    """Replaces the help in the commands that ask an agent."""
    is_repeatable: bool = False


def _option(*columns: Any, unset: object = None, **more: Any) -> Any:
    return field(default=unset, metadata={Option: Option(*columns, **more)})


_WITH_DOCTOR = ("run", "agent", "env", "doctor")
_WITH_CLIENTS = (*_WITH_DOCTOR, "diagnose", "stacks", "timeline")
PathT = TypeVar("PathT", Path, str)


# ruff: noqa: RUF009 (it does not see that _option returns a field)
# fmt: off
@dataclass(frozen=True)
class OptionTable(Generic[PathT]):
    """Every option. Paths are ``Path`` in ``Options``, and ``str`` in the journal's ``Settings``.

    None means not given: the agent's own setting or the default applies.
    """

    listen: Address = _option(
        parse_address, "HOST:PORT", "The agent's address.", f"port {DEFAULT_PORT}, all interfaces",
        docs="`:0` takes [any free port](site.md#any-free-port).",
        of_job=False, commands=_WITH_DOCTOR, unset=Address(),
    )
    run: str | None = _option(
        _name, "NAME", "The job's name.", "its Slurm or torchrun id, else its master address",
        docs="It is the `run` label: the same on every host, and different for each job. The "
        "Slurm id comes first, and the master address is `MASTER_ADDR:MASTER_PORT`.",
        commands=_WITH_CLIENTS, client_help="The job, where several share the agent.",
    )
    stuck_after: float | None = _option(
        _threshold_or_auto, "DURATION|auto", "The wait that counts as stuck. auto learns it.",
        "5m, or half the group's timeout",
        docs="The default is the lesser of the two. A duration that you give holds for every "
        "group. See [the learned threshold](alerts.md#the-learned-threshold).",
    )
    pause_limit: float | None = _option(
        _threshold, "DURATION", "The longest work or pause that does not page.", "12 thresholds",
        docs="See [pauses](alerts.md#work-and-pauses).",
    )
    pause_in: tuple[str, ...] | None = _option(
        _function_patterns, "PATTERN", "More functions that count as a pause. May be repeated.",
        docs="A function's name, in which `*` stands for any text.", is_repeatable=True,
    )
    on_stuck: str | None = _option(
        _one_of("report", "stop"), "report|stop",
        "With stop, a hang that pages also ends the job, so that it is restarted.", "report",
        docs="See [stopping](stopping.md).",
    )
    user_code: tuple[str, ...] | None = _option(
        _packages, "PACKAGE", "An installed package that is your own. May be repeated.",
        docs="See [the source line](diagnosis.md#the-source-line).", is_repeatable=True,
    )
    linger: float | None = _option(
        parse_duration, "DURATION", "The longest wait for a last scrape.", f"{DEFAULT_LINGER:g}s"
    )
    token_file: PathT | None = _option(
        _token_file, "PATH", "A file with the token that traces and stacks then need.",
        docs="See [access](security.md#access).",
        commands=_WITH_CLIENTS, client_help="A file with the agent's token.",
    )
    tls_cert_file: PathT | None = _option(
        _certificate_file, "PATH", "A PEM certificate, which turns TLS on.",
        docs="See [TLS](security.md#tls).",
    )
    tls_key_file: PathT | None = _option(
        _path, "PATH", "Its key.", "in the certificate's file", docs="Also in PEM.", of_job=False
    )
    tls_ca_file: PathT | None = _option(
        _certificate_file, "PATH", "Who signs for the other hosts.", "all share a certificate",
        of_job=False, commands=_WITH_CLIENTS,
        client_help="Who signs for the agent. Default: the system's list.",
    )
    incident_dir: PathT | None = _option(
        _path, "DIR", "Where incidents go.", "~/.local/state/rankwatch/incidents",
        docs="`$XDG_STATE_HOME` replaces `~/.local/state`. See [incidents](incidents.md).",
        commands=_WITH_DOCTOR,
    )
    incident_group: str | None = _option(
        _group, "GROUP", "A Unix group that may read them.", "only the job's user",
        docs="See [letting operators read them](incidents.md#letting-operators-read-them).",
    )
    incident_every: float | None = _option(
        _threshold, "DURATION", "Also save an incident this often."
    )
    incident_keep: int | None = _option(
        _count, "COUNT", "The most incidents to keep.", str(DEFAULT_INCIDENT_KEEP)
    )
    incident_bytes: int | None = _option(
        _size, "SIZE", "The most space for them.", f"{DEFAULT_INCIDENT_BYTES >> 30}GB"
    )
    lost_time_dir: PathT | None = _option(
        _path, "DIR", "Where a job's lost time is kept for its next launch.",
        "~/.local/state/rankwatch/lost-time",
        docs="See [across restarts](lost-time.md#across-restarts).",
    )
    targets_dir: PathT | None = _option(
        _path, "DIR", "Where the agent lists itself for Prometheus's file discovery.",
        docs="See [discovery](discovery.md).", commands=_WITH_DOCTOR,
    )
    runtime_dir: PathT | None = _option(
        _path, "DIR", "Where workers and agent meet.", "/tmp/rankwatch-UID",
        docs="It must be local. If `/tmp` is unusable, the default is under `/dev/shm`.",
        of_job=False, commands=_WITH_DOCTOR,
    )
    nccl_entries: str | None = _option(
        _one_of("stalled", "off"), "stalled|off",
        "When the older NCCL backend's entries are read unasked.", "stalled",
        docs="See [why](torch.md#reads-that-could-harm-a-job).",
    )
    entry_reads: str | None = _option(
        _one_of("auto", "on", "off"), "auto|on|off",
        "Periodic reads of the whole ring, for figures by op.", "auto",
        docs="See [figures by op](slow-jobs.md#figures-by-op).",
    )
    gpu_timing: bool | None = _option(
        _switch, "", "Have NCCL time its collectives, which shows a slow GPU.", "off",
        docs="See [what it risks](torch.md#gpu-timing).", commands=("run", "env"),
    )
    spawn_agent: bool = _option(
        _switch, "", "Start an agent if there is none. Turn off for a sidecar.",
        of_job=False, commands=("run", "env"), unset=True,
    )
# fmt: on


OPTIONS: dict[str, Option] = {row.name: row.metadata[Option] for row in fields(OptionTable)}


class Options(OptionTable[Path]):
    def of_job(self) -> dict[str, Any]:
        """Those that belong to a job rather than to the agent, as the journal carries them."""
        own = {name: value for name, value in vars(self).items() if OPTIONS[name].of_job}
        return own | {name: str(value) for name, value in own.items() if isinstance(value, Path)}

    def as_environment(self, only: Iterable[str] = OPTIONS) -> dict[str, str]:
        given = {variable(n): value for n in only if (value := getattr(self, n)) is not None}
        if given.get(variable("stuck_after")) == AUTO:
            given[variable("stuck_after")] = "auto"
        return {k: ",".join(v) if isinstance(v, tuple) else str(v) for k, v in given.items()}


def resolve(
    given: Mapping[str, object],
    environ: Mapping[str, str],
    spell: Callable[[str], str] = flag,
    *,
    is_client: bool = False,
) -> tuple[Options, list[Problem]]:
    """Parse ``given``, falling back to the environment. A refused value is left at its default."""
    values: dict[str, Any] = {}
    problems = []
    for name, option in OPTIONS.items():
        value, source = given.get(name), spell(name)
        if value is None or value == []:
            value, source = environ.get(variable(name)) or None, f"{variable(name)} ({source})"
        if value is None:
            continue
        try:
            values[name] = option.parse(value)
        except ValueError as error:
            problems.append(Problem(name, f"{source}: cannot use {str(value)!r}: {error}"))
    if not any(problem.name in TLS_OPTIONS for problem in problems):
        if problem := _tls_problem(values, spell):
            problems.append(problem)
        # Only the flag is refused: the variable may be meant for the commands that ask an agent.
        elif given.get("tls_ca_file") and not (is_client or "tls_cert_file" in values):
            message = f"{spell('tls_ca_file')} turns no TLS on; add {spell('tls_cert_file')}"
            problems.append(Problem("tls_ca_file", message))
    return Options(**values), problems
