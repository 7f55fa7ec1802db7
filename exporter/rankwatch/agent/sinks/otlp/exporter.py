"""Sets up and calls the SDK's exporter for one signal. It blocks, so it runs off the event loop."""

import contextlib
import importlib
import logging
import os
import platform
import re
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.util.re import parse_env_headers
from prometheus_client.core import Metric as Family

import rankwatch
from rankwatch.agent.sinks.otlp import data_points, spans, transports
from rankwatch.agent.sinks.otlp.failure import TIMED_OUT, Failure
from rankwatch.agent.sinks.otlp.incident_trace import IncidentTrace
from rankwatch.agent.sinks.otlp.settings import CHECK_TLS_FILES, GRPC, METRICS, Destination
from rankwatch.agent.transport import addresses
from rankwatch.options import Address

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64"}
_SCOPE = InstrumentationScope("rankwatch", rankwatch.__version__)
_HEADERS_FIX = "write OTEL_EXPORTER_OTLP_HEADERS as name=value,name=value, in ASCII"
_COMPRESSION_FIX = "set OTEL_EXPORTER_OTLP_COMPRESSION to gzip or none"
# The SDK logs a refused value without naming its variable, so the wording has to identify it.
_FIXES = {
    "header format": _HEADERS_FIX,
    "resource attribute": "write OTEL_RESOURCE_ATTRIBUTES as name=value,name=value",
    "compression": _COMPRESSION_FIX,
    "read file": CHECK_TLS_FILES,
}


class _LibraryLog(logging.Handler):
    """Takes the libraries' log records, and keeps only which variables the SDK has refused."""

    def __init__(self) -> None:
        super().__init__()
        self.fixes: set[str] = set()
        # The records quote headers and URLs, which the libraries have no setting to hide.
        for name in ("opentelemetry", "urllib3", "grpc"):
            logging.getLogger(name).propagate = False
            logging.getLogger(name).addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.fixes |= {fix for words, fix in _FIXES.items() if words in str(record.msg).lower()}


class Exporter:
    def __init__(self, to: Destination, listen: Address) -> None:
        log = _LibraryLog()
        self._resource = _resource(listen)
        self._converter = data_points.Converter(self._resource, _SCOPE)
        package = f"opentelemetry.exporter.otlp.proto.{'grpc' if to.protocol == GRPC else 'http'}"
        kind = "metric" if to.signal == METRICS else "trace"
        sdk = importlib.import_module(f"{package}.{kind}_exporter")
        make = sdk.OTLPMetricExporter if to.signal == METRICS else sdk.OTLPSpanExporter
        options: dict[str, Any] = {"headers": _headers(to.headers, log), "timeout": to.timeout}
        # The HTTP exporter parses the headers again, and may refuse some that it has been given.
        ignored = {_HEADERS_FIX} - log.fixes
        if to.protocol == GRPC:
            make = type(make.__name__, (transports.GrpcHook, make), {})
        else:
            options["session"] = transports.HttpSession(to)
        try:
            self._sdk = make(**options)
        except Exception as error:
            # The SDK may raise on a compression that it does not know, over gRPC even on "none".
            if "compression" not in str(error).lower():
                raise
            self._sdk = make(**options, compression=sdk.Compression.NoCompression)
            if '"none"' not in str(error):
                log.fixes.add(_COMPRESSION_FIX)
        self._transport = options.get("session", self._sdk)
        self.fixes = sorted(log.fixes - ignored)
        """What to do about each variable that the SDK has refused."""

    def send_metrics(self, families: Sequence[Family], at_ns: int) -> Failure | None:
        failure = self._send(self._converter.convert(families, at_ns))
        if failure is None or failure.is_partial:
            self._converter.note_accepted()
        return failure

    def send_spans(self, trace: IncidentTrace, start: int, stop: int) -> Failure | None:
        return self._send(list(spans.batch(trace, start, stop, self._resource, _SCOPE)))

    def _send(self, data: object) -> Failure | None:
        """The SDK retries until its timeout and reports no reason, so the transport is asked."""
        self._transport.failure, is_accepted = None, False
        with contextlib.suppress(OSError):  # Older SDKs let a connection's error through.
            is_accepted = self._sdk.export(data).name == "SUCCESS"
        return self._transport.failure or (None if is_accepted else TIMED_OUT)


def _headers(text: str, log: _LibraryLog) -> dict[str, str]:
    """Percent-encodes the values for the SDK's parser, which would refuse a semicolon or quote."""
    encoded = re.sub("=[^,]*", lambda value: quote(os.fsencode(value[0]), safe="=%"), text)
    headers = dict(parse_env_headers(encoded))
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()):
            headers[name] = ""  # The SDK accepts such a value, and then every request fails.
            log.fixes.add(_HEADERS_FIX)
    return headers


def _resource(listen: Address) -> Resource:
    """The attributes from the user's variables override ours."""
    host, address = socket.gethostname(), addresses.reachable(listen)
    # This becomes the label "instance". The rules need it to be unique, and links lead to it.
    if re.fullmatch(r"localhost|::1|127\.[\d.]+", address.host):
        address = Address(host, address.port)
    ours: dict[str, str | int] = {
        "service.name": "rankwatch",
        "service.version": rankwatch.__version__,
        "service.instance.id": str(address),
        "host.name": host,
        "host.arch": _ARCHITECTURES.get(platform.machine(), platform.machine()),
        "os.type": "linux",
        "process.pid": os.getpid(),
    }
    given = OTELResourceDetector().detect().attributes
    return Resource.create({**ours, **{name: value for name, value in given.items() if value}})
