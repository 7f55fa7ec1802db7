"""Sends one signal to its collector, one request at a time, and tracks whether that works."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from rankwatch.agent.scheduling import in_daemon_thread
from rankwatch.agent.sinks.otlp.failure import TIMED_OUT, Failure
from rankwatch.agent.sinks.otlp.settings import CHECK_TLS_FILES, GRPC, Destination
from rankwatch.options import Address

if TYPE_CHECKING:
    from rankwatch.agent.sinks.otlp.exporter import Exporter

Export = Callable[["Exporter"], Failure | None]

_PROGRESS_TIMEOUT = 3.0
_FAILING_TIMEOUT = 1.0
_MAX_WAIT = 10.0
_TIMEOUT_MARGIN = 2.0
# The next batch may be accepted at once, and the warning must stay until it has been given.
_REJECTION_KEPT_FOR = 5.0
_MAX_ANSWER_LENGTH = 300
# Two threads that import one package at the same time may each see it half initialised.
_loading = threading.Lock()


class Sender:
    def __init__(self, to: Destination, listen: Address, clock: Callable[[], float]) -> None:
        self.warnings: dict[str, str] = {}
        """Messages by topic. An outage and each kind of rejection is a topic while it lasts."""
        self.is_closed = False
        self._to = to
        self._listen = listen
        self._clock = clock
        self._accepted_at = -math.inf
        self._is_failing = False
        self._rejected_at: dict[str, float] = {}

    async def open(self) -> None:
        """Loads the SDK on a thread, so that scrapes go on during the import."""
        try:
            self._exporter = await in_daemon_thread(self._load)
        except Exception as error:
            self.is_closed, message = True, self._explain(error)
            self.warnings[message] = message
            return
        if fixes := "; ".join(self._exporter.fixes):
            self.warnings[fixes] = f"OpenTelemetry's SDK refuses a part of its variables; {fixes}"

    def _load(self) -> Exporter:
        with _loading:
            from rankwatch.agent.sinks.otlp.exporter import Exporter

            return Exporter(self._to, self._listen)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, ModuleNotFoundError) and self._to.protocol == GRPC:
            return (
                "nothing is sent over gRPC, which needs rankwatch's grpc extra; run: pip install "
                "opentelemetry-exporter-otlp-proto-grpc, or set OTEL_EXPORTER_OTLP_PROTOCOL to "
                "http/protobuf and use the collector's HTTP port"
            )
        if isinstance(error, OSError):
            return f"a file cannot be read, so nothing is sent over OTLP; {CHECK_TLS_FILES}"
        # The text of any other error may quote a header or the endpoint.
        reason = repr(error) if isinstance(error, ImportError) else type(error).__name__
        return (
            f"OpenTelemetry's SDK did not start ({reason}), so nothing is sent over OTLP; "
            "check the OTEL_* variables, and the packages with: pip check"
        )

    async def send(self, export: Export) -> Failure | None:
        sending = in_daemon_thread(lambda: export(self._exporter))
        # The SDK's timeout covers neither a slow name server nor a reply that trickles in.
        await asyncio.wait([sending], timeout=self._to.timeout + _TIMEOUT_MARGIN)
        if not sending.done():
            self._fail(TIMED_OUT)
        try:
            failure = await sending
        except Exception as error:
            failure = Failure(type(error).__name__, is_final=True)
        if failure:
            self._fail(failure)
        if failure is None or failure.is_partial:
            self._note_accepted()
        return failure

    def _note_accepted(self) -> None:
        self._accepted_at, self._is_failing = self._clock(), False
        self.warnings.pop(self._to.collector, None)
        for topic, at in self._rejected_at.items():
            if self._accepted_at - at > _REJECTION_KEPT_FOR:
                self.warnings.pop(topic, None)

    def _fail(self, failure: Failure) -> None:
        to = self._to
        fix = failure.fix or f"check the collector and {to.endpoint_variable}"
        if to.protocol != GRPC and to.collector.endswith(":4317"):
            fix = "4317 is the port for gRPC: use 4318, or set OTEL_EXPORTER_OTLP_PROTOCOL=grpc"
        topic, reason, self._is_failing = to.collector, failure.reason, True
        if failure.is_rejection:
            topic = f"{to.collector} {reason}"
            self._rejected_at[topic] = self._clock()
        if answer := " ".join(to.hide_secrets(failure.answer).split()):
            reason += f": {answer[:_MAX_ANSWER_LENGTH]!r}"
        self.warnings[topic] = (
            f"cannot send {'all ' * failure.is_partial}{to.signal} to the OTLP collector at "
            f"{to.collector}: {reason}; {fix}. Attempts go on in silence, and training and "
            "/metrics are not affected"
        )

    def note_slow(self, reason: str) -> None:
        """Warns about a slow collector, unless a failed request already explains it."""
        if not self._is_failing:
            self._fail(Failure(reason))

    def is_worth_waiting(self, due_since: float) -> bool:
        """A job that waits for its last push holds GPUs, so it waits only during progress."""
        now = self._clock()
        timeout = _FAILING_TIMEOUT if self._is_failing else _PROGRESS_TIMEOUT
        if now - max(due_since, self._accepted_at) < timeout and now - due_since < _MAX_WAIT:
            return True
        self.note_slow("it has not taken the job's last state in time")
        return False
