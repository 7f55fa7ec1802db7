"""``rankwatch diagnose`` on logs of 1 GB, beside a plain search of the same file in Python."""

import json
import re
import subprocess
import sys

from benchmarks.dump_files import measure
from benchmarks.figure import Figure
from tests.harness.site import RANKWATCH
from tests.unit import log_lines

SIZE, MAX_SECONDS, MAX_MEGABYTES = 10**9, 30, 200
RANKS, CULPRIT = 4096, 2731
# The least that a reader of lines can do: it looks for three words, and parses nothing.
LINE_BY_LINE = """
import re, sys
words = re.compile("Traceback|Watchdog|exitcode")
print(sum(bool(words.search(line)) for line in open(sys.argv[1], errors="replace")))
"""


def training():
    return "".join(
        f"[rank{n % 64}]: step {n} | loss 2.{n * 7919 % 10**4} | lr 3.0e-4 | grad norm 0.{n % 97} "
        f"| {n * 31 % 10**5} tokens/s | memory 61.2 GiB\n"
        for n in range(10_000)
    )


def errors():
    return "".join(
        log_lines.prefixed(f"[rank{n % 64}]:", log_lines.caught(f"ValueError: bad sample {n}"))
        for n in range(5000)
    )


FILLERS = {
    "lines of training": training,
    "one line": lambda: re.sub(r"\[rank\d+\]:|\n", " ", training()),
    "nothing but errors": errors,
}


def write(path, filler):
    """The log ends in a hang of a large job, in which one rank is a collective behind."""
    others = [rank for rank in range(RANKS) if rank != CULPRIT]
    end = f"\n{log_lines.each(log_lines.timed_out, others)}{log_lines.signalled(CULPRIT)}".encode()
    with path.open("wb") as file:
        while file.tell() < SIZE - len(end):
            file.write(filler)
        file.write(end)


def run(site):
    path = site.directory / "job.out"
    for name, filler in FILLERS.items():
        write(path, filler().encode())
        _, base = measure(site, [sys.executable, "-c", LINE_BY_LINE, path])
        command = [*RANKWATCH, "diagnose", "--json", path]
        started, cost = measure(site, command, stderr=subprocess.DEVNULL)
        verdict = json.loads(started.output)
        assert [culprit["rank"] for culprit in verdict["culprits"]] == [CULPRIT], verdict["summary"]
        what, other = f"diagnose, 1 GB of {name}", "a search line by line"
        yield Figure(what, cost.seconds, "s", MAX_SECONDS, (other, base.seconds))
        yield Figure(f"{what}, CPU time", cost.cpu_seconds, "s", None, (other, base.cpu_seconds))
        yield Figure(
            f"{what}, peak memory", cost.megabytes, "MB", MAX_MEGABYTES, (other, base.megabytes)
        )
    path.unlink()
