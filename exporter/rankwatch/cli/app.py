"""The commands and their options. Each imports what it needs, so that ``run`` starts quickly."""

from __future__ import annotations

import inspect
import math
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

import rankwatch
from rankwatch import log, options, runtime
from rankwatch.probe import environment

if TYPE_CHECKING:
    from rankwatch.cli.remote import Trust

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


_OneRun = Annotated[
    bool, typer.Option("--one-run", help="Keep dumps whose times say that they are another run's.")
]


def _command(name: str, **settings: Any) -> Callable[[Callable[..., None]], object]:
    """Register a command. Its ``**flags`` stand for the options that the table lists for it."""

    def flag(key: str, option: options.Option) -> inspect.Parameter:
        text = option.help + f" Default: {option.default}." * bool(option.default)
        if name not in ("run", "agent", "env"):
            text = option.client_help or text
        kind: Any = (list[str] if option.is_repeatable else str if option.metavar else bool) | None
        info = typer.Option(None, metavar=option.metavar or None, help=text, show_default=False)
        return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=kind)

    def register(function: Any) -> object:
        function.__annotations__ = inspect.get_annotations(function, eval_str=True)  # only once
        *own, _ = inspect.signature(function).parameters.values()
        flags = [flag(key, row) for key, row in options.OPTIONS.items() if name in row.commands]
        function.__signature__ = inspect.Signature([*own, *flags])
        return app.command(name, context_settings=settings)(function)

    return register


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"rankwatch {rankwatch.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """A Prometheus and Grafana exporter for PyTorch distributed training.

    Each option of run and agent can also be set as a variable, such as RANKWATCH_STUCK_AFTER.
    """


@_command("run", allow_interspersed_args=False)
def run_command(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    **flags: Any,
) -> None:
    """Run a launcher or a script with every worker exported.

    Example: rankwatch run -- torchrun --nproc-per-node 8 train.py
    """
    from rankwatch.cli import wrapper

    wrapper.run(command, _resolve(flags))


@_command("env")
def env(
    format: Annotated[
        str, _option("NAME", "shell (the default), profile, prolog, epilog, module or pod.")
    ] = "shell",
    **flags: Any,
) -> None:
    """Print the variables under which every torch job is exported, with no change to the job.

    The default is for a shell, or as the output of a Slurm task prolog:

    eval "$(rankwatch env --listen :0 --targets-dir /shared/targets)"

    The other formats are files to save: a script for /etc/profile.d, a whole task prolog and
    its epilog, a module file, and a container's variables.

    A user opts out with RANKWATCH_DISABLE=1.
    """
    from rankwatch.cli import site_env

    if format not in site_env.FORMATS:
        _fail(f"--format: cannot use {format!r}: expected one of {', '.join(site_env.FORMATS)}")
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    chosen = _resolve(given, environ={})  # a user's bad variable must not fail a task prolog
    try:
        typer.echo(site_env.text(format, chosen, given))
    except ValueError as error:
        _fail(str(error))
    site_env.check(format, chosen, lambda topic, text: log.warn_once(topic, text, None, None))


@_command("agent")
def agent(**flags: Any) -> None:
    """Run the agent alone, as a sidecar or a service, until it is signalled.

    It serves the jobs of the same user that name the same port. Its options apply to those
    jobs that do not set their own.
    """
    from rankwatch.agent.lock import AgentLock
    from rankwatch.agent.serve import serve

    chosen = _resolve(flags)
    try:
        agent_dir = runtime.open_agent_dir(chosen, join=False)
        lock = AgentLock(agent_dir, standalone=True, tls=chosen.tls_cert_file is not None)
    except runtime.SetupError as error:
        _fail(str(error), status=1, run=chosen.run)
    if problem := runtime.incident_dir_problem(chosen):
        log.write("warning", problem, chosen.run)
    serve(lock, chosen)


@_command("diagnose")
def diagnose(
    source: Annotated[list[str], typer.Argument(metavar="PATH_OR_URL...", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
    tables: Annotated[
        bool, typer.Option("--tables", help="Also list groups, members, collectives and calls.")
    ] = False,
    one_run: _OneRun = False,
    **flags: Any,
) -> None:
    """Name the rank and the cause, from logs, dump files, an archive, an incident or an agent.

    A path of - stands for standard input, and the address :0 for your agent on this host.

    Exits with 0 for a healthy job, 1 for any other verdict, and 2 for unusable input.
    """
    from rankwatch.cli import diagnose as command
    from rankwatch.cli import remote
    from rankwatch.dumps import Unusable

    try:
        if len(source) == 1 and remote.is_url(source[0]):
            url, trust = _agent_at(source[0], flags)
            finding = command.from_agent(url, flags["run"], trust, with_tables=tables)
        else:
            finding = command.from_files([Path(path) for path in source], is_one_run=one_run)
    except Unusable as error:
        _fail(log.printable(str(error)))
    for warning in finding.warnings:
        log.write("warning", log.printable(warning))
    typer.echo((command.as_json if as_json else command.as_text)(finding, with_tables=tables))
    raise typer.Exit(0 if finding.verdict.status == "healthy" else 1)


@_command("stacks")
def stacks(
    url: Annotated[str, typer.Argument(metavar="[URL]", show_default=False)] = ":0",
    rank: Annotated[str | None, _option("RANKS", "Only these, such as 3 or 0-7,16.")] = None,
    native: Annotated[
        bool, typer.Option("--native", help="Add C++ frames. This pauses each worker briefly.")
    ] = False,
    subprocesses: Annotated[
        bool, typer.Option("--subprocesses", help="Add DataLoader workers and other children.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print them as JSON.")] = False,
    **flags: Any,
) -> None:
    """Print a live job's stacks: identical ones merged, and the odd ones first.

    Without a URL, it asks your agent on this host.
    """
    from rankwatch.cli import remote
    from rankwatch.dumps import Unusable

    query = {"run": flags["run"], "rank": rank, "format": "json" if as_json else "text"}
    query |= {"native": "1" if native else None, "subprocesses": "1" if subprocesses else None}
    try:
        url, trust = _agent_at(url, flags)
        text = remote.get(url, "/stacks", query, trust).decode(errors="replace")
    except Unusable as error:
        _fail(log.printable(str(error)))
    typer.echo("\n".join(map(log.printable, text.rstrip("\n").split("\n"))))


@_command("timeline")
def timeline(
    source: Annotated[list[str], typer.Argument(metavar="PATH_OR_URL...", show_default=False)],
    out: Annotated[Path, _option("FILE", "Receives JSON that Perfetto opens.")],
    one_run: _OneRun = False,
    **flags: Any,
) -> None:
    """Draw the recorded collectives of all ranks on one timeline, from dumps or a live agent."""
    from rankwatch.cli import diagnose as command
    from rankwatch.cli import remote
    from rankwatch.dumps import Unusable

    try:
        if len(source) == 1 and remote.is_url(source[0]):
            query = {"run": flags["run"], "format": "perfetto"}
            url, trust = _agent_at(source[0], flags)
            drawn = remote.get(url, "/trace", query, trust)
        else:
            drawn = command.timeline_of([Path(path) for path in source], is_one_run=one_run)
        out.write_bytes(drawn)
    except Unusable as error:
        _fail(log.printable(str(error)))
    except OSError as error:
        _fail(f"--out: cannot write {out} ({error.strerror}); name a file in a writable directory")
    typer.echo(f"Open {out} at https://ui.perfetto.dev")


@app.command()
def incidents(
    directory: Annotated[str | None, typer.Argument(metavar="[DIR]", show_default=False)] = None,
    run: Annotated[str | None, _option("NAME", "Only this job's.")] = None,
    host: Annotated[str | None, _option("NAME", "Only those that name this host.")] = None,
    origin: Annotated[
        str | None, _option("NAME", "Only code, machine, network, storage or unknown.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
    report: Annotated[
        bool, typer.Option("--report", help="Print the report of the incident DIR, as HTML.")
    ] = False,
    serve: Annotated[str | None, _option("HOST:PORT", "Show them as web pages.")] = None,
    token_file: Annotated[
        str | None, _option("PATH", "For --serve: a file with a token that opens every incident.")
    ] = None,
    tls_cert_file: Annotated[
        str | None, _option("PATH", "For --serve: a PEM certificate, which turns TLS on.")
    ] = None,
    tls_key_file: Annotated[str | None, _option("PATH", "Its key.")] = None,
) -> None:
    """List saved incidents, or serve them as web pages with no job running.

    DIR is what jobs were given as --incident-dir, and has the same default.
    """
    from rankwatch.cli import incidents as command
    from rankwatch.incidents.index import Filter

    of_server = {"token_file": token_file, "tls_cert_file": tls_cert_file}
    of_server["tls_key_file"] = tls_key_file
    of_list = {"run": run, "host": host, "origin": origin, "json": as_json or None}
    mode = "--serve" if serve is not None else "--report" if report else "the list"
    allowed = {"--serve": [*of_server], "--report": ["report"], "the list": [*of_list]}[mode]
    for name, value in (of_server | of_list | {"report": report or None}).items():
        if value is not None and name not in allowed:
            _fail(f"{options.flag(name)} does not go with {mode}; see rankwatch incidents --help")
    read = map(options.variable, ["incident_dir", *(of_server if serve else ())])
    environ = {name: os.environ[name] for name in read if name in os.environ}
    chosen = _resolve({"incident_dir": directory, **of_server}, environ)
    path = chosen.incident_dir or options.default_incident_dir()
    try:
        if serve is not None:
            command.serve(path, serve, chosen)
        elif directory and not path.exists():
            _fail(f"{path} does not exist; name the directory given as --incident-dir")
        elif report:
            command.print_report(path)
        else:
            command.print_list(path, Filter(run, host, origin), as_json=as_json)
    except ValueError as error:
        _fail(str(error))
    except PermissionError:
        _fail(f"this user may not read {path}; a job's --incident-group lets a group read it")


@_command("doctor")
def doctor(
    url: Annotated[str | None, typer.Argument(metavar="[URL]", show_default=False)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the checks as JSON.")] = False,
    **flags: Any,
) -> None:
    """Check what can be seen on this host, or by the agent at URL. Exits with 1 on a problem."""
    import msgspec

    from rankwatch.cli import doctor as command
    from rankwatch.cli.remote import Trust

    chosen = _resolve(flags, is_client=True)
    if url in (None, ":0"):
        checks = command.of_this_host(chosen)
    else:
        checks = command.of_agent(str(url), flags["run"], Trust.of(chosen))
    typer.echo(msgspec.json.encode(checks) if as_json else command.as_text(checks))
    raise typer.Exit(1 if any(check.result == "problem" for check in checks) else 0)


@app.command()
def generate(
    out: Annotated[Path, _option("DIR", "Receives dashboards/ and alerts/.")],
    selector: Annotated[
        list[str] | None, _option("MATCHERS", 'Use only these series, such as job="rankwatch".')
    ] = None,
    label: Annotated[
        list[str] | None, _option("NAME=VALUE", "Add a label to every alert. May be repeated.")
    ] = None,
    severity: Annotated[
        list[str] | None,
        _option("NAME=SEVERITY", "For one alert, or for all that are critical or warning."),
    ] = None,
    runbook_base: Annotated[
        str | None, _option("URL", "Where you publish alerts/runbooks. Default: the agent's copy.")
    ] = None,
    dashboard_base: Annotated[
        str | None, _option("URL", "Your Grafana, so that alerts link to the job's dashboard.")
    ] = None,
    agent_base: Annotated[
        str | None, _option("URL", "How a browser reaches an agent. Default: http://{instance}.")
    ] = None,
    incidents_base: Annotated[
        str | None,
        _option("URL", "Your `rankwatch incidents --serve`, for links that outlive the job."),
    ] = None,
) -> None:
    """Write the Grafana dashboards, the Prometheus rules, their promtool tests and runbooks."""
    from rankwatch.mixin import flags
    from rankwatch.mixin.files import write_files

    try:
        bases = runbook_base, dashboard_base, agent_base, incidents_base
        settings = flags.parse(selector or (), label or (), severity or (), *bases)
    except ValueError as error:
        _fail(str(error))
    try:
        written = list(write_files(out, settings))
    except OSError as error:
        _fail(f"--out: cannot write {error.filename} ({error.strerror}); name a writable directory")
    typer.echo("\n".join(map(str, written)))


class _Demo(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer has no option whose value may be left out."""
        pairs = zip(args, [*args[1:], "--"], strict=False)
        args = ["--hold=forever" if a == "--hold" and b.startswith("--") else a for a, b in pairs]
        return super().parse_args(ctx, args)


@app.command(cls=_Demo)
def demo(
    fault: Annotated[str, typer.Option(metavar="NAME", help="What goes wrong.")] = "sleep",
    hold: Annotated[
        str | None,
        _option(
            "[DURATION]",
            "Stay up afterwards for this long, or until Ctrl-C. A healthy job keeps training. "
            "Default: until Enter, at a terminal.",
        ),
    ] = None,
    listen: Annotated[
        str | None, _option("HOST:PORT", "Where the agent listens. Default: a port on 127.0.0.1.")
    ] = None,
) -> None:
    """Run a real four-rank CPU job that goes wrong, through to the page."""
    from rankwatch.demo import runner
    from rankwatch.demo.processes import DemoError

    if fault not in runner.FAULTS:
        _fail(f"--fault: cannot use {fault!r}: expected one of {', '.join(runner.FAULTS)}")
    try:
        seconds = math.inf if hold == "forever" else None
        if hold is not None and seconds is None:
            seconds = options.parse_duration(hold)
    except ValueError as error:
        _fail(f"--hold: cannot use {hold!r}: {error}")
    try:
        address = None if listen is None else options.parse_address(listen)
    except ValueError as error:
        _fail(f"--listen: cannot use {listen!r}: {error}")
    try:
        runner.run(fault, seconds, address)
    except DemoError as error:
        _fail(str(error), status=1)


def _resolve(
    given: Mapping[str, object], environ: Mapping[str, str] = os.environ, *, is_client: bool = False
) -> options.Options:
    chosen, problems = options.resolve(given, environ, is_client=is_client)
    for problem in problems:
        log.write("error", problem.message, chosen.run)
    if problems:
        raise typer.Exit(2)
    return chosen


def _agent_at(url: str, flags: Mapping[str, Any]) -> tuple[str, Trust]:
    from rankwatch.cli import remote

    return remote.locate(url, flags["run"], _resolve({**flags, "run": None}, is_client=True))


def _fail(message: str, status: int = 2, run: str | None = None) -> NoReturn:
    log.write("error", message, run)
    raise typer.Exit(status)


def main() -> None:
    try:
        app(prog_name="rankwatch")
    except ModuleNotFoundError:
        # The site's release stands in for a venv's earlier one, whose libraries may be too few.
        python = os.environ.pop(environment.SITE_PYTHON, sys.executable)
        if python == sys.executable or not os.access(python, os.X_OK):
            raise
        os.execv(python, [python, "-E", "-m", "rankwatch", *sys.argv[1:]])
