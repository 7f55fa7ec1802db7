"""The commands and their options. Each imports what it needs, so that ``run`` starts quickly."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import rankwatch
from rankwatch import log, options, runtime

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
IncidentDir = Annotated[
    str | None, _option("DIR", "Where incidents belong. Only checked: none are saved yet.")
]
RuntimeDir = Annotated[
    str | None, _option("DIR", "Where workers and agent meet. Default: /tmp/rankwatch-UID.")
]
NcclEntries = Annotated[
    str | None,
    _option("stalled|off", "When the older NCCL backend's entries are read unasked."),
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
    incident_dir: IncidentDir = None,
    runtime_dir: RuntimeDir = None,
    nccl_entries: NcclEntries = None,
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
    incident_dir: IncidentDir = None,
    runtime_dir: RuntimeDir = None,
    nccl_entries: NcclEntries = None,
) -> None:
    """Run the agent alone, as a sidecar or a service, until it is signalled.

    It serves the jobs of the same user that name the same port. Its options apply to those
    jobs that do not set their own.
    """
    from rankwatch.agent.claim import Claim
    from rankwatch.agent.serve import serve

    chosen = _resolve(context.params)
    try:
        claim = Claim(runtime.open_place(chosen, join=False), standalone=True)
    except runtime.SetupError as error:
        _fail(str(error), status=1, run=chosen.run)
    if problem := runtime.incident_dir_problem(chosen):
        log.write("warning", problem, chosen.run)
    serve(claim, chosen)


@app.command()
def generate(
    out: Annotated[Path, _option("DIR", "Receives dashboards/ and alerts/.")],
) -> None:
    """Write the Grafana dashboard, the Prometheus rules and their promtool tests."""
    from rankwatch.mixin.files import write_files

    try:
        for path in write_files(out):
            typer.echo(path)
    except OSError as error:
        _fail(f"--out: cannot write {error.filename} ({error.strerror}); name a writable directory")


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


def _resolve(given: Mapping[str, object]) -> options.Options:
    chosen, problems = options.resolve(given, os.environ)
    for problem in problems:
        log.write("error", problem.message, chosen.run)
    if problems:
        raise typer.Exit(2)
    return chosen


def _fail(message: str, status: int = 2, run: str | None = None) -> NoReturn:
    log.write("error", message, run)
    raise typer.Exit(status)


def main() -> None:
    app(prog_name="rankwatch")
