"""A job of the fire drill, and its right answer."""

import json
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from tests.harness import standin
from tests.harness.client import blame
from tests.harness.site import FAULTY_JOB, RANKWATCH, ROOT, torchrun

JOBS = Path(__file__).with_name("jobs")


@dataclass(frozen=True)
class Case:
    command: str
    """A script in ``jobs`` or "demo", and its arguments."""
    ranks: int
    culprits: dict | None = None
    """The cause of each rank that the page names. None for a job that must not page."""
    says: tuple = ()
    """Patterns that the page matches. ``@{text}`` stands for the script's line with that text."""
    never_says: tuple = ()
    site: str | None = None
    """Text on the line that is the first culprit's site."""
    threshold: int = 8
    thresholds: int = 1
    """After how many the page is due. 0 for a job that fails, or a hang that cannot heal."""
    saved: dict = field(default_factory=dict)
    """Files of the incident, with a pattern that each matches."""
    options: tuple = ()
    launcher: tuple = ()
    env: dict = field(default_factory=dict)
    standin: str | None = None
    """The version of torch that the stand-in plays. None for the real torch."""
    on_gpu: bool = False
    times_out: bool = False
    """Whether the answer must still hold once torch's timeout has ended the job."""

    def __str__(self):
        settings = [f"{name}={value}" for name, value in self.env.items()]
        where = [f"on {self.standin}"] if self.standin else []
        return " ".join([self.command, *self.options, *settings, *where])

    @property
    def script(self):
        name = self.command.split()[0]
        return Path(FAULTY_JOB) if name == "demo" else JOBS / f"{name}.py"

    def start(self, site, *, with_rankwatch=True):
        runner = [standin.RUN] if self.standin else [ROOT / "tests/gpu/run.py"] * self.on_gpu
        script = [*runner, self.script, *self.command.split()[1:]]
        command = [*torchrun(self.ranks, *self.launcher), *script]
        env = self.env | ({"STANDIN_TORCH": self.standin} if self.standin else {})
        options = "--run=drill", f"--stuck-after={self.threshold}", *self.options
        return site.run(command, *options, env=env) if with_rankwatch else site.start(command, env)

    def line(self, text):
        lines = self.script.read_text().splitlines()
        (number,) = [n for n, line in enumerate(lines, 1) if text in line]
        return f"{self.script.name}:{number}"

    def faults_in_answer(self, named, text):
        if named != (self.culprits or {}):
            yield f"named {named}"
        for pattern in self.says:
            with_lines = re.sub(r"@\{(.*?)\}", lambda m: re.escape(self.line(m[1])), pattern)
            if not re.search(with_lines, text):
                yield f"does not say {pattern!r}"
        yield from (f"says {pattern!r}" for pattern in self.never_says if re.search(pattern, text))

    def faults_in_incident(self, folder):
        verdict = json.loads((folder / "verdict.json").read_text())
        if blame(verdict) != self.culprits:
            yield f"the incident names {blame(verdict)}"
        elif verdict["hosts"]:
            yield f"the incident names the hosts {verdict['hosts']}"
        elif self.site and (found := verdict["culprits"][0]["site"]) != self.line(self.site):
            yield f"the site is {found}"
        for name, pattern in self.saved.items():
            if name == "rankwatch diagnose":
                text = subprocess.run([*RANKWATCH, "diagnose", folder], capture_output=True).stdout
            else:
                text = (folder / name).read_bytes()
            if not re.search(pattern, text.decode(), re.DOTALL):
                yield f"{name} lacks {pattern!r}"
