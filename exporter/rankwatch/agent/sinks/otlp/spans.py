"""Converts an incident's trace to the SDK's spans, a batch at a time.

No tracer is used, because the job's sampler must not drop an incident, and a batch processor
would drop the spans that do not fit into its queue.
"""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from rankwatch.agent.sinks.otlp.incident_trace import IncidentTrace, ranges
from rankwatch.catalogue import MAX_CULPRITS
from rankwatch.diagnosis import verdict as verdicts


def batch(
    trace: IncidentTrace, start: int, stop: int, resource: Resource, scope: InstrumentationScope
) -> Iterator[ReadableSpan]:
    """The spans of a slice of the waiters. The first batch also has the root span."""
    span = functools.partial(
        ReadableSpan, resource=resource, instrumentation_scope=scope, end_time=trace.at_ns
    )
    root, verdict = _context(trace, None), trace.verdict
    common = {"run": trace.run, "incident.id": trace.id}
    if start == 0:
        culprits = [_culprit(culprit) for culprit in verdict.culprits[:MAX_CULPRITS]]
        is_healthy = verdict.status is verdicts.Status.HEALTHY
        longest = max((waiter.waited_seconds or 0.0 for waiter in trace.waiters), default=0.0)
        yield span(
            f"incident {trace.trigger}",
            root,
            attributes=_prefixed(common | _incident(trace) | (culprits[0] if culprits else {})),
            events=[Event("culprit", _prefixed(culprit), trace.at_ns) for culprit in culprits],
            status=Status() if is_healthy else Status(StatusCode.ERROR, verdict.summary),
            start_time=trace.at_ns - round(longest * 1e9),
        )
    for waiter in trace.waiters[start:stop]:
        yield span(
            f"wait {waiter.op}" if waiter.op else "wait",
            _context(trace, waiter.rank),
            parent=root,
            attributes=_prefixed(common | msgspec.structs.asdict(waiter)),
            start_time=trace.at_ns - round((waiter.waited_seconds or 0.0) * 1e9),
        )


def _incident(trace: IncidentTrace) -> dict[str, Any]:
    verdict = trace.verdict
    return {
        "incident.trigger": trace.trigger,
        "incident.path": trace.path,
        "incident.waiting_ranks": len(trace.waiters),
        "verdict.status": verdict.status.value,
        "verdict.cause": verdict.cause.value if verdict.cause else None,
        "verdict.summary": verdict.summary,
        "verdict.no_data": ranges(verdict.no_data),
        "verdict.culprits": ranges([culprit.rank for culprit in verdict.culprits]),
    }


def _culprit(culprit: verdicts.Culprit) -> dict[str, Any]:
    return {
        "culprit.rank": culprit.rank,
        "culprit.host": culprit.host,
        "culprit.cause": culprit.cause.value,
        "culprit.site": culprit.site,
        "culprit.group": culprit.group,
        "culprit.op": culprit.op,
    }


def _prefixed(values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"rankwatch.{name}": value for name, value in values.items() if value not in (None, "")}


def _context(trace: IncidentTrace, rank: int | None) -> SpanContext:
    """Derives the ids from the incident's id, so that a batch sent twice has the same spans."""
    trace_id = int.from_bytes(hashlib.sha256(trace.id.encode()).digest()[:16], "big")
    span_id = int.from_bytes(hashlib.sha256(f"{trace.id}/{rank}".encode()).digest()[:8], "big")
    flags = TraceFlags(TraceFlags.SAMPLED)
    return SpanContext(trace_id, span_id, is_remote=False, trace_flags=flags)
