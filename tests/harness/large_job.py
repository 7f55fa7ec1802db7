"""A hung job of any size: one real agent with eight stand-in workers, and simulated agents.

Each host is a tensor-parallel group. The culprit has not entered its group's all-reduce, and all
other hosts wait in their data-parallel groups. The simulated agents each have an address of their
own on loopback, join through a real TCPStore, and answer from prepared snapshots.
"""

import asyncio
import json
import pickle
import re
import resource
import sys

import msgspec

from rankwatch.agent.cluster import roster, store
from rankwatch.catalogue import State
from rankwatch.demo.processes import free_port
from rankwatch.records.dump import read_dump
from rankwatch.records.snapshot import Site, Snapshot
from rankwatch.records.tracks import reduce
from tests.harness import standin
from tests.harness.site import ROOT
from tests.harness.waiting import until

PER_HOST, HISTORY = 8, 32
STORE = """
import signal, sys, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True, wait_for_workers=False)
print("listening", flush=True)
signal.pause()
"""


def culprit_of(size):
    return size - 3


def groups_of(rank, size):
    host, local = divmod(rank, PER_HOST)
    return {
        "0": ("default_pg", range(size)),
        str(1 + local): ("dp", range(local, size, PER_HOST)),
        str(1 + PER_HOST + host): ("tp", range(host * PER_HOST, (host + 1) * PER_HOST)),
    }


def dump_of(rank, size, listed=list):
    groups = groups_of(rank, size)
    names, entries, status = list(groups), [], {}
    program = [0, 2, 1] * HISTORY + [0, 2, 1]
    is_beside_culprit = rank // PER_HOST == culprit_of(size) // PER_HOST
    issued = len(program) - is_beside_culprit - (rank == culprit_of(size))
    for index, pg_id in enumerate(program[:issued]):
        seq, is_done = index // 3 + 1, index < issued - 1 or rank == culprit_of(size)
        status[str(pg_id)] = {
            "last_enqueued_collective": seq,
            "last_completed_collective": seq - (not is_done),
        }
        shape = [[1024, 1024 * (1 + seq % 4)]]
        entries.append(
            {
                "record_id": index,
                "pg_id": pg_id,
                "process_group": (names[pg_id], groups[names[pg_id]][0]),
                "collective_seq_id": seq,
                "p2p_seq_id": 0,
                "op_id": seq,
                "profiling_name": "nccl:all_reduce",
                "time_created_ns": 10**18 + index,
                "input_sizes": shape,
                "output_sizes": shape,
                "input_dtypes": ["BFloat16"],
                "output_dtypes": ["BFloat16"],
                "state": "completed" if is_done else "scheduled",
                "retired": is_done,
                "is_p2p": False,
                "timeout_ms": 600_000,
                "frames": [{"name": "train", "filename": "/jobs/train.py", "line": 100 + pg_id}],
            }
        )
    config = {
        name: {"name": name, "desc": desc, "ranks": json.dumps(listed(members))}
        for name, (desc, members) in groups.items()
    }
    return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": entries}


def _spans(members):
    """What ``to_spans`` gives for a range, without going through it."""
    return ((members[0], members[-1] + members.step, members.step),)


def snapshots_of(host, size, usual):
    """``usual`` is the recording of any rank that is not beside the culprit."""
    for rank in range(host * PER_HOST, (host + 1) * PER_HOST):
        recording = recording_of(rank, size) if culprit_of(size) // PER_HOST == host else usual
        by_desc = {track.desc: track for track in recording.tracks.values()}
        tracks = {
            name: msgspec.structs.replace(by_desc[desc], spans=_spans(m))
            for name, (desc, m) in groups_of(rank, size).items()
        }
        is_culprit = rank == culprit_of(size)
        yield Snapshot(
            rank,
            tracks,
            recording.last_call,
            host=f"node-{host}",
            world_size=size,
            state=State.IDLE if is_culprit else State.STUCK,
            site=Site("load_batch", "train.py", 88) if is_culprit else Site("train", "train.py", 9),
            blocked=not is_culprit,
            waited=1.2,
        )


def recording_of(rank, size):
    return reduce(read_dump(json.dumps(dump_of(rank, size, lambda _: [])).encode()), {})


def address_of(host):
    return f"127.1.{host // 250}.{1 + host % 250}"


def reply(body, status="200 OK"):
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


class SimulatedAgent(asyncio.Protocol):
    """A minimal agent. It does little, since it shares the machine with what is measured."""

    def __init__(self, replies, delay):
        self._replies, self._delay, self._received = replies, delay, b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._received += data
        head, ended, body = self._received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if not ended or len(body) < int(length[1] if length else 0):
            return
        self._received, path = b"", head.split()[1].decode()
        if path == "/peer/ask" and re.search(rb"glance|snapshot", body):
            answer = self._replies["snapshots"]
            asyncio.get_running_loop().call_later(self._delay, self._transport.write, answer)
        else:
            self._transport.write(self._replies.get(path, reply(b"simulated", "404 Not Found")))


async def simulate(size, store_port, port, ahead, delay):
    """The first ``ahead`` of them join before the real agent."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    loop, usual, peers = asyncio.get_running_loop(), recording_of(0, size), []
    for host in range(1, size // PER_HOST):
        spans = ((host * PER_HOST, (host + 1) * PER_HOST, 1),)
        index = host - 1 if host <= ahead else host
        peers.append(roster.Peer(f"{host}", index, address_of(host), port, f"node-{host}", spans))
    shared = {"/handler/ping": reply(b"pong"), "/peer/roster": reply(msgspec.msgpack.encode(peers))}
    for host, peer in enumerate(peers, 1):
        found = {snapshot.rank: snapshot for snapshot in snapshots_of(host, size, usual)}
        own = {**shared, "snapshots": reply(msgspec.msgpack.encode({"found": found, "errors": {}}))}
        await loop.create_server(lambda own=own: SimulatedAgent(own, delay), peer.host, port)
    async with store.connect("127.0.0.1", store_port) as client:
        for peer in peers:
            for key in [b"agents", b"seeds"][: 2 if peer.index < roster.SEEDS else 1]:
                client.append(roster.PREFIX + key, msgspec.json.encode(peer) + b"\n")
        await client.add(roster.PREFIX + b"count", ahead)
    print("listening", flush=True)
    await asyncio.Event().wait()


def start(site, size, *options, ahead=0, delay=0.0):
    """Returns the port on which every simulated agent listens."""
    store_port, port = free_port(), free_port()
    holder = site.start([sys.executable, "-c", STORE, str(store_port)])
    until(lambda: "listening" in holder.output)
    arguments = json.dumps([size, store_port, port, ahead, delay])
    code = f"import sys; sys.path.append({str(ROOT)!r}); from {__name__} import *\n"
    others = site.start([sys.executable, "-c", f"{code}asyncio.run(simulate(*{arguments}))"])
    until(lambda: "listening" in others.output or others.process.poll())
    assert others.process.poll() is None, others.output
    for rank in range(PER_HOST):
        dump = site.directory / f"dump-{rank}"
        dump.write_bytes(pickle.dumps(dump_of(rank, size)))
        standin.replay(site, dump, "nccl", (rank, size, store_port), "--run=llm", *options)
    return port
