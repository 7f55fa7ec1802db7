"""What the monitor needs to know of the monitoring systems that read this agent."""

from typing import Protocol

LONGEST_INTERVAL = 60.0


class Readers(Protocol):
    @property
    def last_read(self) -> float:
        """When one of them last got the metrics, by a scrape or a push."""

    @property
    def interval(self) -> float:
        """How often they come."""

    def are_overdue(self, now: float) -> bool:
        """Whether some used to come, and all of those have missed their turn."""
