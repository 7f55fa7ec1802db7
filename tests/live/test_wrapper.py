"""A command cannot tell that ``rankwatch run`` wraps it."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.harness.site import RANKWATCH
from tests.harness.waiting import until

COUNT_SIGNALS = """
import os, signal, sys
number = int(sys.argv[1])
signal.pthread_sigmask(signal.SIG_BLOCK, [number, signal.SIGRTMAX])
print("ready", flush=True)
while (received := signal.sigwait([number, signal.SIGRTMAX])) == number:
    print("got", flush=True)
"""


def python(code, *arguments):
    return [sys.executable, "-c", code, *map(str, arguments)]


@pytest.mark.parametrize(
    ("shell", "status"),
    [("exit 0", 0), ("exit 7", 7), ("kill -TERM $$", -15), ("kill -KILL $$", -9)],
)
def test_the_exit_status_is_the_commands(site, shell, status):
    assert site.run(["sh", "-c", shell]).wait() == status


def test_a_missing_command_ends_as_in_a_shell(site):
    job = site.run(["no-such-launcher"])
    assert job.wait() == 127
    assert "cannot run 'no-such-launcher': No such file" in job.output


def test_input_output_and_arguments_pass_untouched(site):
    code = "import sys; print(sys.stdin.read(), sys.argv[1:])"
    job = site.run(python(code, "--listen", "--help", "--"), stdin=subprocess.PIPE)
    job.process.communicate(b"typed")
    assert job.output == "typed ['--listen', '--help', '--']\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGRTMIN])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_exactly_once(site, number, send):
    job = site.run(python(COUNT_SIGNALS, int(number)))
    until(lambda: "ready" in job.output)
    send(job.process.pid, number)
    until(lambda: "got" in job.output)
    # The wrapper forwards this signal after any duplicate of the first one.
    job.process.send_signal(signal.SIGRTMAX)
    assert job.wait() == 0
    assert job.output == "ready\ngot\n"


def test_the_terminal_stays_the_commands(site):
    code = """
import os, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has the tests ignore it
try:
    print("foreground", os.tcgetpgrp(0) == os.getpgrp(), input("name? "), flush=True)
    while True:
        time.sleep(0.05)
except KeyboardInterrupt:
    raise SystemExit(5)
"""
    ours, theirs = pty.openpty()
    take_terminal = (
        "import os, sys; os.close(os.open(os.ttyname(0), 2)); os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = python(take_terminal, *RANKWATCH, "run", "--", *python(code))
    job = site.start(command, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    os.write(ours, b"ada\n")
    shown = b""
    while b"foreground True ada" not in shown:
        shown += os.read(ours, 1000)
    os.write(ours, b"\x03")
    assert job.wait() == 5
    os.close(ours)


def test_the_users_sitecustomize_and_path_are_kept(site):
    site.script("MARK = 'theirs'", "custom/sitecustomize.py")
    env = {"PYTHONPATH": str(site.directory / "custom")}
    code = "import sys, sitecustomize; print(sitecustomize.MARK, sys.path, 'torch' in sys.modules)"
    plain, wrapped = site.start(python(code), env), site.run(python(code), env=env)
    assert plain.wait() == wrapped.wait() == 0
    assert wrapped.output == plain.output
    assert wrapped.output.startswith("theirs ")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--listen=nonsense", "--listen: cannot use 'nonsense': expected HOST:PORT"),
        ("--stuck-after=soon", "--stuck-after: cannot use 'soon': expected a duration such as"),
        ("--linger=-1", "--linger: cannot use '-1': expected a duration"),
        ("--token-file=absent", "--token-file: cannot use 'absent': expected a readable file"),
        ("--stuk-after=1s", "--stuck-after"),
    ],
)
def test_a_bad_option_stops_before_the_job_starts(site, option, message):
    job = site.run(["touch", "started"], option)
    assert job.wait() == 2
    assert message in job.output
    assert not (site.directory / "started").exists()
