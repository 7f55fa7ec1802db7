"""The command ``generate``."""

from pathlib import Path
from typing import Annotated

import typer

from rankwatch.cli.commands.base import fail, option


def generate(
    out: Annotated[Path, option("DIR", "Receives dashboards/ and alerts/.")],
    selector: Annotated[
        list[str] | None, option("MATCHERS", 'Use only these series, such as job="rankwatch".')
    ] = None,
    label: Annotated[
        list[str] | None, option("NAME=VALUE", "Add a label to every alert. May be repeated.")
    ] = None,
    severity: Annotated[
        list[str] | None,
        option("NAME=SEVERITY", "For one alert, or for all that are critical or warning."),
    ] = None,
    runbook_base: Annotated[
        str | None, option("URL", "Where you publish alerts/runbooks. Default: the agent's copy.")
    ] = None,
    dashboard_base: Annotated[
        str | None, option("URL", "Your Grafana, so that alerts link to the job's dashboard.")
    ] = None,
    agent_base: Annotated[
        str | None, option("URL", "How a browser reaches an agent. Default: http://{instance}.")
    ] = None,
    incidents_base: Annotated[
        str | None,
        option("URL", "Your `rankwatch incidents --serve`, for links that outlive the job."),
    ] = None,
) -> None:
    """Write the Grafana dashboards, the Prometheus rules, their promtool tests and runbooks."""
    from rankwatch.mixin import flags
    from rankwatch.mixin.files import write_files

    try:
        bases = runbook_base, dashboard_base, agent_base, incidents_base
        settings = flags.parse(selector or (), label or (), severity or (), *bases)
    except ValueError as error:
        fail(str(error))
    try:
        written = list(write_files(out, settings))
    except OSError as error:
        fail(f"--out: cannot write {error.filename} ({error.strerror}); name a writable directory")
    typer.echo("\n".join(map(str, written)))
