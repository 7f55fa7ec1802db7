"""Hooks between an SDK exporter and the network, one for HTTP and one for gRPC.

They do two things that the exporters do not: flag the series that have gone, and keep the reason
why the latest request failed, or why a part of it was rejected.
"""

from __future__ import annotations

import contextlib
import gzip
import ssl
import zlib
from typing import Any

import requests
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from rankwatch.agent.sinks.otlp.data_points import flag_gone_series
from rankwatch.agent.sinks.otlp.failure import TIMED_OUT, Failure
from rankwatch.agent.sinks.otlp.settings import METRICS, Destination

_CHECK_HEADERS = "check OTEL_EXPORTER_OTLP_HEADERS"
_CHECK_SIGNAL = (
    "check the endpoint, or if it does not take this signal, set OTEL_METRICS_EXPORTER or "
    "OTEL_TRACES_EXPORTER to none"
)
_CHECK_TLS = "check the endpoint's scheme and OTEL_EXPORTER_OTLP_CERTIFICATE"
_FIXES = {
    **dict.fromkeys(("401", "403", "UNAUTHENTICATED", "PERMISSION_DENIED"), _CHECK_HEADERS),
    **dict.fromkeys(("404", "405", "UNIMPLEMENTED"), _CHECK_SIGNAL),
}
_UNREACHED = {"502", "503", "504", "CANCELLED", "DEADLINE_EXCEEDED", "UNAVAILABLE"}
# OTLP allows another attempt only after these statuses.
_RETRYABLE = _UNREACHED | {"429", "RESOURCE_EXHAUSTED", "ABORTED", "OUT_OF_RANGE", "DATA_LOSS"}
_MAX_ANSWER_BYTES = 1 << 16
_CODECS: dict[str, Any] = {"gzip": gzip, "deflate": zlib}


class HttpSession(requests.Session):
    """Is given to an HTTP exporter as its ``session``."""

    failure: Failure | None = None

    def __init__(self, to: Destination) -> None:
        super().__init__()
        self._to = to

    def request(self, *arguments: Any, **options: Any) -> requests.Response:
        if self._to.signal == METRICS:
            headers = requests.structures.CaseInsensitiveDict(
                options.get("headers") or self.headers
            )
            codec, body = _CODECS.get(str(headers.get("Content-Encoding"))), options["data"]
            body = codec.decompress(body) if codec else body
            flag_gone_series(message := ExportMetricsServiceRequest.FromString(body))
            body = message.SerializeToString()
            options["data"] = codec.compress(body) if codec else body
        try:
            reply = super().request(*arguments, **options)
        except OSError as error:
            self.failure = _from_error(error)
            raise
        self.failure = None
        if reply.status_code >= 300:  # The SDK would take a redirect to a login form for a success.
            self.failure = _from_status("HTTP", reply.status_code, _answer_in(reply))
        else:
            is_metrics = self._to.signal == METRICS
            kind = ExportMetricsServiceResponse if is_metrics else ExportTraceServiceResponse
            with contextlib.suppress(DecodeError):
                self.failure = _from_success(kind.FromString(reply.content))
        return reply


class GrpcHook:
    """Is mixed into a gRPC exporter, and intercepts the calls to its stub.

    It overrides the private ``_client``, because the exporters take no channel or interceptor.
    """

    failure: Failure | None = None

    @property
    def _client(self) -> GrpcHook:
        return self

    @_client.setter
    def _client(self, stub: Any) -> None:
        self._real_client = stub

    def Export(self, request: object, **options: Any) -> None:
        from grpc import RpcError  # type: ignore[import-untyped]

        if isinstance(request, ExportMetricsServiceRequest):
            flag_gone_series(request)
        try:
            reply = self._real_client.Export(request, **options)
        except RpcError as error:
            self.failure = _from_status("gRPC", error.code().name, error.details() or "")
            raise
        self.failure = _from_success(reply)


def _from_success(reply: Any) -> Failure | None:
    partial = reply.partial_success
    is_metrics = isinstance(reply, ExportMetricsServiceResponse)
    if not (partial.rejected_data_points if is_metrics else partial.rejected_spans):
        return None
    reason = f"it rejects some {'data points' if is_metrics else 'spans'}"
    return Failure(reason, "", True, partial.error_message, is_rejection=True, is_partial=True)


def _from_status(protocol: str, status: int | str, answer: str) -> Failure:
    code = str(status)
    reason, fix = f"{protocol} status {code}", _FIXES.get(code, "")
    return Failure(reason, fix, code not in _RETRYABLE, answer, is_rejection=code not in _UNREACHED)


def _answer_in(reply: requests.Response) -> str:
    """OTLP asks for a ``Status``, but many receivers answer in text. A proxy's page says little."""
    kind = reply.headers.get("Content-Type", "")
    if "protobuf" in kind:
        with contextlib.suppress(DecodeError):
            return str(Status.FromString(reply.content).message)
    return "" if "html" in kind else reply.content[:_MAX_ANSWER_BYTES].decode(errors="replace")


def _from_error(error: OSError) -> Failure:
    if isinstance(error, requests.Timeout):
        return TIMED_OUT
    if not isinstance(error, requests.RequestException):
        return Failure("a certificate or key cannot be read", _CHECK_TLS)
    cause: BaseException = error
    while deeper := cause.__cause__ or cause.__context__:
        cause = deeper
    if isinstance(cause, ssl.SSLError):
        return Failure(f"TLS failed ({cause.reason})", _CHECK_TLS)
    return Failure(getattr(cause, "strerror", None) or "the connection broke off")
