"""Running ``losing_job.py``, and comparing what it has lost with what the agents have counted."""

import collections
import contextlib
import json
import time
from pathlib import Path

from rankwatch.demo.processes import free_port
from tests.harness.site import torchrun
from tests.harness.waiting import until

LOST, COUNTED = "torch_job_lost_seconds_total", "torch_job_rank_seconds_total"
_SCRIPT = str(Path(__file__).with_name("losing_job.py"))
_LONGEST_PLAN = 600


class LosingJob:
    def __init__(self, hosts, per_host, *attempts):
        self._hosts, self._per_host, self._attempts = hosts, per_host, attempts
        self._notes = hosts[0].directory / "notes"
        self._notes.touch()
        self._began = None
        self._launchers = []

    @property
    def age(self):
        return time.monotonic() - self._began

    def launch(self, *options, restarts=0):
        self._began = self._began or time.monotonic()
        port, plan, self._launchers = free_port(), json.dumps(self._attempts), []
        first = self._hosts[0]
        shared = f"--incident-dir={first.incidents}", f"--lost-time-dir={first.directory / 'lost'}"
        options = "--run=llm", *shared, *options
        for index, host in enumerate(self._hosts):
            place = f"--nnodes={len(self._hosts)}", f"--node-rank={index}"
            command = torchrun(self._per_host, *place, f"--max-restarts={restarts}", port=port)
            self._launchers.append(host.run([*command, _SCRIPT, self._notes, plan], *options))

    def wait_for_note(self, what):
        until(lambda: f'"{what}"' in self._notes.read_text(), _LONGEST_PLAN)

    def wait_for_exit(self):
        for launcher in self._launchers:
            launcher.process.wait(_LONGEST_PLAN)

    def planted(self):
        """In seconds of the whole job, like ``counted``."""
        found, since = collections.Counter(), ("startup", self._began)
        for what, value in map(json.loads, self._notes.read_text().splitlines()):
            if what == "crash":
                since = "restart", value
            elif what == "first step":
                found[since[0]] += value - since[1]
            elif what != "end":
                found[what] += value
        return found

    def counted(self):
        """By cause, and the share of the ranks' wall time that has been counted at all."""

        def exported():
            with contextlib.suppress(OSError):  # an agent may be starting again
                found = [one for host in self._hosts if (one := host.metrics()).select(LOST)]
                return found[0] if len(found) == 1 else None

        found, size = until(exported), len(self._hosts) * self._per_host
        share = found.value(COUNTED) / size / self.age
        return {cause: value / size for cause, value in found.by("cause", LOST).items()}, share
