"""The health checks of torch's backends, and of TorchComms."""

from rankwatch.agent.sources.base import WorkerSource
from rankwatch.records.replies import read_backend_health


class BackendHealth(WorkerSource):
    name = "backend_health"
    handler = "c10d_health_check"
    interval = 4.0

    _unnamed = "a backend"
    _failed: tuple[str, ...] = ()

    async def read(self) -> None:
        health = read_backend_health(await self.worker.server.call(self.handler))
        self._failed = () if health.healthy else health.unhealthy_backends or (self._unnamed,)

    def failed_backends(self) -> tuple[str, ...]:
        return self._failed


class TorchCommsHealth(BackendHealth):
    name = "torchcomms_health"
    handler = "torchcomms_health_check"

    _unnamed = "torchcomms"

    def is_supported(self) -> bool | None:
        """Few jobs use TorchComms, so the others get no series that says it is missing."""
        return super().is_supported() or None
