"""Asking several workers at once, and answering partly rather than late."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec

from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers.worker import Worker
from rankwatch.records import RecordError

_T = TypeVar("_T")
_LATE = "no answer within"


@dataclass
class Answers(Generic[_T]):
    found: dict[int, _T] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)


def is_late(error: str) -> bool:
    """Whether the worker's agent was reached, but had to answer before the worker had."""
    return error.startswith(_LATE)


class Question(Generic[_T]):
    """One kind of read. Requests that overlap share it, so a worker does the work once.

    Agents ask each other by ``name``, and an answer travels as its ``shape``.
    """

    def __init__(
        self,
        name: str,
        shape: type[_T],
        read: Callable[[Worker], Coroutine[Any, Any, _T]],
        decode: Callable[[msgspec.Raw], _T] | None = None,
    ) -> None:
        self.name = name
        self.decode: Callable[[msgspec.Raw], _T] = decode or msgspec.msgpack.Decoder(shape).decode
        self._read = read
        self._running: dict[Worker, asyncio.Task[_T | Unavailable]] = {}

    async def ask(self, workers: Mapping[int, Worker], deadline: float) -> Answers[_T]:
        answers: Answers[_T] = Answers()
        tasks = {rank: self._join(worker) for rank, worker in sorted(workers.items())}
        if tasks:
            await asyncio.wait(tasks.values(), timeout=deadline)
        late = f"{_LATE} {deadline:.3g} s"
        for rank, task in tasks.items():
            result = task.result() if task.done() else Unavailable(late)
            if isinstance(result, Unavailable):
                answers.errors[rank] = str(result)
            else:
                answers.found[rank] = result
        return answers

    def _join(self, worker: Worker) -> asyncio.Task[_T | Unavailable]:
        if worker not in self._running:
            self._running[worker] = asyncio.create_task(self._attempt(worker))
        return self._running[worker]

    async def _attempt(self, worker: Worker) -> _T | Unavailable:
        try:
            return await self._read(worker)
        except (Unavailable, RecordError) as error:
            return Unavailable(str(error))  # a new one, whose traceback holds no large reply
        finally:
            del self._running[worker]
