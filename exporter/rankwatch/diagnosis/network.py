"""Finding the host or the link at which the network is cut.

Each piece of evidence is a pair of hosts of which one gets no answer from the other. A host that is
in every pair, with two others or more, is cut off. A single pair cannot show which end is at fault.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import msgspec

from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.diagnosis.origins import Blame
from rankwatch.diagnosis.verdict import Cause, Origin, Status, Verdict

Pair = tuple[str, str]

_MAX_SHOWN = 3
# A cut in the middle of an operation leaves some ranks ahead of others, which can look like these.
_MAY_BE_THE_NETWORK = (None, Cause.NETWORK, Cause.DEVICE, Cause.UNREACHABLE)


@dataclass(frozen=True)
class Reach:
    """What the agents know of each other."""

    hosts: Mapping[str, str] = field(default_factory=dict)
    """By address."""
    silent: Collection[Pair] = ()
    """The first host's agent gets no answer when it connects to the second."""


@dataclass(frozen=True)
class Cut:
    summary: str
    blame: Blame

    def explain(self, verdict: Verdict) -> Verdict:
        """Ranks without data stay culprits, since Prometheus can tell whether their host is up."""
        return msgspec.structs.replace(
            verdict,
            status=Status.FAILED if verdict.status is Status.FAILED else Status.STUCK,
            summary=self.summary,
            cause=Cause.UNREACHABLE if verdict.cause is Cause.UNREACHABLE else Cause.NETWORK,
            culprits=tuple(one for one in verdict.culprits if one.cause is Cause.UNREACHABLE),
        )


def find(job: JobSnapshot, reach: Reach, verdict: Verdict) -> Cut | None:
    if verdict.cause not in _MAY_BE_THE_NETWORK or not (verdict.waits or verdict.victims):
        return None
    evidence = dict.fromkeys(reach.silent, "the agent on {} cannot connect to the one on {}")
    evidence |= dict.fromkeys(_silent_peers(job, reach), "ranks on {} get no answer from {}")
    if not (links := sorted({tuple(sorted(pair)) for pair in evidence})):
        return None
    seen = "; ".join(
        text.format(*pair) for pair, text in sorted(evidence.items())[: 2 * _MAX_SHOWN]
    )
    if len(links) == 1:
        first, second = links[0]
        advice = f"Check the link between {first} and {second}, and that both are up"
        summary = f"{first} and {second} have lost each other, so the ranks wait for the network"
        return Cut(summary, Blame(Origin.NETWORK, advice, seen))
    common = set(links[0]).intersection(*links)
    if (host := next(iter(common), None)) and _is_cut_off(job, host, evidence):
        advice = "Drain {hosts}, which is down or cut off from the network, and restart elsewhere"
        summary = f"{host} has lost touch with the job's other hosts, so the ranks wait for it"
        return Cut(summary, Blame(Origin.NETWORK, advice, seen, (host,)))
    listed = ", ".join(f"{first} and {second}" for first, second in links[:_MAX_SHOWN])
    advice = "Check the switches between the job's hosts, since no single host explains it"
    summary = f"several hosts have lost each other, such as {listed}"
    return Cut(summary, Blame(Origin.NETWORK, advice, seen))


def _is_cut_off(job: JobSnapshot, host: str, pairs: Collection[Pair]) -> bool:
    """A host that alone reports the others as silent may be the one that has survived them."""
    lost = {second for _, second in pairs}
    heard = {snapshot.host for snapshot in job.ranks.values()}
    return host in lost or lost <= heard or heard == {host}


def _silent_peers(job: JobSnapshot, reach: Reach) -> set[Pair]:
    """A connection to anything but a host of the job, such as a tracker, does not count."""
    known = [(s.host, s.connections) for s in job.ranks.values() if s.host and s.connections]
    if not any(connections.silent for _, connections in known):
        return set()
    hosts = {**reach.hosts, **{ip: host for host, found in known for ip in found.addresses}}
    pairs = {(host, hosts.get(ip, host)) for host, found in known for ip in found.silent}
    return {(first, second) for first, second in pairs if first != second}
