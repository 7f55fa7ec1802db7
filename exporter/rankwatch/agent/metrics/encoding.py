"""A page as text, byte for byte as prometheus-client writes it.

Its encoder checks and escapes every label at every scrape, which took two thirds of the time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from prometheus_client.core import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.utils import floatToGoString

from rankwatch import catalogue
from rankwatch.agent.metrics.exposition import Page, family_of

_END = b"# EOF\n"
_choose: Callable[[str], tuple[Callable[[Any], bytes], str]] = choose_encoder
_number: Callable[[float], str] = floatToGoString


@dataclass(frozen=True)
class _Families:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def encode(page: Page, accept: str) -> tuple[bytes, str]:
    """The body and its content type."""
    write, content_type = _choose(accept)
    lines: list[str] = []
    for metric, samples in page.by_metric():
        lines.append(_head(metric, accept))
        lines += [f"{_series(metric, labels)} {_number(v)}\n" for labels, v in samples]
    return "".join(lines).encode() + write(_Families(page.others())), content_type


@functools.lru_cache(maxsize=512)
def _head(metric: catalogue.Metric, accept: str) -> str:
    write, _ = _choose(accept)
    return write(_Families([family_of(metric)])).removesuffix(_END).decode()


@functools.lru_cache(maxsize=4096)
def _series(metric: catalogue.Metric, values: tuple[str, ...]) -> str:
    escaped = (v.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"") for v in values)
    labels = ",".join(f'{k}="{v}"' for k, v in sorted(zip(metric.labels, escaped, strict=True)))
    return f"{metric.name}{{{labels}}}" if labels else metric.name
