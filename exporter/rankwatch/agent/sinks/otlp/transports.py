"""Hooks between an SDK exporter and the network, one for HTTP and one for gRPC.

They do two things that the exporters do not: flag the series that have gone, and keep the reason
why the latest request failed.
"""

from __future__ import annotations

import gzip
import ssl
import zlib
from typing import Any

import requests
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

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
# OTLP allows another attempt only after these statuses.
_RETRYABLE = {"429", "502", "503", "504", "CANCELLED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"}
_RETRYABLE |= {"ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}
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
        # The SDK would take a redirect, such as one to a login form, for a success.
        self.failure = None if reply.status_code < 300 else _from_status("HTTP", reply.status_code)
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
            self._real_client.Export(request, **options)
        except RpcError as error:
            self.failure = _from_status("gRPC", error.code().name)
            raise
        self.failure = None


def _from_status(protocol: str, status: int | str) -> Failure:
    code = str(status)
    return Failure(f"{protocol} status {code}", _FIXES.get(code, ""), code not in _RETRYABLE)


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
