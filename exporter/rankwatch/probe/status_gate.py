"""When to read the status of a GPU's recorder.

torch reads that status without a lock, from maps into which a group's first operation inserts. The
groups' sequence numbers are plain counters. So while they move, the status is left alone.
"""

import math

_STILL = 0.25


class StatusGate:
    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        """Each group's count of the collectives that were called. Empty if that is not known."""
        self.moved_at = -math.inf
        self._is_first_call = False

    def observe(self, numbers: dict[str, int], now: float) -> None:
        if numbers != self.numbers:
            before = self.numbers
            self._is_first_call = any(n == 1 and not before.get(g) for g, n in numbers.items())
            self.numbers, self.moved_at = numbers, now

    def is_open(self, now: float) -> bool:
        """A first call can take minutes to make its communicator, and inserts only after that."""
        return not self.numbers or (now - self.moved_at >= _STILL and not self._is_first_call)

    def note_read(self, status: bytes) -> None:
        """A first call is over once the status lists as many groups as have been called."""
        if status.count(b"last_enqueued_collective") >= sum(map(bool, self.numbers.values())):
            self._is_first_call = False
