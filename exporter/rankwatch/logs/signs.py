"""Known failures that are not exceptions: what the kernel, NCCL and the scheduler report."""

import re

from rankwatch.diagnosis import known_failures
from rankwatch.logs.events import Sign
from rankwatch.logs.lines import Line

NEEDLES = tuple(row.needle for row in known_failures.TABLE)

# Health checks and help texts use the same words, so a line must also read as a report.
_REPORT = re.compile(
    r"NVRM|Xid|NCCL WARN|CANCELLED|OOMKilled|death signal|No space left|quota exceeded"
    r"|Cuda failure|Duplicate GPU|(?i:error\b|fatal|exception|fault\b|killed|watchdog)"
)
_HANDLED = re.compile(r"(?i:(?<!NCCL )warn|retry(?!_EXC)|skipp|ignor|falling back)|^\W*rankwatch\b")
_HOSTS = re.compile(
    r"([\w.-]{1,255}):\d+:\d+ \[\d+\] |srun: error: ([\w.-]{1,255}): task"
    r"|Node failure on ([\w.-]{1,255})$"
)


def parse(line: Line) -> Sign | None:
    body = line.body
    failure = known_failures.match(body)
    if failure is None or not _REPORT.search(body):
        return None
    if _HANDLED.search(body) and failure.role is not known_failures.Role.SCHEDULER:
        return None
    named = _HOSTS.search(body[:400])
    host = next(filter(None, named.groups())) if named else line.writer.host
    return Sign(line.place, line.writer, failure, host)
