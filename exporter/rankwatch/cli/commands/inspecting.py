"""The commands that look at a job, or at what it has left behind."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rankwatch import log, options
from rankwatch.cli.commands.base import fail, option, resolve, with_flags

if TYPE_CHECKING:
    from rankwatch.cli.remote import Trust

_OneRun = Annotated[
    bool, typer.Option("--one-run", help="Keep dumps whose times say that they are another run's.")
]


@with_flags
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
        fail(log.printable(str(error)))
    for warning in finding.warnings:
        log.write("warning", log.printable(warning))
    typer.echo((command.as_json if as_json else command.as_text)(finding, with_tables=tables))
    raise typer.Exit(0 if finding.verdict.status == "healthy" else 1)


@with_flags
def stacks(
    url: Annotated[str, typer.Argument(metavar="[URL]", show_default=False)] = ":0",
    rank: Annotated[str | None, option("RANKS", "Only these, such as 3 or 0-7,16.")] = None,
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
        fail(log.printable(str(error)))
    typer.echo("\n".join(map(log.printable, text.rstrip("\n").split("\n"))))


@with_flags
def timeline(
    source: Annotated[list[str], typer.Argument(metavar="PATH_OR_URL...", show_default=False)],
    out: Annotated[Path, option("FILE", "Receives JSON that Perfetto opens.")],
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
        fail(log.printable(str(error)))
    except OSError as error:
        fail(f"--out: cannot write {out} ({error.strerror}); name a file in a writable directory")
    typer.echo(f"Open {out} at https://ui.perfetto.dev")


def incidents(
    directory: Annotated[str | None, typer.Argument(metavar="[DIR]", show_default=False)] = None,
    run: Annotated[str | None, option("NAME", "Only this job's.")] = None,
    host: Annotated[str | None, option("NAME", "Only those that name this host.")] = None,
    origin: Annotated[
        str | None, option("NAME", "Only code, machine, network, storage or unknown.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
    report: Annotated[
        bool, typer.Option("--report", help="Print the report of the incident DIR, as HTML.")
    ] = False,
    serve: Annotated[str | None, option("HOST:PORT", "Show them as web pages.")] = None,
    token_file: Annotated[
        str | None, option("PATH", "For --serve: a file with a token that opens every incident.")
    ] = None,
    tls_cert_file: Annotated[
        str | None, option("PATH", "For --serve: a PEM certificate, which turns TLS on.")
    ] = None,
    tls_key_file: Annotated[str | None, option("PATH", "Its key.")] = None,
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
            fail(f"{options.flag(name)} does not go with {mode}; see rankwatch incidents --help")
    read = map(options.variable, ["incident_dir", *(of_server if serve else ())])
    environ = {name: os.environ[name] for name in read if name in os.environ}
    chosen = resolve({"incident_dir": directory, **of_server}, environ)
    path = chosen.incident_dir or options.default_incident_dir()
    try:
        if serve is not None:
            command.serve(path, serve, chosen)
        elif directory and not path.exists():
            fail(f"{path} does not exist; name the directory given as --incident-dir")
        elif report:
            command.print_report(path)
        else:
            command.print_list(path, Filter(run, host, origin), as_json=as_json)
    except ValueError as error:
        fail(str(error))
    except PermissionError:
        fail(f"this user may not read {path}; a job's --incident-group lets a group read it")


@with_flags
def doctor(
    url: Annotated[str | None, typer.Argument(metavar="[URL]", show_default=False)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the checks as JSON.")] = False,
    **flags: Any,
) -> None:
    """Check what can be seen on this host, or by the agent at URL. Exits with 1 on a problem."""
    import msgspec

    from rankwatch.cli import doctor as command
    from rankwatch.cli.remote import Trust

    chosen = resolve(flags, is_client=True)
    if url in (None, ":0"):
        checks = command.of_this_host(chosen)
    else:
        checks = command.of_agent(str(url), flags["run"], Trust.of(chosen))
    typer.echo(msgspec.json.encode(checks) if as_json else command.as_text(checks))
    raise typer.Exit(1 if any(check.result == "problem" for check in checks) else 0)


def _agent_at(url: str, flags: Mapping[str, Any]) -> tuple[str, "Trust"]:
    from rankwatch.cli import remote

    return remote.locate(url, flags["run"], resolve({**flags, "run": None}, is_client=True))
