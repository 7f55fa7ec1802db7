"""Hosts with a network and a name of their own, joined by a bridge whose traffic a test can drop.

The bridge is in a namespace too, so the machine's own network is untouched and nothing has a route
out. The test's own thread moves there, and so does whatever it starts, such as Prometheus.
"""

import contextlib
import ctypes
import os
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from tests.harness import needs
from tests.harness.site import Site
from tests.harness.waiting import until

_CLONE_NEWNET = 0x40000000
AGENT_PORT, STORE_PORT = 29310, 29500
MONITORING = SimpleNamespace(ip="10.77.0.1")
"""The test's own end of the bridge, to cut a host off from."""
_libc = ctypes.CDLL(None, use_errno=True)


def _ip(*commands, prefix=()):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Host(Site):
    def __init__(self, directory, number, setup="", own_processes=False):
        """``setup`` is a shell script that runs there first."""
        super().__init__(directory)
        self.name, self.ip = directory.name, f"10.77.0.{10 + number}"
        self.address = f"{self.ip}:{AGENT_PORT}"
        self.env |= {"RANKWATCH_LISTEN": self.address, "GLOO_SOCKET_IFNAME": "eth0"}
        hosts = directory.parent / "hosts"
        with hosts.open("a") as known:
            print(self.ip, self.name, file=known)
        kinds = ["--net", "--uts", "--mount", *["--ipc", "--pid"] * own_processes]
        as_init = ["--kill-child", "--mount-proc"] * own_processes
        # The shell stays, to reap orphans.
        script = f"""hostname {self.name}; mount --bind "$0" /etc/hosts
            {setup}
            echo is up; while :; do sleep 3600 & wait $!; done"""
        unshare = ["setpriv", "--pdeathsig=KILL", "unshare", *kinds, *as_init]
        keeper = super().start([*unshare, "sh", "-ec", script, hosts])
        until(lambda: "is up" in keeper.output or keeper.process.poll() is not None)
        assert "is up" in keeper.output, keeper.output
        first = psutil.Process(keeper.process.pid)
        self.pid = pid = first.children()[0].pid if own_processes else first.pid
        self._enter = ["nsenter", f"--target={pid}", *kinds, "env", f"--chdir={directory}"]
        _ip(
            f"link add {self.name} type veth peer name eth0 netns {pid}",
            f"link set {self.name} master br0 up",
        )
        own = f"addr add {self.ip}/24 dev eth0", "link set eth0 up", "link set lo up"
        _ip(*own, prefix=self._enter)

    def start(self, command, env=None, **popen):
        return super().start([*self._enter, *command], env, **popen)

    def cut_off(self, *others, but_ports=()):
        """Drop its traffic with those hosts."""
        addresses, ports = ", ".join(host.ip for host in others), ", ".join(map(str, but_ports))
        spared = f"tcp sport {{{ports}}} accept; tcp dport {{{ports}}} accept;" if ports else ""
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; {spared} "
            f"ip {field} {{{addresses}}} drop; }}"
            for hook, field in (("input", "saddr"), ("output", "daddr"))
        )
        rules = "table inet cut {\n" + "\n".join(chains) + "\n}\n"
        subprocess.run([*self._enter, "nft", "-f", "-"], input=rules, text=True, check=True)

    def reconnect(self):
        subprocess.run([*self._enter, "nft", "delete table inet cut"], check=True)


@contextlib.contextmanager
def network(directory):
    needs.program("nft")
    with contextlib.ExitStack() as cleanup:
        home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        cleanup.callback(os.close, home)
        if _libc.unshare(_CLONE_NEWNET):
            pytest.skip(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        cleanup.callback(_libc.setns, home, _CLONE_NEWNET)
        _ip("link set lo up", "link add br0 type bridge")
        _ip(f"addr add {MONITORING.ip}/24 dev br0", "link set br0 up")
        (directory / "hosts").write_text("127.0.0.1 localhost\n")
        yield


@contextlib.contextmanager
def hosts(directory, count):
    with network(directory), contextlib.ExitStack() as cleanup:
        yield [
            cleanup.enter_context(contextlib.closing(Host(directory / f"node{n}", n)))
            for n in range(1, count + 1)
        ]
