"""Real Slurm: a controller and its nodes, each a host in namespaces, and two users.

    with slurm.cluster(tmp_path, task_prolog="echo export A=1") as cluster:
        with cluster.monitoring() as watched:
            job = cluster.submit(slurm.SBATCH, PUPPET, user="bob")
            ranks = cluster.ranks(2)
            cluster.run("scancel", job.id)

Each host has its own processes, users, /tmp, /run and cgroups, so the machine's are untouched, and
the end of its first process ends all the others. The hosts share ``cluster.directory``.
"""

import contextlib
import os
import re
import shlex
import socket
import struct
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.harness import namespaces, needs
from tests.harness.monitoring import monitoring
from tests.harness.site import ROOT, Rank
from tests.harness.waiting import TIMEOUT, becomes, until

SBATCH = ROOT / "examples/slurm/train.sbatch"
USERS = {"alice": 61001, "bob": 61002}
_FREEZER = Path("/sys/fs/cgroup/freezer")
_CONFIG = """
ClusterName=test
SlurmctldHost=ctl
SlurmUser=root
StateSaveLocation={directory}/ctl/state
# It holds sockets, whose paths must be short. Each host has its own /run.
SlurmdSpoolDir=/run/slurmd
ProctrackType=proctrack/cgroup
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
# A requeued job cannot start again until its old credential has expired.
AuthInfo=cred_expire=30
ReturnToService=2
GresTypes=gpu
NodeName=node[1-{nodes}] CPUs=2 Gres=gpu:8
PartitionName=main Nodes=ALL Default=YES State=UP
"""


class Node(namespaces.Host):
    """As a ``Client``, it asks the agent on the default port."""

    def __init__(self, directory, number, cgroup):
        self._cgroup = cgroup / directory.name
        self._cgroup.mkdir()
        shared = directory.parent
        setup = [
            "mount -t tmpfs none /run; mkdir /run/munge /run/freezer /run/slurmd",
            # The example asks for 8 GPUs, and Slurm takes any character device for one.
            "for n in 0 1 2 3 4 5 6 7; do ln -s /dev/null /run/gpu$n; done",
            *(_bind(shared / name, f"/etc/{name}") for name in ("passwd", "group")),
            _bind(self._cgroup, "/run/freezer"),
            f"mount -t tmpfs none {_FREEZER.parent}",
            f"mkdir {_FREEZER}; mount --move /run/freezer {_FREEZER}",
            *_own_directories(shared),
        ]
        super().__init__(directory, number, "\n".join(setup), own_processes=True)
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "SLURM_CONF": str(shared / "slurm.conf"),
            "PUPPET_SOCKET": self.env["PUPPET_SOCKET"],
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        }

    def start_as(self, user, command, env=None, **popen):
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        names = {"USER": user, "HOME": str(self.directory.parent / "home" / user)}
        return self.start([*become, *command], names | (env or {}), **popen)

    def agent_log(self):
        """Of all users and ports. It is lost with the host."""
        paths = Path(f"/proc/{self.pid}/root/tmp").glob("rankwatch*/*/agent.log")
        return "".join(path.read_text() for path in paths)

    def kill_all(self):
        # A frozen process does not die until it is thawed.
        for state in self._cgroup.rglob("freezer.state"):
            with contextlib.suppress(OSError):
                state.write_text("THAWED")
        super().kill_all()

    def close(self):
        print(f"--- agents of {self.name}\n{self.agent_log()[-3000:]}")
        super().close()


class Job:
    def __init__(self, cluster, number, home):
        self.id = number
        self._cluster, self._log = cluster, home / f"slurm-{number}.out"

    @property
    def output(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def field(self, name):
        """From ``scontrol show job``."""
        shown = self._cluster.run("scontrol", "show", "job", self.id)
        return re.search(rf"\b{name}=(\S*)", shown)[1]

    def wait_for_attempt(self, number):
        """Slurm starts a requeued job once its old credential has expired. Do not hurry it: a node
        refuses a credential from the second in which it revoked the old one."""
        until(lambda: self.field("Restarts") == str(number))
        becomes(lambda: self.field("JobState"), "RUNNING")

    def wait(self):
        """Wait until it has left its nodes, and return its state, such as "CANCELLED"."""
        until(lambda: not self._cluster.run("squeue", "--noheader", f"--jobs={self.id}"), 150)
        return self.field("JobState")


class Cluster:
    def __init__(self, directory, controller, nodes, listener):
        self.directory, self.controller, self.nodes = directory, controller, nodes
        self.targets = directory / "targets"
        self.jobs = []
        self._listener, self._ranks = listener, []

    def home(self, user):
        return self.directory / "home" / user

    def run(self, *command, user="root", env=None):
        """Run a command on the controller, in the user's home, and return what it prints."""
        in_home = ["env", f"--chdir={self.home(user)}", *map(str, command)]
        started = self.controller.start_as(user, in_home, env)
        self.controller.started.remove(started)  # there are too many to print them all
        assert started.wait() == 0, started.output
        return started.output.strip()

    def script(self, source, name="job.sbatch"):
        return self.controller.script(source.lstrip("\n"), name)

    def submit(self, *words, user="alice", env=None):
        """``words`` are sbatch's. The job gets no variable of rankwatch's but those in ``env``."""
        given = {
            "PUPPET_SOCKET": self._listener.getsockname(),
            "RANKS_PER_NODE": "1",
            "OMP_NUM_THREADS": "1",
            **{name: str(value) for name, value in (env or {}).items()},
        }
        number = self.run("sbatch", "--parsable", *words, user=user, env=given)
        self.jobs.append(Job(self, number, self.home(user)))
        return self.jobs[-1]

    def ranks(self, count):
        """The next puppets to report, by rank, with their process ids as the test sees them."""
        found = []
        for _ in range(count):
            connection = self._listener.accept()[0]
            found.append(Rank(connection))
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4)
            (found[-1].pid,) = struct.unpack("i", peer)
        self._ranks += found
        return sorted(found, key=lambda rank: rank.rank)

    def monitoring(self, interval="1s"):
        """A Prometheus that finds the agents in ``targets``, and its Alertmanager."""
        return monitoring(self.controller, interval=interval, targets_dir=self.targets)

    def close(self):
        for job in self.jobs:
            print(f"--- job {job.id}\n{job.output[-3000:]}")
        for rank in self._ranks:
            rank.close()


@contextlib.contextmanager
def cluster(directory, nodes=2, task_prolog=None, config=()):
    """``task_prolog`` is the text of a shell script, and ``config`` more lines for slurm.conf."""
    for name in ("slurmctld", "slurmd", "sbatch", "munged"):
        needs.program(name)
    directory /= "slurm"
    with contextlib.ExitStack() as cleanup:
        cgroup = cleanup.enter_context(_freezer_cgroup())
        _write_files(directory, nodes, task_prolog, config)
        cleanup.enter_context(namespaces.network(directory))
        hosts = [
            cleanup.enter_context(contextlib.closing(Node(directory / name, number, cgroup)))
            for number, name in enumerate(["ctl", *(f"node{n + 1}" for n in range(nodes))])
        ]
        munge = [f"--key-file={directory / 'munge.key'}", "--seed-file=/run/munge/seed"]
        for host in hosts:
            host.start(["munged", "--foreground", "--force", *munge], stderr=subprocess.DEVNULL)
        for host in hosts:
            until(Path(f"/proc/{host.pid}/root/run/munge/munge.socket.2").exists)
            daemon = host.start(["slurmctld" if host is hosts[0] else "slurmd", "-D"])
            until(lambda daemon=daemon: re.search("Running as primary|started on", daemon.output))

        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(directory / "puppets"))
        (directory / "puppets").chmod(0o777)
        listener.listen(64)
        listener.settimeout(TIMEOUT)
        started = Cluster(directory, hosts[0], hosts[1:], listener)
        cleanup.callback(started.close)
        becomes(lambda: started.run("sinfo", "--noheader", "--format=%t %D"), f"idle {nodes}")
        yield started


def _write_files(directory, nodes, task_prolog, config):
    homes = {user: directory / "home" / user for user in ("root", *USERS)}
    for user, home in homes.items():
        home.mkdir(parents=True)
        os.chown(home, USERS.get(user, 0), USERS.get(user, 0))
    (directory / "targets").mkdir()
    (directory / "targets").chmod(0o1777)
    prolog = [f"TaskProlog={directory / 'prolog'}"] if task_prolog else []
    files = {
        "slurm.conf": [_CONFIG.format(directory=directory, nodes=nodes), *prolog, *config],
        "gres.conf": ["Name=gpu File=/run/gpu[0-7]"],
        "cgroup.conf": ["CgroupPlugin=cgroup/v1"],
        "prolog": ["#!/bin/sh", task_prolog or ""],
        "munge.key": [os.urandom(64).hex()],
        "passwd": [
            Path("/etc/passwd").read_text().strip(),
            *(f"{user}:x:{n}:{n}::{homes[user]}:/bin/sh" for user, n in USERS.items()),
        ],
        "group": [
            Path("/etc/group").read_text().strip(),
            *(f"{user}:x:{n}:" for user, n in USERS.items()),
        ],
    }
    for name, lines in files.items():
        (directory / name).write_text("\n".join([*lines, ""]))
    (directory / "prolog").chmod(0o755)
    (directory / "munge.key").chmod(0o400)


@contextlib.contextmanager
def _freezer_cgroup():
    """Slurm tracks and suspends a job's processes with it."""
    top = _FREEZER / f"rankwatch-test-{uuid.uuid4().hex[:8]}"
    try:
        top.mkdir()
    except OSError as error:
        pytest.skip(f"Slurm needs root and the freezer of cgroup v1: {error}")

    def remove():
        for path, _, _ in os.walk(top, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(path)
        return not top.exists()

    try:
        yield top
    finally:
        until(remove)


def _own_directories(shared):
    """Commands that give a host an empty /tmp, and let its users reach this Python and checkout.

    A closed directory on the way, such as /root, is replaced by one that holds only those.
    """
    needed = sorted({Path(path).resolve() for path in (shared, ROOT, sys.prefix, sys.base_prefix)})
    closed = {up for path in needed for up in path.parents if not up.stat().st_mode & 1}
    emptied = {Path("/tmp"), Path("/dev/shm"), *closed}
    kept = {f"/run/kept{n}": path for n, path in enumerate(needed) if emptied & set(path.parents)}
    outermost = [path for path in emptied if not emptied & set(path.parents)]
    return [
        *(_bind(path, aside, "--mkdir") for aside, path in kept.items()),
        *(shlex.join(["mount", "-t", "tmpfs", "none", str(path)]) for path in outermost),
        *(_bind(aside, path, "--mkdir") for aside, path in kept.items()),
    ]


def _bind(source, target, *flags):
    return shlex.join(["mount", "--bind", *flags, str(source), str(target)])
