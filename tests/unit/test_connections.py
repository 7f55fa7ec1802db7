"""Reading a process's TCP connections from the real /proc."""

import asyncio
import os
import socket
import subprocess

import pytest

from rankwatch import proc
from rankwatch.agent.sources import connections


@pytest.fixture
def connection():
    with socket.create_server(("127.0.0.2", 0)) as server:
        address = server.getsockname()
        with socket.create_connection(address, source_address=("127.0.0.3", 0)) as client:
            yield client


@pytest.fixture
def table_reads(monkeypatch):
    pids, real = [], proc.tcp_connections
    monkeypatch.setattr(proc, "tcp_connections", lambda pid: pids.append(pid) or real(pid))
    monkeypatch.setattr(connections, "_tables", {})
    return pids


def test_a_connection_is_found_by_its_inode(connection):
    inode = os.fstat(connection.fileno()).st_ino
    local, remote, unanswered = proc.tcp_connections(os.getpid())[inode]
    assert (str(local), str(remote), unanswered) == ("127.0.0.3", "127.0.0.2", 0)
    assert inode in proc.socket_inodes(os.getpid())


@pytest.mark.parametrize(("shared_for", "reads"), [(3600, 1), (0, 8)])
def test_ranks_share_one_read_for_a_moment(connection, table_reads, monkeypatch, shared_for, reads):
    async def read_all(pid):
        return [await connections.read(pid) for _ in range(8)]

    monkeypatch.setattr(connections, "_SHARED_FOR", shared_for)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=connection) as rank:
        assert asyncio.run(read_all(rank.pid)) == [None] * 8  # loopback is no other host
    assert len(table_reads) == reads


def test_a_process_without_sockets_costs_no_read(table_reads):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["cat"], **pipes) as rank:
        assert asyncio.run(connections.read(rank.pid)) is None
    assert table_reads == []
