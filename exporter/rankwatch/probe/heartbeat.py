"""What the probe tells the agent every second: the recorders' status, and torch's own counts.

Import this only once the script has loaded torch.distributed.
"""

import time

from rankwatch.probe import cuda_api, service, torch_api
from rankwatch.probe.groups import GroupWatch
from rankwatch.probe.journal import Journal


class Heartbeat:
    def __init__(self, groups: GroupWatch, journal: Journal) -> None:
        self.moved_at = time.monotonic()
        self.local_rank: int | None = None
        self._groups, self._journal = groups, journal
        self._gpu: str | None = None
        self._status: dict[str, bytes] = {}
        self._replays = 0

    def read(self, without: set[str], *, only_if_still: bool) -> service.Reply:
        """The header has the fields of ``ProbeHeader``, and the parts are each backend's status."""
        groups, gate, before = self._groups, self._groups.gate, self.moved_at
        groups.poll()
        # Read first, so that status never lags these counts.
        gloo_counts = {} if "gloo" in without else groups.gloo_counts()
        gated = groups.gated()
        skipped = gated if only_if_still else set()
        status = groups.read_status(without | skipped)
        latest, now = self._status | status, time.monotonic()
        if latest != self._status or cuda_api.replays != self._replays:
            self.moved_at = now
        self.moved_at = max(self.moved_at, gate.moved_at)
        self._status, self._replays = latest, cuda_api.replays
        has_begun = any(gate.numbers.values()) or not gate.numbers
        self.note_gpu(is_moving=has_begun and self.moved_at > before)
        parts, sizes = {}, {}
        for name, data in status.items():
            parts[name], sizes[name] = _without_members(data), len(data)
        return {
            # With this, an agent that starts in the middle of a hang knows how long it has lasted.
            "unchanged_for": now - self.moved_at,
            "status_sizes": sizes,
            "gloo_counts": gloo_counts,
            "sequence_numbers": gate.numbers,
            "skipped": sorted(skipped),
            "replays": self._replays,
            "calls_nccl_directly": cuda_api.calls_nccl_directly(),
        }, parts

    def note_gpu(self, *, is_moving: bool) -> None:
        """A script may choose its GPU long after ``init_process_group``."""
        if not cuda_api.is_in_use():
            return
        gpu = cuda_api.gpu_uuid(torch_api.bound_device(), self.local_rank, is_moving=is_moving)
        if gpu and gpu != self._gpu:
            self._gpu = gpu
            self._journal.write("gpu", uuid=gpu)


def _without_members(status: bytes) -> bytes:
    start = status.rfind(b'"pg_status":')
    return b"{" + status[start:] if start > 0 else status
