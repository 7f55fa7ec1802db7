from datetime import timedelta

import pytest

from rankwatch import log, options
from rankwatch.options import Address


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
        ("localhost:1", Address("127.0.0.1", 1)),
        ("[::1]:9", Address("::1", 9)),
    ],
)
def test_addresses(text, address):
    assert options.parse_address(text) == address
    assert options.parse_address(str(address)) == address


@pytest.mark.parametrize(
    "text", ["29310", "host", ":0", ":65536", "::1:9", "http://host:1", "../x:1"]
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


def test_a_log_line_stays_one_line():
    line = log.line("warning", "two\nlines", 'a "b"\n', 3)
    assert line == 'rankwatch: run="a \\"b\\"\\n" rank=3 warning: two | lines'
