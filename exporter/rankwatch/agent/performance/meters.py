"""Everything that measures one worker's pace, fed from what the sampler reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from rankwatch.agent.performance.steps import Steps
from rankwatch.agent.recorders.blind_spots import BlindSpots
from rankwatch.agent.recorders.in_flight import InFlightTracker
from rankwatch.agent.recorders.op_totals import OpTotals
from rankwatch.agent.recorders.wait_samples import WaitSamples
from rankwatch.diagnosis.stragglers import Load
from rankwatch.records.dump import read_looks
from rankwatch.records.replies import ProbeHeader


class Meters:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.steps = Steps(clock)
        self.waiting = WaitSamples(clock)
        self.traffic = OpTotals()
        self.blind_spots = BlindSpots(clock)
        self.straggler_score: float | None = None
        self.needs_more_samples = False

    def load(self) -> Load:
        """Empty where its waiting cannot be compared with its peers'."""
        return () if self.blind_spots else self.waiting.load()

    def note_costly_status(self, ledgers: Mapping[str, InFlightTracker]) -> None:
        """The probe takes no looks at such a status, so each read of it counts as one."""
        busy = {name for ledger in ledgers.values() for name in ledger.busy_groups()}
        groups = {name: None for ledger in ledgers.values() for name in ledger.names().values()}
        self.waiting.add([busy], 0.0, groups, 0.0)

    def note_heartbeat(
        self,
        header: ProbeHeader,
        parts: Mapping[str, bytes],
        ledgers: Mapping[str, InFlightTracker],
    ) -> None:
        self.steps.observe(header.steps, header.stepped_at)
        if header.gloo_counts and "gloo" in ledgers:
            self.blind_spots.observe_counts(header.gloo_counts, ledgers["gloo"])
        per_recorder = []
        groups: dict[str, object] = {}
        for backend, ledger in ledgers.items():
            if data := parts.get(f"looks {backend}"):
                names = ledger.names()
                groups |= dict.fromkeys(names.values())
                per_recorder.append(
                    [{names[i] for i in look if i in names} for look in read_looks(data)]
                )
        if per_recorder:
            looks = [set().union(*at_once) for at_once in zip(*per_recorder, strict=False)]
            self.waiting.add(looks, header.held_up, groups, header.unchanged_for)
