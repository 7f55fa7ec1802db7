"""The program ``rankwatch``, and the list of its commands."""

import os
import sys
from typing import Annotated

import typer

import rankwatch
from rankwatch.cli.commands import demo, exporting, generate, inspecting
from rankwatch.probe import environment

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"allow_interspersed_args": False})(exporting.run)
app.command()(exporting.env)
app.command()(exporting.agent)
app.command()(inspecting.diagnose)
app.command()(inspecting.stacks)
app.command()(inspecting.timeline)
app.command()(inspecting.incidents)
app.command()(inspecting.doctor)
app.command()(generate.generate)
app.command(cls=demo.DemoCommand)(demo.demo)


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


def main() -> None:
    try:
        app(prog_name="rankwatch")
    except ModuleNotFoundError:
        # The site's release stands in for a venv's earlier one, whose libraries may be too few.
        python = os.environ.pop(environment.SITE_PYTHON, sys.executable)
        if python == sys.executable or not os.access(python, os.X_OK):
            raise
        os.execv(python, [python, "-E", "-m", "rankwatch", *sys.argv[1:]])
