"""Asking several workers at once, and answering partly rather than late."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rankwatch.agent.channels import Unavailable
from rankwatch.agent.worker import Worker
from rankwatch.records import RecordError

_T = TypeVar("_T")


@dataclass
class Answers(Generic[_T]):
    found: dict[int, _T] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)


class Question(Generic[_T]):
    """One kind of read. Requests that overlap share it, so a worker does the work once."""

    def __init__(
        self, read: Callable[[Worker], Coroutine[Any, Any, _T]], *, works_when_frozen: bool = False
    ) -> None:
        self._read = read
        self._works_when_frozen = works_when_frozen
        self._running: dict[Worker, asyncio.Task[_T | str]] = {}

    async def ask(self, workers: Mapping[int, Worker], deadline: float) -> Answers[_T]:
        answers: Answers[_T] = Answers()
        tasks = {}
        for rank, worker in sorted(workers.items()):
            if worker.has_ended:
                answers.errors[rank] = f"the worker {worker.ending().describe()}"
            elif not self._works_when_frozen and (why := worker.frozen()):
                answers.errors[rank] = why
            else:
                tasks[rank] = self._join(worker)
        if tasks:
            await asyncio.wait(tasks.values(), timeout=deadline)
        for rank, task in tasks.items():
            result = task.result() if task.done() else f"no answer within {deadline:g} s"
            if isinstance(result, str):
                answers.errors[rank] = result
            else:
                answers.found[rank] = result
        return answers

    def _join(self, worker: Worker) -> asyncio.Task[_T | str]:
        if worker not in self._running:
            self._running[worker] = asyncio.create_task(self._attempt(worker))
        return self._running[worker]

    async def _attempt(self, worker: Worker) -> _T | str:
        try:
            return await self._read(worker)
        except (Unavailable, RecordError) as error:
            return str(error)
        finally:
            del self._running[worker]
