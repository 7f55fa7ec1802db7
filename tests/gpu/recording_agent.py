"""``rankwatch agent``, which also writes down every reply of a worker in the folder REPLIES.

Each worker gets a folder with its journal, and with a line in ``replies.jsonl`` for each reply.
The line names the files in ``bodies`` that hold the reply's parts, byte for byte.
"""

import hashlib
import json
import os
import time
import zlib
from pathlib import Path

import msgspec

from rankwatch import runtime
from rankwatch.agent.transport.channels import SLIGHT
from rankwatch.agent.transport.worker_client import WorkerClient
from rankwatch.cli.app import main

REPLIES = Path(os.environ["REPLIES"])
_make_client = WorkerClient.__init__


def write_whole(path, data):
    """The drill kills this process, and that must not leave a file cut short."""
    draft = REPLIES / "draft"
    draft.write_bytes(data)
    draft.replace(path)


def write_down(worker, line, parts, effort):
    folder, names = REPLIES / worker.name, {}
    (folder / "bodies").mkdir(parents=True, exist_ok=True)
    for part, body in parts.items():
        if effort.deflate:
            body = zlib.decompress(body)
        names[part] = hashlib.sha256(body).hexdigest()[:16]
        write_whole(folder / "bodies" / names[part], body)
    with (folder / "replies.jsonl").open("a") as lines:
        print(json.dumps({"time": time.time(), **line, "parts": names}), file=lines)
    if (journal := worker / runtime.JOURNAL).exists():
        write_whole(folder / runtime.JOURNAL, journal.read_bytes())


def make_recording_client(client, *args):
    _make_client(client, *args)
    ask, call = client.probe.ask, client.server.call

    async def recorded_ask(request, effort=SLIGHT):
        header, parts = await ask(request, effort)
        line = {"request": request, "header": msgspec.to_builtins(header)}
        write_down(client.directory, line, parts, effort)
        return header, parts

    async def recorded_call(handler, parameters=None, on_device=False, effort=SLIGHT, permit=None):
        body = await call(handler, parameters, on_device, effort, permit)
        write_down(
            client.directory, {"request": handler, "parameters": parameters}, {"": body}, effort
        )
        return body

    client.probe.ask, client.server.call = recorded_ask, recorded_call


WorkerClient.__init__ = make_recording_client
main()
