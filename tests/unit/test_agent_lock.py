"""Which port an agent takes."""

import socket

import pytest

from rankwatch import runtime
from rankwatch.agent.lock import AgentLock
from rankwatch.demo.processes import free_port
from rankwatch.options import Address


def port_taken(directory, wanted, **how):
    """The agent then crashes."""
    agent_dir = runtime.AgentDir(directory, Address("127.0.0.1", wanted))
    lock = AgentLock(agent_dir, standalone=False, tls=False, **how)
    with lock.socket:
        assert lock.socket.getsockname()[1] == lock.agent_dir.listen.port == agent_dir.agent().port
    return lock.agent_dir.listen.port


def test_after_a_crash_it_takes_its_port_again_unless_that_is_in_use(tmp_path):
    first = port_taken(tmp_path, 0)
    assert port_taken(tmp_path, 0) == first
    with socket.create_server(("127.0.0.1", first)):
        assert port_taken(tmp_path, 0) != first


def test_it_leaves_a_fixed_port_only_if_it_must_and_may(tmp_path):
    wanted = free_port()
    assert port_taken(tmp_path, wanted, may_move=True) == wanted
    with socket.create_server(("127.0.0.1", wanted)):
        with pytest.raises(runtime.PortInUse):
            port_taken(tmp_path, wanted)
        assert port_taken(tmp_path, wanted, may_move=True) != wanted
