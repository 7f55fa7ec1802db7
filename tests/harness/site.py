"""One host as rankwatch sees it: a port, a runtime directory, and the programs started there."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import psutil

from rankwatch.demo.processes import free_port
from tests.harness.client import Client
from tests.harness.waiting import TIMEOUT, until

ROOT = Path(__file__).parents[2]
PUPPET = str(Path(__file__).with_name("puppet.py"))
FAULTY_JOB = str(ROOT / "exporter/rankwatch/demo/job.py")
# The agent logs a clean end in either way, because most kernels forget an exit status once the
# launcher has collected it.
CLEAN_END = "(exited with status 0|ended without an exception)"
RANKWATCH = [sys.executable, "-m", "rankwatch"]
# The workers may use another environment, with another torch. It needs no rankwatch.
PYTHON = os.environ.get("RANKWATCH_TEST_PYTHON", sys.executable)


def torchrun(ranks, *flags, port=None):
    master = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return [PYTHON, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *master, *flags]


def rank_variables(rank, world_size, port):
    """What a launcher sets for a worker."""
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "MASTER_PORT": port}
    return {"MASTER_ADDR": "127.0.0.1", **{name: str(value) for name, value in names.items()}}


class StartedProcess:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def our_lines(self, level):
        lines = self.output.splitlines()
        return [line for line in lines if "rankwatch: run=" in line and f" {level}: " in line]

    def wait(self):
        return self.process.wait(TIMEOUT)


class Rank:
    def __init__(self, connection):
        connection.settimeout(TIMEOUT)
        self._connection, self._stream = connection, connection.makefile("rw")
        self.rank, self.pid = json.loads(self._stream.readline())

    def begin(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self._stream, flush=True)

    def finish(self):
        return json.loads(self._stream.readline())

    def do(self, code):
        self.begin(code)
        return self.finish()

    def signal(self, number):
        os.kill(self.pid, number)

    def release_gil(self):
        self.signal(signal.SIGUSR1)
        self.finish()

    def close(self):
        """Close the connection, so that the worker runs off the end of its script."""
        with contextlib.suppress(OSError):
            self._stream.close()
        self._connection.close()


def together(ranks, code):
    for rank in ranks:
        rank.begin(code)
    return [rank.finish() for rank in ranks]


def join(ranks):
    """Make puppets that were started with ``--no-init`` join their group at the same moment.

    Otherwise the first to import torch waits for the last, which can count as a hang under a
    threshold of a few seconds.
    """
    together(ranks, "dist.init_process_group('gloo')")
    return ranks


class Site(Client):
    def __init__(self, directory):
        super().__init__(f"127.0.0.1:{free_port()}")
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.runtime = directory / "runtime"
        self.incidents = directory / "incidents"
        self.started = []
        self._ranks = []
        self._mark = f"rankwatch-test-{uuid.uuid4().hex}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + self._mark)
        self._listener.listen(64)
        self._listener.settimeout(TIMEOUT)
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("RANKWATCH_", "SLURM_"))},
            "RANKWATCH_LISTEN": self.address,
            "RANKWATCH_RUNTIME_DIR": str(self.runtime),
            "RANKWATCH_INCIDENT_DIR": str(self.incidents),
            "XDG_CACHE_HOME": str(directory / "cache"),
            "XDG_STATE_HOME": str(directory / "state"),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PUPPET_SOCKET": self._mark,
        }

    def script(self, source, name="script.py"):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return str(path)

    def start(self, command, env=None, **popen):
        log = self.directory / f"output-{len(self.started)}.log"
        with log.open("wb") as output:
            popen = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, **popen}
            process = subprocess.Popen(
                command,
                env={**self.env, **(env or {})},
                cwd=self.directory,
                start_new_session=True,
                **popen,
            )
        self.started.append(StartedProcess(process, log))
        return self.started[-1]

    def run(self, command, *options, env=None, **popen):
        return self.start([*RANKWATCH, "run", *options, "--", *command], env, **popen)

    def agent(self, *options):
        started = self.start([*RANKWATCH, "agent", *options])
        until(self.is_up)
        return started

    def ranks(self, count):
        """The next puppets to report, by rank."""
        found = [Rank(self._listener.accept()[0]) for _ in range(count)]
        self._ranks += found
        return sorted(found, key=lambda rank: rank.rank)

    def puppets(self, count, *options, env=None, launcher=(), script=()):
        self.job = self.run([*torchrun(count, *launcher), PUPPET, *script], *options, env=env)
        ranks = self.ranks(count)
        until(lambda: {rank.rank for rank in ranks} <= self.states().keys())
        return ranks

    def joined_puppets(self, count, *options, **more):
        return join(self.puppets(count, *options, script=["--no-init"], **more))

    def saved(self, complete=True):
        """The incidents' folders, oldest first."""
        found = [
            (json.loads(path.read_text()), path.parent)
            for path in self.incidents.glob("*/incident.json")
        ]
        found.sort(key=lambda pair: pair[0]["created"])
        return [folder for manifest, folder in found if manifest["complete"] or not complete]

    def agent_pid(self):
        return json.loads((self.runtime / self.address / "agent.json").read_text())["pid"]

    def agent_log(self):
        path = self.runtime / self.address / "agent.log"
        return path.read_text() if path.exists() else ""

    def kill_all(self):
        """Kill everything that was started here, as if the host were lost.

        Each process has the site's mark in its environment, even an agent that detached itself.
        """
        until(lambda: self.signal_all(signal.SIGSTOP) + self.signal_all(signal.SIGKILL) == 0)

    def close(self):
        self.kill_all()
        for started in self.started:
            started.process.wait()
            print(f"--- {started.process.args}\n{started.output[-1500:]}")
        print(f"--- agent.log\n{self.agent_log()[-1500:]}")
        for rank in self._ranks:
            rank.close()
        self._listener.close()

    def signal_all(self, number):
        count = 0
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("PUPPET_SOCKET") == self._mark:
                    process.send_signal(number)
                    count += 1
        return count
