"""The commands that get a job exported: ``run``, ``env`` and ``agent``."""

from typing import Annotated, Any

import typer

from rankwatch import log, runtime
from rankwatch.cli.commands.base import fail, option, resolve, with_flags


@with_flags
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    **flags: Any,
) -> None:
    """Run a launcher or a script with every worker exported.

    Example: rankwatch run -- torchrun --nproc-per-node 8 train.py
    """
    from rankwatch.cli import wrapper

    wrapper.run(command, resolve(flags))


@with_flags
def env(
    format: Annotated[
        str, option("NAME", "shell (the default), profile, prolog, epilog, module or pod.")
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
        fail(f"--format: cannot use {format!r}: expected one of {', '.join(site_env.FORMATS)}")
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    chosen = resolve(given, environ={})  # a user's bad variable must not fail a task prolog
    try:
        typer.echo(site_env.text(format, chosen, given))
    except ValueError as error:
        fail(str(error))
    site_env.check(format, chosen, lambda topic, text: log.warn_once(topic, text, None, None))


@with_flags
def agent(**flags: Any) -> None:
    """Run the agent alone, as a sidecar or a service, until it is signalled.

    It serves the jobs of the same user that name the same port. Its options apply to those
    jobs that do not set their own.
    """
    from rankwatch.agent.lock import AgentLock
    from rankwatch.agent.serve import serve
    from rankwatch.probe import directories

    chosen = resolve(flags)
    try:
        agent_dir = runtime.open_agent_dir(chosen, join=False)
        lock = AgentLock(agent_dir, standalone=True, tls=chosen.tls_cert_file is not None)
    except runtime.SetupError as error:
        fail(str(error), status=1, run=chosen.run)
    directories.check_incidents(chosen, lambda _, text: log.write("warning", text, chosen.run))
    serve(lock, chosen)
