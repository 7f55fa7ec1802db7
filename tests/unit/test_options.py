import inspect
import json
from datetime import timedelta

import pytest

import rankwatch
from rankwatch import log, options
from rankwatch.options import Address
from rankwatch.records import journal


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        ("250ms", 0.25),
        (" 5 ", 5),
        (2.5, 2.5),
        (timedelta(hours=1), 3600),
    ],
)
def test_durations(value, seconds):
    assert options.parse_duration(value) == seconds


@pytest.mark.parametrize("value", ["", "5 minutes", "-1", "nan", "inf", "m", True])
def test_what_is_no_duration(value):
    with pytest.raises(ValueError, match="expected a duration"):
        options.parse_duration(value)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        (":80", Address("", 80)),
        (":0", Address("", 0)),
        ("localhost:1", Address("127.0.0.1", 1)),
        ("[::1]:9", Address("::1", 9)),
    ],
)
def test_addresses(text, address):
    assert options.parse_address(text) == address
    assert options.parse_address(str(address)) == address


@pytest.mark.parametrize(
    "text", ["29310", "host", ":-1", ":65536", "::1:9", "http://host:1", "../x:1"]
)
def test_what_is_no_address(text):
    with pytest.raises(ValueError, match="expected HOST:PORT"):
        options.parse_address(text)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n", " \n\n"])
def test_a_token_as_editors_save_it(tmp_path, encoding, ending):
    (tmp_path / "token").write_bytes(f"sesame{ending}".encode(encoding))
    assert options.read_token(tmp_path / "token") == "sesame"


@pytest.mark.parametrize("content", [b"", b"\n", b"two\nlines", b"\xff\x00"])
def test_what_is_no_token(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(ValueError, match="one line of ASCII"):
        options.read_token(tmp_path / "token")


def test_a_flag_wins_over_a_variable_and_a_refusal_names_its_source():
    environ = {"RANKWATCH_RUN": "variable", "RANKWATCH_LINGER": "long", "RANKWATCH_LISTEN": ""}
    chosen, (problem,) = options.resolve({"run": "flag"}, environ)
    assert chosen == options.Options(run="flag")
    assert problem.message.startswith("RANKWATCH_LINGER (--linger): cannot use 'long'")


def test_options_reach_children_unchanged(tmp_path):
    given = {
        "listen": "[::1]:9",
        "stuck_after": "1m",
        "spawn_agent": False,
        "runtime_dir": tmp_path,
    }
    chosen, _ = options.resolve(given, {})
    assert options.resolve({}, chosen.as_environment()) == (chosen, [])


def test_start_has_one_keyword_for_each_option():
    parameters = inspect.signature(rankwatch.start).parameters
    assert list(parameters) == list(options.OPTIONS)
    assert all(p.kind is p.KEYWORD_ONLY and p.default is None for p in parameters.values())


def settings_events(**fields):
    return journal.read_events(json.dumps({"event": "settings", **fields}).encode() + b"\n")[0]


def test_a_jobs_options_reach_the_agent_and_win_over_its_own(tmp_path):
    given = {"listen": ":9", "linger": 0, "incident_keep": 3, "targets_dir": tmp_path}
    (event,) = settings_events(**options.resolve(given, {})[0].of_job())
    merged = event.over(journal.Settings(run="agent's", linger=5))
    assert merged == journal.Settings(
        run="agent's", linger=0, incident_keep=3, targets_dir=str(tmp_path)
    )


@pytest.mark.parametrize(
    "fields",
    [{"stuck_after": -1}, {"incident_keep": -1}, {"incident_keep": 1.5}, {"token_file": "a\0"}],
)
def test_settings_with_an_impossible_value_are_skipped(fields):
    assert settings_events(**fields) == []


def test_a_log_line_stays_one_line():
    line = log.line("warning", "two\nlines", 'a "b"\n', 3)
    assert line == 'rankwatch: run="a \\"b\\"\\n" rank=3 warning: two | lines'
