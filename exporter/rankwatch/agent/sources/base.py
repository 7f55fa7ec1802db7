"""What a source is. Every subclass in this package is found and polled."""

from collections.abc import Callable, Iterable
from typing import ClassVar

from rankwatch.agent.transport.worker_client import WorkerClient
from rankwatch.catalogue import Sample


class Source:
    name: ClassVar[str]
    """The label ``collector`` on ``rankwatch_collector_success`` and its siblings."""
    interval = 5.0
    is_reported: ClassVar[bool] = True
    """Whether it has those series. If it does, a read that keeps failing raises an alert."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock

    def is_supported(self) -> bool | None:
        """None leaves the source out altogether, such as while the answer is not known yet."""
        return True

    def is_due(self, since_read: float) -> bool:
        return since_read >= self.interval

    async def read(self) -> None:
        """Keep the result in ``self``. Raise ``Unavailable`` for a failure that is to be expected.

        This runs on the event loop, so give anything that can block to ``asyncio.to_thread``.
        """
        raise NotImplementedError

    def samples(self) -> Iterable[Sample]:
        """From the latest read. This runs at every scrape, and must change nothing."""
        return ()


class HostSource(Source):
    """One instance for the agent."""


class WorkerSource(Source):
    """One instance for each worker."""

    handler: ClassVar[str | None] = None
    """The handler of torch's worker server that it needs, if any."""
    only_when_quiet: ClassVar[bool] = False
    """Whether to read it only once the worker has made no progress for a while."""

    def __init__(self, worker: WorkerClient, clock: Callable[[], float]) -> None:
        super().__init__(clock)
        self.worker = worker

    def is_supported(self) -> bool | None:
        if self.handler is None:
            return True
        handlers = self.worker.server.handlers
        return None if handlers is None else self.handler in handlers

    def note_quiet(self, seconds: float) -> None:
        """Called several times a second, with the time since the worker last made progress."""

    def extra_samples(self, room: int) -> Iterable[Sample]:
        """Samples that give way to all others. The rank has ``room`` for that many more series."""
        return ()

    def pause(self) -> str | None:
        """The name of a pause that it sees the worker in. A pause holds a page back."""
        return None

    def failed_backends(self) -> Iterable[str]:
        """Any name here makes the worker unhealthy."""
        return ()
