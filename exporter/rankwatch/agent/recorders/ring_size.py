"""How many entries a recorder holds. Every read of them takes time and memory in proportion."""

from rankwatch.records.dump import Dump


class RingSize:
    def __init__(self) -> None:
        self.capacity = 0
        self._counted = self._read = 0

    @property
    def entries(self) -> int:
        """The status counts a batch as one, and mixes two numberings, so a read can show more."""
        return max(min(self._counted, self.capacity), self._read)

    def note_status(self, dump: Dump) -> None:
        counts = (max(status.last_enqueued_collective, 0) for status in dump.status.values())
        self._counted = sum(counts)

    def note_read(self, dump: Dump) -> None:
        self.note_status(dump)
        self._read = max(self._read, len(dump.entries))
