"""Which OTEL_* variables switch pushing on, and what the SDK then sends to a test collector."""

import asyncio
import contextlib
import os
import time
from unittest import mock

import pytest

from rankwatch.agent.sinks.otlp.exporter import Exporter
from rankwatch.agent.sinks.otlp.sender import Sender
from rankwatch.options import Address
from tests.harness.collector import Collector, GrpcCollector, applied

URL = "http://127.0.0.1:9"
LISTEN = Address("127.0.0.1", 29310)


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def environment(**variables):
    """Each name is short for OTEL_NAME, and O_NAME is short for OTEL_EXPORTER_OTLP_NAME."""
    prefixed = {f"OTEL_{name}": value for name, value in variables.items()}
    return {n.replace("OTEL_O_", "OTEL_EXPORTER_OTLP_"): v for n, v in prefixed.items()}


def settings(**variables):
    return applied(environment(**variables))


def endpoints(found):
    """As the SDK has worked them out. Over gRPC it drops the scheme. Nothing is sent."""
    return {name: Exporter(to, LISTEN)._sdk._endpoint for name, to in found.destinations.items()}


@pytest.fixture(params=[Collector, GrpcCollector])
def collector(request):
    with contextlib.closing(request.param()) as opened:
        yield opened


@pytest.fixture
def push(collector):
    """Pushes once with these variables in the real environment, and returns the warnings."""

    async def send(sender):
        await sender.open()
        if not sender.is_closed:
            await sender.send(lambda exporter: exporter.send_metrics([], 1))

    def push(**variables):
        found = applied(collector.env | environment(**variables))
        before = dict(os.environ)
        sender = Sender(found.destinations["metrics"], LISTEN, time.monotonic)
        asyncio.run(send(sender))
        warnings = [*found.warnings, *sender.warnings.values()]
        assert "secret" not in repr([warnings, found.destinations])
        assert dict(os.environ) == before
        return warnings

    return push


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"SERVICE_NAME": "trainer", "O_HEADERS": "broken", "O_PROTOCOL": "grpc"},
        {"O_ENDPOINT": " ", "METRICS_EXPORTER": "", "METRIC_EXPORT_INTERVAL": "often"},
        {"O_LOGS_ENDPOINT": URL, "LOGS_EXPORTER": "otlp"},
        {"O_ENDPOINT": URL, "METRICS_EXPORTER": "otlp", "SDK_DISABLED": "True"},
        {"O_ENDPOINT": URL, "METRICS_EXPORTER": "none", "TRACES_EXPORTER": "NONE"},
        {"O_ENDPOINT": URL, "METRICS_EXPORTER": "prometheus", "TRACES_EXPORTER": "console"},
    ],
)
def test_it_stays_off_and_quiet(variables):
    found = settings(**variables)
    assert (found.destinations, found.warnings) == ({}, set())


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (
            {"O_ENDPOINT": f"{URL}/otlp/"},
            {"metrics": f"{URL}/otlp/v1/metrics", "traces": f"{URL}/otlp/v1/traces"},
        ),
        (
            {"O_ENDPOINT": URL, "O_TRACES_ENDPOINT": f"{URL}/spans"},
            {"metrics": f"{URL}/v1/metrics", "traces": f"{URL}/spans"},
        ),
        (
            {"O_ENDPOINT": f"{URL}?key=1\n", "O_METRICS_ENDPOINT": "", "TRACES_EXPORTER": "none"},
            {"metrics": f"{URL}/v1/metrics?key=1"},
        ),
        (
            {"O_ENDPOINT": f"{URL}/otlp/?key=a/b", "O_TRACES_ENDPOINT": f" {URL}/spans?key=2 "},
            {"metrics": f"{URL}/otlp/v1/metrics?key=a/b", "traces": f"{URL}/spans?key=2"},
        ),
        ({"O_ENDPOINT": f"{URL}//", "METRICS_EXPORTER": "none"}, {"traces": f"{URL}/v1/traces"}),
        ({"O_TRACES_ENDPOINT": URL}, {"traces": URL}),
        ({"O_ENDPOINT": URL, "TRACES_EXPORTER": "none"}, {"metrics": f"{URL}/v1/metrics"}),
        ({"METRICS_EXPORTER": "console, otlp"}, {"metrics": "http://localhost:4318/v1/metrics"}),
        ({"TRACES_EXPORTER": "otlp_proto_grpc"}, {"traces": "localhost:4317"}),
        (
            {"O_ENDPOINT": URL, "O_PROTOCOL": "grpc", "O_METRICS_PROTOCOL": "http/protobuf"},
            {"metrics": f"{URL}/v1/metrics", "traces": URL.removeprefix("http://")},
        ),
        ({"O_METRICS_ENDPOINT": "otel:4317", "O_PROTOCOL": "GRPC"}, {"metrics": "otel:4317"}),
    ],
)
def test_where_each_signal_goes(variables, expected):
    found = settings(**variables)
    assert (endpoints(found), found.warnings) == (expected, set())


@pytest.mark.parametrize(
    "value", ["otel:4318", "ftp://otel", "http://", "http://[::1", "http://a:b"]
)
def test_a_bad_endpoint_never_falls_back_on_the_default(value):
    found = settings(O_ENDPOINT=value, METRICS_EXPORTER="otlp")
    assert found.destinations == {}
    assert found.warnings == {
        "OTEL_EXPORTER_OTLP_ENDPOINT is not a URL, so nothing is sent there; "
        "write it like http://collector:4318",
    }


def test_a_misspelt_exporter_is_named():
    found = settings(O_ENDPOINT=URL, METRICS_EXPORTER="oltp")
    assert list(endpoints(found)) == ["traces"]
    (warning,) = found.warnings
    assert "OTEL_METRICS_EXPORTER='oltp'" in warning


@pytest.mark.parametrize(
    ("value", "seconds", "warnings"),
    [("2500", 2.5, 0), ("5", 5, 0), ("0", 300, 0), ("1e12", 300, 0), ("nan", 10, 1), ("5s", 10, 1)],
)
def test_a_timeout_is_in_milliseconds_unless_it_can_only_be_seconds(value, seconds, warnings):
    found = settings(O_ENDPOINT=URL, O_TIMEOUT=value, O_TRACES_TIMEOUT="700")
    assert [to.timeout for to in found.destinations.values()] == [seconds, 0.7]
    assert len(found.warnings) == warnings


@pytest.mark.parametrize(("value", "seconds"), [("15000", 15), ("15", 60), ("0", 60), ("inf", 60)])
def test_the_interval(value, seconds):
    found = settings(O_ENDPOINT=URL, METRIC_EXPORT_INTERVAL=value)
    assert (found.interval, len(found.warnings)) == (seconds, seconds == 60)


def test_a_collector_is_named_without_its_user_path_and_query():
    found = settings(O_ENDPOINT="https://me:secret@otel:4318/secret?key=secret")
    assert found.destinations["metrics"].collector == "https://otel:4318"
    assert "secret" not in repr(found.destinations)


def test_headers_are_decoded(push, collector):
    assert push(O_HEADERS='Authorization=Basic%20secret==, x-team = a b%21,cookie=a="1"; b,') == []
    expected = {"authorization": "Basic secret==", "x-team": "a b!", "cookie": 'a="1"; b'}
    assert expected.items() <= collector.requests[0].headers.items()


def test_a_signals_own_headers_replace_the_general_ones(push, collector):
    assert push(O_HEADERS="general=1", O_METRICS_HEADERS="own=1") == []
    assert collector.requests[0].headers.keys() & {"general", "own"} == {"own"}


def test_what_the_sdk_refuses_is_one_warning_and_the_rest_still_applies(push, collector):
    (warning,) = push(O_HEADERS="good=1,Basic secret==", RESOURCE_ATTRIBUTES="secret,team=a")
    assert "OTEL_EXPORTER_OTLP_HEADERS" in warning
    assert "OTEL_RESOURCE_ATTRIBUTES" in warning
    assert collector.requests[0].headers["good"] == "1"
    assert collector.pushes()[0].resource["team"] == "a"


@pytest.mark.parametrize("value", ["secret%0A!", "secret\n!", "secret€"])
def test_a_header_value_that_cannot_be_sent_is_left_out(push, collector, value):
    (warning,) = push(O_HEADERS=f"bad={value},good=1")
    assert "OTEL_EXPORTER_OTLP_HEADERS" in warning
    assert {"bad": "", "good": "1"}.items() <= collector.requests[0].headers.items()


def test_empty_values_count_as_unset(push, collector):
    options = ("ENDPOINT", "PROTOCOL", "HEADERS", "COMPRESSION", "TIMEOUT")
    empty = {f"O_METRICS_{option}": "" for option in options}
    assert push(**empty, O_HEADERS="general=1", O_COMPRESSION="", O_TIMEOUT="") == []
    assert collector.requests[0].headers["general"] == "1"


@pytest.mark.parametrize(("value", "count"), [("none", 0), ("GZIP", 0), ("zstd", 1)])
def test_no_compression_setting_stops_a_push(push, collector, value, count):
    warnings = push(O_COMPRESSION=value)
    assert ["OTEL_EXPORTER_OTLP_COMPRESSION" in warning for warning in warnings] == [True] * count
    assert len(collector.pushes()) == 1


@pytest.mark.parametrize(("own", "encoding"), [("", "gzip"), ("none", None)])
def test_a_signals_own_compression_wins_unless_it_is_empty(push, collector, own, encoding):
    assert push(O_COMPRESSION="gzip", O_METRICS_COMPRESSION=own, O_METRICS_TIMEOUT="20000.5") == []
    (request,) = collector.requests
    if isinstance(collector, Collector):  # a gRPC server does not show it
        assert request.headers.get("content-encoding") == encoding


def test_a_missing_certificate_is_named(push, collector, tmp_path):
    url = collector.url.replace("http", "https")
    warnings = push(O_ENDPOINT=url, O_CERTIFICATE=str(tmp_path / "missing"), O_TIMEOUT="200")
    assert "OTEL_EXPORTER_OTLP_CERTIFICATE" in warnings[0]
