"""An incident as spans.

They are made whole, a batch at a time, and not by a tracer: the job's sampler must not drop an
incident, and a batch processor would drop what does not fit into its queue.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from rankwatch.agent.metrics.collectors.verdict import MOST_CULPRITS
from rankwatch.agent.otel.incident import Incident, Waiter, ranges
from rankwatch.diagnosis import verdict as verdicts

_Value = str | int | float | bool


class Spans:
    def __init__(self, resource: Resource, scope: InstrumentationScope) -> None:
        self._resource = resource
        self._scope = scope

    def batch(self, incident: Incident, start: int, stop: int) -> list[ReadableSpan]:
        """The spans of some of the waiters. The root goes with the first."""
        spans = [self._root(incident)] if start == 0 else []
        root = _context(incident, None)
        return spans + [self._wait(incident, root, one) for one in incident.waiters[start:stop]]

    def _root(self, incident: Incident) -> ReadableSpan:
        verdict, culprits = incident.verdict, incident.verdict.culprits
        attributes = {
            "run": incident.run,
            "incident.id": incident.id,
            "incident.trigger": incident.trigger,
            "incident.path": incident.path,
            "verdict.status": verdict.status.value,
            "verdict.cause": verdict.cause.value if verdict.cause else None,
            "verdict.summary": verdict.summary,
            "verdict.no_data": ranges(verdict.no_data),
            "verdict.culprits": ranges([culprit.rank for culprit in culprits]),
            "incident.waiting_ranks": len(incident.waiters),
            **(_culprit(culprits[0]) if culprits else {}),
        }
        is_healthy = verdict.status is verdicts.Status.HEALTHY
        longest = max((waiter.seconds or 0.0 for waiter in incident.waiters), default=0.0)
        return ReadableSpan(
            f"incident {incident.trigger}",
            _context(incident, None),
            resource=self._resource,
            instrumentation_scope=self._scope,
            attributes=_ours(attributes),
            events=[
                Event("culprit", _ours(_culprit(culprit)), incident.at_ns)
                for culprit in culprits[:MOST_CULPRITS]
            ],
            status=Status() if is_healthy else Status(StatusCode.ERROR, verdict.summary),
            start_time=incident.at_ns - round(longest * 1e9),
            end_time=incident.at_ns,
        )

    def _wait(self, incident: Incident, root: SpanContext, waiter: Waiter) -> ReadableSpan:
        attributes: dict[str, _Value | None] = {
            "run": incident.run,
            "incident.id": incident.id,
            "rank": waiter.rank,
            "host": waiter.host,
            "state": waiter.state,
            "site": waiter.site,
            "group": waiter.group,
            "group_desc": waiter.desc,
            "op": waiter.op,
            "seq": waiter.seq,
            "awaited": waiter.awaited,
            "waited_seconds": waiter.seconds,
        }
        return ReadableSpan(
            f"wait {waiter.op}" if waiter.op else "wait",
            _context(incident, waiter.rank),
            parent=root,
            resource=self._resource,
            instrumentation_scope=self._scope,
            attributes=_ours(attributes),
            start_time=incident.at_ns - round((waiter.seconds or 0.0) * 1e9),
            end_time=incident.at_ns,
        )


def _culprit(culprit: verdicts.Culprit) -> dict[str, _Value | None]:
    return {
        "culprit.rank": culprit.rank,
        "culprit.host": culprit.host,
        "culprit.cause": culprit.cause.value,
        "culprit.site": culprit.site,
        "culprit.group": culprit.group,
        "culprit.op": culprit.op,
    }


def _ours(attributes: Mapping[str, _Value | None]) -> dict[str, _Value]:
    known = ((name, value) for name, value in attributes.items() if value is not None)
    return {f"rankwatch.{name}": value for name, value in known if value != ""}


def _context(incident: Incident, rank: int | None) -> SpanContext:
    """Ids follow from the incident's, so a batch that is sent twice has the same spans."""
    trace_id = hashlib.sha256(incident.id.encode()).digest()[:16]
    span_id = hashlib.sha256(f"{incident.id}/{rank}".encode()).digest()[:8]
    return SpanContext(
        int.from_bytes(trace_id, "big"),
        int.from_bytes(span_id, "big"),
        is_remote=False,
        trace_flags=TraceFlags(TraceFlags.SAMPLED),
    )
