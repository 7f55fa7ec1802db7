"""``--pause-limit``, ``--pause-in`` and ``--user-code``, as flags, variables and keywords."""

import json
from datetime import timedelta

import pytest
from typer.testing import CliRunner

import rankwatch
from rankwatch import options
from rankwatch.cli import wrapper
from rankwatch.cli.app import app
from rankwatch.options import Options
from rankwatch.probe import session
from rankwatch.records import journal


@pytest.fixture
def run(monkeypatch):
    """Returns the exit status of ``rankwatch run``, and the options that it would launch with."""
    for name in options.OPTIONS:
        monkeypatch.delenv(options.variable(name), raising=False)

    def invoke(*flags, **variables):
        chosen = [None]
        monkeypatch.setattr(wrapper, "run", lambda command, given: chosen.append(given))
        result = CliRunner().invoke(app, ["run", *flags, "--", "true"], env=variables)
        return result.exit_code, chosen[-1]

    return invoke


@pytest.fixture
def start(monkeypatch):
    """Returns the options that the keywords of ``rankwatch.start`` give, and their problems."""

    def invoke(**keywords):
        passed = {}
        monkeypatch.setattr(session, "start", passed.update)
        rankwatch.start(**keywords)
        return options.resolve(passed, {})

    return invoke


def test_flags_may_be_repeated_and_may_hold_lists(run):
    flags = "--pause-limit 2h --pause-in evaluate --pause-in eval_*,upload --user-code acme"
    assert run(*flags.split(), "--user-code=lab.models") == (
        0,
        Options(
            pause_limit=7200,
            pause_in=("evaluate", "eval_*", "upload"),
            user_code=("acme", "lab.models"),
        ),
    )


def test_a_variable_counts_unless_its_flag_is_given(run):
    variables = {"RANKWATCH_PAUSE_IN": "upload", "RANKWATCH_USER_CODE": "acme"}
    variables["RANKWATCH_PAUSE_LIMIT"] = "90m"
    chosen = Options(pause_limit=5400, pause_in=("evaluate",), user_code=("acme",))
    assert run("--pause-in", "evaluate", **variables) == (0, chosen)


@pytest.mark.parametrize("text", ["one,two", "one, two", " one , two ", "one,,two,", "one,\ntwo\n"])
def test_a_variable_holds_a_list_with_commas(run, text):
    _, chosen = run(RANKWATCH_PAUSE_IN=text, RANKWATCH_USER_CODE=text)
    assert chosen.pause_in == chosen.user_code == ("one", "two")


@pytest.mark.parametrize("name", ["pause_in", "user_code"])
@pytest.mark.parametrize("text", ["one two", '"one,two"', "'one','two'", '["one", "two"]'])
def test_a_list_with_spaces_or_quotes_is_understood_or_refused_but_never_misread(name, text):
    chosen, problems = options.resolve({}, {options.variable(name): text})
    assert (getattr(chosen, name), len(problems)) in [(("one", "two"), 0), (None, 1)]


@pytest.mark.parametrize("value", ["one,two", ["one", "two"], ("one", "two")])
def test_a_keyword_takes_a_text_or_a_list(start, value):
    both = ("one", "two")
    assert start(pause_in=value, user_code=value) == (Options(pause_in=both, user_code=both), [])


@pytest.mark.parametrize("value", ["1h", 3600, 3600.0, timedelta(hours=1)])
def test_the_limit_takes_any_duration(start, value):
    assert start(pause_limit=value) == (Options(pause_limit=3600), [])


@pytest.mark.parametrize(
    "text", ["evaluate()", "Trainer.evaluate", "acme.train:evaluate", "train.py:evaluate"]
)
def test_a_function_may_be_written_as_people_write_it(start, text):
    assert start(pause_in=text)[0].pause_in == ("evaluate",)


def test_a_package_may_be_written_as_pip_writes_it(start):
    assert start(user_code="acme-train")[0].user_code == ("acme_train",)


@pytest.mark.parametrize(
    ("flag", "value", "expected"),
    [
        ("--pause-limit", "a while", "a duration"),
        ("--pause-limit", "0", ""),
        ("--pause-in", "*", "a function's name"),
        ("--pause-in", "^(eval|test)$", "a function's name"),
        ("--pause-in", "train.py", "a function's name"),
        ("--pause-in", "Trainer.*", "a function's name"),
        ("--user-code", "/opt/acme", "a package's name"),
        ("--user-code", "acme==1.2", "a package's name"),
    ],
)
def test_a_refusal_names_the_flag_the_value_and_what_was_expected(
    run, capfd, flag, value, expected
):
    assert run(flag, value) == (2, None)
    assert f"{flag}: cannot use " in (error := capfd.readouterr().err)
    assert repr(value) in error
    assert f"expected {expected}" in error


def test_a_refusal_names_the_variable(run, capfd):
    assert run(RANKWATCH_USER_CODE="src/acme") == (2, None)
    assert "RANKWATCH_USER_CODE (--user-code): cannot use 'src/acme'" in capfd.readouterr().err


def test_a_bad_keyword_costs_only_its_own_option(start):
    chosen, (problem,) = start(pause_in=[print], user_code="acme")
    assert (chosen, problem.name) == (Options(user_code=("acme",)), "pause_in")


def test_they_reach_the_workers_and_the_agent_unchanged(start):
    chosen, _ = start(pause_limit="1h", pause_in=["eval_*", "upload"], user_code=["a.b", "c"])
    assert options.resolve({}, chosen.as_environment()) == (chosen, [])
    line = json.dumps({"event": "settings", **chosen.of_job()}) + "\n"
    (settings,), _ = journal.read_events(line.encode())
    assert settings == journal.Settings(
        pause_limit=3600, pause_in=("eval_*", "upload"), user_code=("a.b", "c")
    )
