"""The format of a log line, and warnings that go straight to standard error.

The ``logging`` module is left alone in a training process: its configuration is the user's.
"""

import contextlib
import errno
import hashlib
import json
import os
import re
import socket

_warned: set[str] = set()


def line(level: str, message: str, run: str | None = None, rank: int | None = None) -> str:
    """One line that carries the run and the rank, with ``-`` where there is none."""
    name = run or "-"
    if not re.fullmatch(r"[\w.:/@-]+", name):
        name = json.dumps(name, ensure_ascii=False)
    text = " | ".join(message.splitlines())
    return f"rankwatch: run={name} rank={'-' if rank is None else rank} {level}: {text}"


def printable(text: str) -> str:
    """Escape control characters, so that a name from the job cannot control the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def write(level: str, message: str, run: str | None = None, rank: int | None = None) -> None:
    """Log with a single write, so that lines from different ranks do not interleave."""
    with contextlib.suppress(OSError):
        os.write(2, (line(level, message, run, rank) + "\n").encode(errors="replace"))


def warn_once(topic: str, message: str, run: str | None, rank: int | None, port: int = 0) -> None:
    """Warn, unless this process or another of the same job on this host has done so.

    The first to warn binds an abstract socket named after the job and the topic. That needs no
    file system, which may be the very problem, and it disappears with the process.
    """
    if port:  # a job of the same name on another port is another job, and needs its own warning
        topic = f"{topic} {port}"
    if topic in _warned:
        return
    _warned.add(topic)
    key = repr((os.getuid(), run or os.getppid(), topic)).encode()
    try:
        claim = socket.socket(socket.AF_UNIX)
    except OSError:
        pass
    else:
        try:
            claim.bind(f"\0rankwatch-{hashlib.sha256(key).hexdigest()[:32]}")
        except OSError as error:
            claim.close()
            if error.errno == errno.EADDRINUSE:
                return
        else:
            claim.detach()  # never closed, since its number may come to be the script's
    write("warning", message, run, rank)
