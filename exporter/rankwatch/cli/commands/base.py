"""What the commands share: declaring flags, reading them, and failing."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import typer

from rankwatch import log, options


def option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def with_flags(function: Any) -> Callable[..., None]:
    """Replace a command's ``**flags`` with the options that the table lists for its name."""
    name = function.__name__

    def flag(key: str, row: options.Option) -> inspect.Parameter:
        text = row.help + f" Default: {row.default}." * bool(row.default)
        if name not in ("run", "agent", "env"):
            text = row.client_help or text
        kind: Any = (list[str] if row.is_repeatable else str if row.metavar else bool) | None
        info = typer.Option(None, metavar=row.metavar or None, help=text, show_default=False)
        return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=kind)

    *own, _ = inspect.signature(function).parameters.values()
    flags = [flag(key, row) for key, row in options.OPTIONS.items() if name in row.commands]
    function.__signature__ = inspect.Signature([*own, *flags])
    command: Callable[..., None] = function
    return command


def resolve(
    given: Mapping[str, object], environ: Mapping[str, str] = os.environ, *, is_client: bool = False
) -> options.Options:
    chosen, problems = options.resolve(given, environ, is_client=is_client)
    for problem in problems:
        log.write("error", problem.message, chosen.run)
    if problems:
        raise typer.Exit(2)
    return chosen


def fail(message: str, status: int = 2, run: str | None = None) -> NoReturn:
    log.write("error", message, run)
    raise typer.Exit(status)
