"""The commands and their options. Each imports what it needs, so that ``run`` starts quickly."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

import rankwatch
from rankwatch import log, options, runtime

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


Listen = Annotated[
    str | None, _option("HOST:PORT", "The agent's address. Default: port 29310, all interfaces.")
]
Run = Annotated[
    str | None,
    _option("NAME", "The job's name. Default: its Slurm or torchrun id, else its master address."),
]
StuckAfter = Annotated[
    str | None,
    _option("DURATION", "The wait that counts as stuck. Default: 5m, or half the group's timeout."),
]
Linger = Annotated[
    str | None, _option("DURATION", "The longest wait for a last scrape. Default: 60s.")
]
TokenFile = Annotated[
    str | None, _option("PATH", "A file with the token that traces and stacks then need.")
]
TlsCertFile = Annotated[str | None, _option("PATH", "A PEM certificate, which turns TLS on.")]
TlsKeyFile = Annotated[str | None, _option("PATH", "Its key. Default: in the certificate's file.")]
TlsCaFile = Annotated[
    str | None, _option("PATH", "Who signs for the other hosts. Default: all share a certificate.")
]
IncidentDir = Annotated[
    str | None, _option("DIR", "Where incidents go. Default: ~/.local/state/rankwatch/incidents.")
]
IncidentEvery = Annotated[str | None, _option("DURATION", "Also save an incident this often.")]
IncidentKeep = Annotated[str | None, _option("COUNT", "The most incidents to keep. Default: 50.")]
IncidentBytes = Annotated[str | None, _option("SIZE", "The most space for them. Default: 1GB.")]
TargetsDir = Annotated[
    str | None, _option("DIR", "Where the agent lists itself for Prometheus's file discovery.")
]
RuntimeDir = Annotated[
    str | None, _option("DIR", "Where workers and agent meet. Default: /tmp/rankwatch-UID.")
]
NcclEntries = Annotated[
    str | None,
    _option("stalled|off", "When the older NCCL backend's entries are read unasked."),
]
EntryReads = Annotated[
    str | None, _option("auto|on|off", "Periodic reads of the whole ring, for figures by op.")
]
WhichRun = Annotated[str | None, _option("NAME", "The job, where several share the agent.")]
OurToken = Annotated[str | None, _option("PATH", "A file with the agent's token.")]
OurCa = Annotated[
    str | None, _option("PATH", "Who signs for the agent. Default: the system's list.")
]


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


@app.command("run", context_settings={"allow_interspersed_args": False})
def run_command(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    listen: Listen = None,
    run: Run = None,
    stuck_after: StuckAfter = None,
    linger: Linger = None,
    token_file: TokenFile = None,
    tls_cert_file: TlsCertFile = None,
    tls_key_file: TlsKeyFile = None,
    tls_ca_file: TlsCaFile = None,
    incident_dir: IncidentDir = None,
    incident_every: IncidentEvery = None,
    incident_keep: IncidentKeep = None,
    incident_bytes: IncidentBytes = None,
    targets_dir: TargetsDir = None,
    runtime_dir: RuntimeDir = None,
    nccl_entries: NcclEntries = None,
    entry_reads: EntryReads = None,
    spawn_agent: Annotated[
        bool | None, typer.Option(help="Start an agent if there is none. Turn off for a sidecar.")
    ] = None,
) -> None:
    """Run a launcher or a script with every worker exported.

    Example: rankwatch run -- torchrun --nproc-per-node 8 train.py
    """
    from rankwatch.cli import wrapper

    wrapper.run(command, _resolve(context.params))


@app.command()
def agent(
    context: typer.Context,
    listen: Listen = None,
    run: Run = None,
    stuck_after: StuckAfter = None,
    linger: Linger = None,
    token_file: TokenFile = None,
    tls_cert_file: TlsCertFile = None,
    tls_key_file: TlsKeyFile = None,
    tls_ca_file: TlsCaFile = None,
    incident_dir: IncidentDir = None,
    incident_every: IncidentEvery = None,
    incident_keep: IncidentKeep = None,
    incident_bytes: IncidentBytes = None,
    targets_dir: TargetsDir = None,
    runtime_dir: RuntimeDir = None,
    nccl_entries: NcclEntries = None,
    entry_reads: EntryReads = None,
) -> None:
    """Run the agent alone, as a sidecar or a service, until it is signalled.

    It serves the jobs of the same user that name the same port. Its options apply to those
    jobs that do not set their own.
    """
    from rankwatch.agent.lock import AgentLock
    from rankwatch.agent.serve import serve

    chosen = _resolve(context.params)
    try:
        place = runtime.open_place(chosen, join=False)
        claim = AgentLock(place, standalone=True, tls=chosen.tls_cert_file is not None)
    except runtime.SetupError as error:
        _fail(str(error), status=1, run=chosen.run)
    if problem := runtime.incident_dir_problem(chosen):
        log.write("warning", problem, chosen.run)
    serve(claim, chosen)


@app.command()
def diagnose(
    source: Annotated[list[str], typer.Argument(metavar="PATH_OR_URL...", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
    tables: Annotated[
        bool, typer.Option("--tables", help="Also list groups, members, collectives and calls.")
    ] = False,
    run: WhichRun = None,
    token_file: OurToken = None,
    tls_ca_file: OurCa = None,
) -> None:
    """Name the rank and the cause, from dump files, an archive, an incident or a live agent.

    Exits with 0 for a healthy job, 1 for any other verdict, and 2 for unusable input.
    """
    from rankwatch.cli import diagnose as command
    from rankwatch.cli import remote
    from rankwatch.dumps import Unusable

    try:
        if len(source) == 1 and remote.is_url(source[0]):
            finding = command.from_agent(
                source[0], run, _trust(token_file, tls_ca_file), with_tables=tables
            )
        else:
            finding = command.from_files([Path(path) for path in source])
    except Unusable as error:
        _fail(command.printable(str(error)))
    for warning in finding.warnings:
        log.write("warning", command.printable(warning))
    typer.echo((command.as_json if as_json else command.as_text)(finding, with_tables=tables))
    raise typer.Exit(0 if finding.verdict.status == "healthy" else 1)


@app.command()
def stacks(
    url: Annotated[str, typer.Argument(metavar="URL", show_default=False)],
    rank: Annotated[str | None, _option("RANKS", "Only these, such as 3 or 0-7,16.")] = None,
    native: Annotated[
        bool, typer.Option("--native", help="Add C++ frames. This pauses each worker briefly.")
    ] = False,
    subprocesses: Annotated[
        bool, typer.Option("--subprocesses", help="Add DataLoader workers and other children.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print them as JSON.")] = False,
    run: WhichRun = None,
    token_file: OurToken = None,
    tls_ca_file: OurCa = None,
) -> None:
    """Print a live job's stacks: identical ones merged, and the odd ones first."""
    from rankwatch.cli import remote
    from rankwatch.cli.diagnose import printable
    from rankwatch.dumps import Unusable

    query = {"run": run, "rank": rank, "format": "json" if as_json else "text"}
    query |= {"native": "1" if native else None, "subprocesses": "1" if subprocesses else None}
    try:
        text = remote.get(url, "/stacks", query, _trust(token_file, tls_ca_file)).decode(
            errors="replace"
        )
    except Unusable as error:
        _fail(printable(str(error)))
    typer.echo("\n".join(map(printable, text.rstrip("\n").split("\n"))))


@app.command()
def timeline(
    source: Annotated[list[str], typer.Argument(metavar="PATH_OR_URL...", show_default=False)],
    out: Annotated[Path, _option("FILE", "Receives JSON that Perfetto opens.")],
    run: WhichRun = None,
    token_file: OurToken = None,
    tls_ca_file: OurCa = None,
) -> None:
    """Draw the recorded collectives of all ranks on one timeline, from dumps or a live agent."""
    from rankwatch.cli import diagnose as command
    from rankwatch.cli import remote
    from rankwatch.dumps import Unusable

    try:
        if len(source) == 1 and remote.is_url(source[0]):
            query = {"run": run, "format": "perfetto"}
            drawn = remote.get(source[0], "/trace", query, _trust(token_file, tls_ca_file))
        else:
            drawn = command.timeline_of([Path(path) for path in source])
        out.write_bytes(drawn)
    except Unusable as error:
        _fail(command.printable(str(error)))
    except OSError as error:
        _fail(f"--out: cannot write {out} ({error.strerror}); name a file in a writable directory")
    typer.echo(f"Open {out} at https://ui.perfetto.dev")


@app.command()
def doctor(
    context: typer.Context,
    url: Annotated[str | None, typer.Argument(metavar="[URL]", show_default=False)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the checks as JSON.")] = False,
    listen: Listen = None,
    run: WhichRun = None,
    token_file: OurToken = None,
    tls_ca_file: OurCa = None,
    incident_dir: IncidentDir = None,
    targets_dir: TargetsDir = None,
    runtime_dir: RuntimeDir = None,
) -> None:
    """Check what can be seen on this host, or by the agent at URL. Exits with 1 on a problem."""
    import msgspec

    from rankwatch.cli import doctor as command
    from rankwatch.cli.remote import Trust

    chosen = _resolve(context.params, is_client=True)
    checks = command.of_agent(url, run, Trust.of(chosen)) if url else command.of_this_host(chosen)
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
) -> None:
    """Write the Grafana dashboards, the Prometheus rules, their promtool tests and runbooks."""
    from rankwatch.mixin import flags
    from rankwatch.mixin.files import write_files

    try:
        bases = runbook_base, dashboard_base, agent_base
        settings = flags.parse(selector or (), label or (), severity or (), *bases)
    except ValueError as error:
        _fail(str(error))
    try:
        written = list(write_files(out, settings))
    except OSError as error:
        _fail(f"--out: cannot write {error.filename} ({error.strerror}); name a writable directory")
    typer.echo("\n".join(map(str, written)))


@app.command()
def demo(
    fault: Annotated[str, typer.Option(metavar="NAME", help="What goes wrong.")] = "sleep",
    hold: Annotated[
        str | None,
        _option("DURATION", "How long to stay up afterwards. Default: until Enter, at a terminal."),
    ] = None,
) -> None:
    """Run a real four-rank CPU job that goes wrong, through to the page."""
    from rankwatch.demo import show
    from rankwatch.demo.processes import DemoError

    if fault not in show.FAULTS:
        _fail(f"--fault: cannot use {fault!r}: expected one of {', '.join(show.FAULTS)}")
    try:
        seconds = None if hold is None else options.parse_duration(hold)
    except ValueError as error:
        _fail(f"--hold: cannot use {hold!r}: {error}")
    try:
        show.run(fault, seconds)
    except DemoError as error:
        _fail(str(error), status=1)


def _resolve(given: Mapping[str, object], *, is_client: bool = False) -> options.Options:
    chosen, problems = options.resolve(given, os.environ, is_client=is_client)
    for problem in problems:
        log.write("error", problem.message, chosen.run)
    if problems:
        raise typer.Exit(2)
    return chosen


def _trust(token_file: str | None, tls_ca_file: str | None) -> Trust:
    from rankwatch.cli.remote import Trust

    return Trust.of(
        _resolve({"token_file": token_file, "tls_ca_file": tls_ca_file}, is_client=True)
    )


def _fail(message: str, status: int = 2, run: str | None = None) -> NoReturn:
    log.write("error", message, run)
    raise typer.Exit(status)


def main() -> None:
    app(prog_name="rankwatch")
