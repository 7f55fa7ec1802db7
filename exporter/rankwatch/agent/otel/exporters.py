"""The SDK's OTLP exporters. All of this may block, so none of it runs on the event loop."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import platform
import re
import socket
from collections.abc import Sequence
from typing import Any

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from prometheus_client.core import Metric as Family

import rankwatch
from rankwatch.agent.otel import failures, points
from rankwatch.agent.otel.incident import Incident
from rankwatch.agent.otel.lane import Failure
from rankwatch.agent.otel.settings import GRPC, METRICS, Destination
from rankwatch.agent.otel.spans import Spans
from rankwatch.agent.transport import addresses
from rankwatch.options import Address

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64"}


class Exporter:
    def __init__(self, to: Destination, listen: Address) -> None:
        resource, scope = (
            _resource(listen),
            InstrumentationScope("rankwatch", rankwatch.__version__),
        )
        self._points, self._spans = points.Points(resource, scope), Spans(resource, scope)
        self._outcome: failures.Session | failures.GrpcLog
        options: dict[str, Any] = {"headers": dict(to.headers), "timeout": to.timeout}
        package = f"opentelemetry.exporter.otlp.proto.{'grpc' if to.protocol == GRPC else 'http'}"
        kind = "metric" if to.signal == METRICS else "trace"
        module: Any = importlib.import_module(f"{package}.{kind}_exporter")
        if to.protocol == GRPC:
            self._outcome = failures.GrpcLog()
            logging.getLogger(package).addHandler(self._outcome)
        else:
            self._outcome = options["session"] = failures.Session()
        compression = "NoCompression" if to.compression == "none" else to.compression.title()
        options["compression"] = module.Compression[compression]
        if to.signal == METRICS:
            module.encode_metrics = points.encode  # the exporters take no encoder of ours
        make = module.OTLPMetricExporter if to.signal == METRICS else module.OTLPSpanExporter
        self._sdk = make(endpoint=to.endpoint, **options)

    def send_page(self, families: Sequence[Family], at_ns: int) -> Failure | None:
        failure = self._send(self._points.convert(families, at_ns))
        if failure is None:
            self._points.note_accepted()
        return failure

    def send_spans(self, incident: Incident, start: int, stop: int) -> Failure | None:
        return self._send(self._spans.batch(incident, start, stop))

    def _send(self, data: object) -> Failure | None:
        """The SDK retries until its timeout, and then says only that it has failed."""
        self._outcome.begin()
        try:
            is_accepted = self._sdk.export(data).name == "SUCCESS"
        except OSError:  # older releases let a connection's error through
            is_accepted = False
        return self._outcome.failure(is_accepted=is_accepted)


@functools.cache
def _resource(listen: Address) -> Resource:
    """The user's attributes win over ours."""
    host, address = socket.gethostname(), addresses.reachable(listen)
    # This becomes the label instance, which the rules need to be unique and the links to be open.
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
