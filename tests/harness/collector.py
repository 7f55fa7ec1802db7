"""An OTLP collector on loopback, which decodes what it is sent with opentelemetry-proto."""

import gzip
import http.server
import os
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_service
from opentelemetry.proto.metrics.v1.metrics_pb2 import DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK

from rankwatch.agent.sinks.otlp.settings import Settings

_MESSAGES = {
    "metrics": metrics_service.ExportMetricsServiceRequest,
    "traces": trace_service.ExportTraceServiceRequest,
}


def applied(variables):
    """Makes these the only OTEL_* variables of this process, and reads them as an agent does."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    os.environ.update(variables)
    found = Settings(os.environ)
    found.correct_for_sdk(os.environ)
    return found


def attributes(message):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in message.attributes}


@dataclass
class Request:
    path: str
    headers: dict
    message: object


class Push:
    """One request of metrics."""

    def __init__(self, message):
        (self._of_resource,) = message.resource_metrics
        (scope,) = self._of_resource.scope_metrics
        self.metrics = {metric.name: metric for metric in scope.metrics}
        self.resource = attributes(self._of_resource.resource)

    def points(self, name, *, gone=False, **labels):
        if name not in self.metrics:
            return []
        metric, flags = self.metrics[name], DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK * gone
        wanted = {key: str(value) for key, value in labels.items()}.items()
        found = getattr(metric, metric.WhichOneof("data")).data_points
        return [p for p in found if p.flags == flags and wanted <= attributes(p).items()]

    def states(self):
        current = [attributes(p) for p in self.points("torch_worker_state") if p.as_double]
        return {int(labels["rank"]): labels["state"] for labels in current}

    def culprits(self, *, gone=False):
        found = map(attributes, self.points("torch_job_culprit_info", gone=gone))
        return {int(labels["rank"]): labels["cause"] for labels in found}


class Trace:
    def __init__(self, spans):
        (self.root,) = [span for span in spans if not span.parent_span_id]
        self.about = attributes(self.root)
        children = [span for span in spans if span.parent_span_id == self.root.span_id]
        self.waits = {attributes(span)["rankwatch.rank"]: span for span in children}
        assert len(self.waits) == len(spans) - 1 == len({span.span_id for span in children})


class _Received:
    def __init__(self):
        self.requests = []
        self.reason = ""
        """What it says of a request that it refuses, or of which it ``rejects`` a part."""
        self.rejects = 0

    def _success(self, message):
        if isinstance(message, _MESSAGES["metrics"]):
            kind, field = metrics_service.ExportMetricsServiceResponse, "rejected_data_points"
        else:
            kind, field = trace_service.ExportTraceServiceResponse, "rejected_spans"
        partial = {field: self.rejects, "error_message": self.reason}
        return kind(partial_success=partial).SerializeToString()

    def of(self, signal):
        return [r for r in list(self.requests) if isinstance(r.message, _MESSAGES[signal])]

    def pushes(self):
        return [Push(request.message) for request in self.of("metrics")]

    def traces(self):
        by_id = {}
        for request in self.of("traces"):
            for span in request.message.resource_spans[0].scope_spans[0].spans:
                by_id.setdefault(span.trace_id, []).append(span)
        return [Trace(spans) for spans in by_id.values()]


class Collector(_Received):
    """An OTLP collector over HTTP. Requests hang while the ``answers`` event is clear."""

    def __init__(self):
        super().__init__()
        self.status = {"metrics": 200, "traces": 200}
        self.arrivals = []
        self.answers = threading.Event()
        self.answers.set()
        collector = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                headers = {name.lower(): value for name, value in self.headers.items()}
                status, reply = collector._receive(self.path, headers, body)
                self.send_response(status)
                self.send_header("Content-Type", "application/x-protobuf")
                self.send_header("Content-Length", str(len(reply)))
                self.send_header("Retry-After", "3600")  # so the SDK reports a refusal at once
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # a client that has given up
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url}
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def _receive(self, path, headers, body):
        signal = "traces" if "traces" in path else "metrics"
        self.arrivals.append(signal)
        self.answers.wait()
        if (status := self.status[signal]) != 200:
            return status, Status(message=self.reason).SerializeToString()
        if encoding := headers.get("content-encoding"):
            body = {"gzip": gzip, "deflate": zlib}[encoding].decompress(body)
        message = _MESSAGES[signal].FromString(body)
        self.requests.append(Request(path, headers, message))
        return status, self._success(message)

    def refuse(self):
        self.status = dict.fromkeys(self.status, 400)

    def close(self):
        self.answers.set()
        self._server.shutdown()
        self._server.server_close()


class GrpcCollector(_Received):
    def __init__(self, signals=("metrics", "traces")):
        super().__init__()
        self._refuses = False
        self._server = grpc.server(ThreadPoolExecutor(2))
        services = {"metrics": "metrics.v1.MetricsService", "traces": "trace.v1.TraceService"}
        for signal in signals:
            export = grpc.unary_unary_rpc_method_handler(self._export, _MESSAGES[signal].FromString)
            name = f"opentelemetry.proto.collector.{services[signal]}"
            handler = grpc.method_handlers_generic_handler(name, {"Export": export})
            self._server.add_generic_rpc_handlers([handler])
        self.url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
        self._server.start()

    def refuse(self):
        self._refuses = True

    def _export(self, message, context):
        if self._refuses:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, self.reason)
        self.requests.append(Request("", dict(context.invocation_metadata()), message))
        return self._success(message)

    def close(self):
        self._server.stop(0).wait()
