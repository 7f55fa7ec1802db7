"""The command ``demo``."""

import math
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from rankwatch import options
from rankwatch.cli.commands.base import fail, option


class DemoCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer has no option whose value may be left out."""
        pairs = zip(args, [*args[1:], "--"], strict=False)
        args = ["--hold=forever" if a == "--hold" and b.startswith("--") else a for a, b in pairs]
        return super().parse_args(ctx, args)


def demo(
    fault: Annotated[str, typer.Option(metavar="NAME", help="What goes wrong.")] = "sleep",
    hold: Annotated[
        str | None,
        option(
            "[DURATION]",
            "Stay up afterwards for this long, or until Ctrl-C. A healthy job keeps training. "
            "Default: until Enter, at a terminal.",
        ),
    ] = None,
    listen: Annotated[
        str | None, option("HOST:PORT", "Where the agent listens. Default: a port on 127.0.0.1.")
    ] = None,
) -> None:
    """Run a real four-rank CPU job that goes wrong, through to the page."""
    from rankwatch.demo import runner
    from rankwatch.demo.processes import DemoError

    if fault not in runner.FAULTS:
        fail(f"--fault: cannot use {fault!r}: expected one of {', '.join(runner.FAULTS)}")
    try:
        seconds = math.inf if hold == "forever" else None
        if hold is not None and seconds is None:
            seconds = options.parse_duration(hold)
    except ValueError as error:
        fail(f"--hold: cannot use {hold!r}: {error}")
    try:
        address = None if listen is None else options.parse_address(listen)
    except ValueError as error:
        fail(f"--listen: cannot use {listen!r}: {error}")
    try:
        runner.run(fault, seconds, address)
    except DemoError as error:
        fail(str(error), status=1)
