"""Running a ``rankwatch`` command in the test's own process."""

import functools
from unittest import mock

from typer import main, testing

from rankwatch.cli.app import app

_build = functools.cache(main.get_command)


def invoke(*arguments, **options):
    """typer would build all the commands again each time, which takes longer than most runs."""
    with mock.patch.object(testing, "_get_command", _build):
        words = list(map(str, arguments))
        return testing.CliRunner().invoke(app, words, catch_exceptions=False, **options)
