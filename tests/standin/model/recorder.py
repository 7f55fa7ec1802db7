"""The Flight Recorder: a ring of entries, and each group's status."""

import itertools
import json
from collections import deque
from dataclasses import dataclass


@dataclass
class Event:
    """A CUDA event. One that was never recorded on a stream reads as done."""

    kernel: object = None
    is_timed: bool = False


class Recorder:
    def __init__(self, cluster, size):
        self.config, self.status = {}, {}
        self._cluster, self._ids = cluster, itertools.count()
        self._ring = deque(maxlen=size)
        self._events = {}
        self._header = {"version": "2.10", "nccl_version": "2.28.9"}

    @classmethod
    def holding(cls, cluster, dump):
        """One that stands still, for a dump from a real job or of a job too large to run."""
        recorder = cls(cluster, None)
        recorder.config, recorder.status = dump["pg_config"], dump["pg_status"]
        recorder._header = {key: dump[key] for key in recorder._header if key in dump}
        recorder._ring.extend(dump.get("entries", ()))
        return recorder

    def record(self, group, name, inputs, outputs, caller, event=None, is_p2p=False):
        """``FlightRecorder::record``. A group's status is listed only from its first entry on."""
        entry = {
            "record_id": next(self._ids),
            "pg_id": group.uid,
            "process_group": (group.name, group.desc),
            "collective_seq_id": group.collectives,
            "p2p_seq_id": group.messages,
            "op_id": group.op_id,
            "profiling_name": f"{group.backend}:{name}",
            "time_created_ns": int(self._cluster.now * 1e9),
            "input_sizes": [list(shape) for shape, _ in inputs],
            "input_dtypes": [dtype for _, dtype in inputs],
            "output_sizes": [list(shape) for shape, _ in outputs],
            "output_dtypes": [dtype for _, dtype in outputs],
            "state": "scheduled",
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": None,
            "retired": False,
            "timeout_ms": int(group.timeout * 1000),
            "is_p2p": is_p2p,
            **caller,
        }
        entry["time_created_ns"] += entry["record_id"]  # the model's clock moves in steps
        if self._ring.maxlen:
            self.status[group.uid] = group.status
            self._ring.append(entry)
            self._events[entry["record_id"]] = event
            self._events.pop(entry["record_id"] - self._ring.maxlen, None)
        return entry

    def retire(self, entry, kernel, *, is_timed):
        """``FlightRecorder::retire_id``, and ``retire_completed`` for the hook."""
        self._update(entry)
        self._events.pop(entry["record_id"], None)
        entry["retired"] = True
        self._discover(entry, "completed")
        if is_timed:
            entry["duration_ms"] = (kernel.ended_at - kernel.started_at) * 1000

    @property
    def queries_events(self):
        return any(self._events.values())

    def dump(self, entries=True, frames=True, only_active=False):
        """``FlightRecorder::dump``. Reading the entries queries the events of unretired ones."""
        status = {str(pg_id): dict(line) for pg_id, line in self.status.items()}
        dump = self._header | {"pg_config": self.config, "pg_status": status}
        if entries:
            for entry in self._ring:
                self._update(entry)
            shown = [e for e in self._ring if not (only_active and e.get("state") == "completed")]
            dump["entries"] = [
                {key: value for key, value in e.items() if frames or key != "frames"} for e in shown
            ]
        return dump

    def _update(self, entry):
        """``FlightRecorder::update_state``. There is a start event only with timing on."""
        if event := self._events.get(entry.get("record_id")):
            kernel = event.kernel
            if event.is_timed and (kernel is None or kernel.started_at is not None):
                self._discover(entry, "started")
            if kernel is None or kernel.ended_at is not None:
                self._discover(entry, "completed")

    def _discover(self, entry, state):
        key = f"time_discovered_{state}_ns"
        entry[key] = entry[key] or int(self._cluster.now * 1e9)
        entry["state"] = "completed" if entry["time_discovered_completed_ns"] else state


def as_json(dump):
    """``FlightRecorder::dump_json``: numbers of the status as text, and 0 for an unknown time."""
    status = {i: {k: str(n) for k, n in line.items()} for i, line in dump["pg_status"].items()}
    entries = [
        {key: 0 if value is None else value for key, value in entry.items() if key != "frames"}
        for entry in dump.get("entries", ())
    ]
    rest = {key: value for key, value in dump.items() if key != "entries"}
    return json.dumps(rest | {"pg_status": status} | ({"entries": entries} if entries else {}))
