"""The text of /metrics, and which names get onto it."""

import pytest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import choose_encoder

from rankwatch import catalogue
from rankwatch.agent.metrics.encoding import encode
from rankwatch.agent.metrics.exposition import Page
from rankwatch.cardinality import CardinalityLimiter

VALUES = [0, True, 0.1, -3, 1e21, 12345678, float("inf"), float("nan")]


class Everything(Page):
    def _samples(self):
        for metric in catalogue.METRICS:
            for index, value in enumerate(VALUES if metric.kind != "histogram" else ()):
                labels = tuple(f'{name} {index} "ü\\n\n\r{{}}=,' for name in metric.labels)
                yield metric, labels, value

    def others(self):
        yield GaugeMetricFamily("process_open_fds", "Open.", value=3)


@pytest.mark.parametrize(
    "accept",
    [
        "",
        "text/plain;version=1.0.0;escaping=allow-utf-8",
        "application/openmetrics-text;version=1.0.0",
    ],
)
def test_it_is_what_prometheus_client_would_write(accept):
    page = Everything([], {})
    write, content_type = choose_encoder(accept)
    assert encode(page, accept) == (write(page), content_type)


def test_new_names_are_rationed_but_known_and_urgent_ones_are_not():
    now = [0.0]
    ration = CardinalityLimiter(lambda: now[0])
    shown = {name for n in range(1000) for name in ration.admit(["default", f"g{n}"], 32)}
    assert shown == {"default", *(f"g{n}" for n in range(63))}
    assert ration.admit(["late", "stuck", "g7"], 32, urgent={"stuck"}) == ["stuck", "g7"]
    now[0] += 60
    assert ration.admit(["late", "later", "stuck", "g7"], 2) == ["late", "stuck"]
