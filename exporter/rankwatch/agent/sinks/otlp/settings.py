"""Which signals the ``OTEL_*`` variables switch on. A bad value is a warning, never an error.

The SDK reads its other variables itself. An endpoint is looked at here only to switch a signal on
without loading the SDK, and to name the collector in a warning.
"""

import contextlib
import math
import re
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

METRICS, TRACES = "metrics", "traces"
HTTP, GRPC = "http/protobuf", "grpc"
CHECK_TLS_FILES = "check OTEL_EXPORTER_OTLP_CERTIFICATE, _CLIENT_CERTIFICATE and _CLIENT_KEY"

_PORTS = {HTTP: 4318, GRPC: 4317}
# Python's SDK also has exporter names that choose the protocol.
_OTLP_EXPORTERS = {"otlp": None, "otlp_proto_http": HTTP, "otlp_proto_grpc": GRPC}
# The agent inherits the job's variables, and these exporters are meant for the job's own SDK.
_OTHER_EXPORTERS = {"none", "console", "logging", "otlp/stdout", "prometheus", "zipkin", "jaeger"}
_PREFIX = "OTEL_EXPORTER_OTLP_"
_DEFAULT_INTERVAL_MS = 60_000
_DEFAULT_TIMEOUT_MS = 10_000
_MAX_TIMEOUT = 300.0
_MIN_MILLISECONDS = 100
_MIN_SECRET_LENGTH = 4


@dataclass(frozen=True)
class Destination:
    signal: str
    protocol: str
    endpoint_variable: str
    endpoint: str = field(repr=False)
    headers: str = field(repr=False)
    timeout: float

    @property
    def collector(self) -> str:
        """The endpoint without its user, path and query, which may be secrets."""
        return re.sub(r"^(\w+://)?([^/?#]*@)?([^/?#]*).*", r"\1\3", self.endpoint)

    def hide_secrets(self, text: str) -> str:
        """Hides each word of the headers' values, and of the endpoint's user, path and query."""
        url = urlsplit(self.endpoint if "://" in self.endpoint else f"//{self.endpoint}")
        values = [
            pair.partition("=")[2] for pair in (*self.headers.split(","), *url.query.split("&"))
        ]
        values += [
            url.username or "",
            url.password or "",
            url.path.removesuffix(f"/v1/{self.signal}"),
        ]
        words = {word for value in values for word in (value, *unquote(value).split())}
        for word in sorted(words, key=len, reverse=True):
            text = text.replace(word, "<hidden>") if len(word) >= _MIN_SECRET_LENGTH else text
        return text


class Settings:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.destinations: dict[str, Destination] = {}
        self.interval = _DEFAULT_INTERVAL_MS / 1000
        self.warnings: set[str] = set()
        self._values = {name: value.strip() for name, value in environ.items() if value.strip()}
        if self._values.get("OTEL_SDK_DISABLED", "").lower() == "true":
            return
        for signal in (METRICS, TRACES):
            if destination := self._destination(signal):
                self.destinations[signal] = destination
        if METRICS in self.destinations:
            name = "OTEL_METRIC_EXPORT_INTERVAL"
            self.interval = self._time(name, _DEFAULT_INTERVAL_MS, _MIN_MILLISECONDS) / 1000
        if self.destinations:
            self._choice("OTEL_SDK_DISABLED", "false", "true")

    def correct_for_sdk(self, environ: MutableMapping[str, str]) -> None:
        """Rewrites what Python's SDK would not read as the specification says."""
        for name in list(environ) if self.destinations else ():
            if re.fullmatch(f"{_PREFIX}(METRICS_|TRACES_)?(ENDPOINT|COMPRESSION|TIMEOUT)", name):
                # It takes an empty value for a value, and milliseconds for seconds.
                del environ[name]
                if name in self._values and not name.endswith("TIMEOUT"):
                    environ[name] = self._values[name]
        for to in self.destinations.values():
            is_base = to.protocol == HTTP and to.endpoint_variable == f"{_PREFIX}ENDPOINT"
            # It would append the signal's path to a query, or to a double slash.
            if is_base and (tail := re.search("/*([?#].*)|//+$", to.endpoint)):
                url = f"{to.endpoint[: tail.start()]}/v1/{to.signal}{tail[1] or ''}"
                environ[f"{_PREFIX}{to.signal.upper()}_ENDPOINT"] = url

    def _destination(self, signal: str) -> Destination | None:
        def variable(option: str) -> str:
            own = f"{_PREFIX}{signal.upper()}_{option}"
            return own if own in self._values else f"{_PREFIX}{option}"

        name = variable("ENDPOINT")
        exporter = self._exporter(signal, "otlp" if name in self._values else "none")
        if exporter is None:
            return None
        protocol = _OTLP_EXPORTERS[exporter] or self._choice(variable("PROTOCOL"), HTTP, GRPC)
        endpoint = self._values.get(name, f"http://localhost:{_PORTS[protocol]}")
        if not _is_url(endpoint, protocol):
            self.warnings.add(
                f"{name} is not a URL, so nothing is sent there; "
                f"write it like http://collector:{_PORTS[protocol]}"
            )
            return None
        # A small number was meant as seconds, for Python's SDK. Zero asks for no limit.
        number = self._time(variable("TIMEOUT"), _DEFAULT_TIMEOUT_MS, 0) or math.inf
        timeout = min(number if number < _MIN_MILLISECONDS else number / 1000, _MAX_TIMEOUT)
        headers = self._values.get(variable("HEADERS"), "")
        return Destination(signal, protocol, name, endpoint, headers, timeout)

    def _exporter(self, signal: str, default: str) -> str | None:
        name = f"OTEL_{signal.upper()}_EXPORTER"
        listed = [word.strip() for word in self._values.get(name, default).lower().split(",")]
        ours = next((word for word in listed if word in _OTLP_EXPORTERS), None)
        if ours is None and _OTHER_EXPORTERS.isdisjoint(listed):
            self._reject(name, f"no {signal} are sent", "otlp or none")
        return ours

    def _choice(self, name: str, default: str, *others: str) -> str:
        value = self._values.get(name, default).lower()
        if value in (default, *others):
            return value
        self._reject(name, f"{default} is used", " or ".join((default, *others)))
        return default

    def _time(self, name: str, default: int, minimum: int) -> float:
        with contextlib.suppress(ValueError):
            if minimum <= (number := float(self._values.get(name, default))) < math.inf:
                return number
        self._reject(name, f"{default} is used", f"{_MIN_MILLISECONDS} or more milliseconds")
        return default

    def _reject(self, name: str, outcome: str, fix: str) -> None:
        value = self._values[name]
        self.warnings.add(f"{name}={value!r} is not supported, so {outcome}; set it to {fix}")


def _is_url(text: str, protocol: str) -> bool:
    if protocol == GRPC and "://" not in text:
        text = f"https://{text}"
    try:
        parts = urlsplit(text)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and parts.scheme in ("http", "https") and not re.search(r"\s", text)
