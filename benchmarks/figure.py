"""One measured figure."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str
    at_most: float | None = None
    baseline: tuple[str, float] | None = None

    @property
    def is_missed(self):
        return self.at_most is not None and self.value > self.at_most

    def __str__(self):
        parts = [f"{self.what}: {self.value:.3g} {self.unit}"]
        if self.at_most is not None:
            parts.append(f"target {self.at_most:.3g} {'MISSED' if self.is_missed else 'met'}")
        if self.baseline:
            name, value = self.baseline
            parts.append(f"{self.value / value:.3g} times {name} ({value:.3g} {self.unit})")
        return "; ".join(parts)
