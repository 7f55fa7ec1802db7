"""The collector for a prometheus-client registry that a worker already serves.

It runs in the training process, on the thread of the user's scrape, and relays what the agent has
in memory. ``agent/web/registry_socket.py`` is the other end.
"""

import contextlib
import json
import math
import os
import socket
import time
from collections.abc import Iterable
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric

from rankwatch import catalogue, runtime
from rankwatch.probe import session

_AGENT_TIMEOUT = 0.5
# This is long enough to bridge one scrape at an interval of a minute.
_MAX_CACHE_AGE = 75.0


class WorkerCollector:
    def __init__(self) -> None:
        self._run: str | None = None
        self._cached: tuple[float, bytes] = -math.inf, b""

    def describe(self) -> Iterable[Metric]:
        """Without this method, a registry would call ``collect`` at registration."""
        return [
            Metric(metric.name.removesuffix("_total"), metric.help, metric.kind)
            for metric in catalogue.METRICS
        ]

    def collect(self) -> Iterable[Metric]:
        """Yields no series until this process proves to be a rank."""
        if (me := session.rank_info()) is None:
            return []
        families: dict[str, Metric] = {}
        with contextlib.suppress(Exception):  # the user's own metrics must still be served
            reply = json.loads(self._fetch(me))
            families = {family.name: family for family in map(_family, reply["families"])}
            self._run = reply["run"]
        has_answered, success = bool(families), catalogue.COLLECTOR_SUCCESS
        labels = {"run": self._run or me.run, "rank": str(me.rank), "collector": "agent"}
        family = families.setdefault(success.name, GaugeMetricFamily(success.name, success.help))
        family.add_sample(success.name, labels, float(has_answered))
        return list(families.values())

    def _fetch(self, me: session.RankInfo) -> bytes:
        """On a timeout, reuse the last reply once: a gap would resolve a firing alert."""
        (cached_at, cached), self._cached = self._cached, (-math.inf, b"")
        try:
            reply = _ask(me)
        except TimeoutError:
            return cached if time.monotonic() - cached_at < _MAX_CACHE_AGE else b""
        self._cached = time.monotonic(), reply
        return reply


def _ask(me: session.RankInfo) -> bytes:
    deadline = time.monotonic() + _AGENT_TIMEOUT
    parts: list[bytes] = []
    with contextlib.ExitStack() as cleanup:
        directory = os.open(me.journal.parent, os.O_RDONLY | os.O_DIRECTORY)
        cleanup.callback(os.close, directory)
        agent = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        agent.settimeout(_AGENT_TIMEOUT)
        agent.connect(runtime.socket_path(directory, runtime.SERIES_SOCKET))
        agent.sendall(me.journal.name.encode() + b"\n", socket.MSG_NOSIGNAL)
        while True:
            # Data that has arrived is read even past the deadline, as the GIL may have been slow.
            agent.settimeout(max(deadline - time.monotonic(), 0.001))
            if not (part := agent.recv(1 << 20)):
                return b"".join(parts)
            parts.append(part)


def _family(fields: list[Any]) -> Metric:
    name, documentation, kind, samples = fields
    family = Metric(name, documentation, kind)
    for sample_name, labels, value in samples:
        family.add_sample(sample_name, labels, float(value))
    return family
