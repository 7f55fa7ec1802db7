"""Collectors turn a worker's view into samples. A new signal is a file and a catalogue entry."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rankwatch.agent.workers.view import WorkerView
from rankwatch.catalogue import Metric

Sample = tuple[Metric, tuple[str, ...], float]
"""The labels are those after ``run`` and ``rank``."""

Collector = Callable[[WorkerView], Iterator[Sample]]
