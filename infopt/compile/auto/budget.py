"""The limits on a search's result, and the ranking of results."""

import math
from dataclasses import dataclass

from infopt.measure.evaluator import Measurement
from infopt.support.units import mebibytes

EXACT = 1e-4
"""A KL divergence that the backends' own rounding may give."""


@dataclass(frozen=True)
class Budget:
    """With a limit on the KL divergence, the fastest model is best. With one on size alone, the closest is."""

    max_kl: float | None
    max_size: int | None
    rounding: float = 0
    """The KL divergence of the source's own build. It is not charged to the passes."""
    reserved: int = 0
    """Bytes for the drafters that will be added afterwards."""

    def excess(self, kl: float, size: float) -> float:
        """The larger of the fractions that it uses of the two limits."""
        of_kl = 0 if self.max_kl is None else (kl - self.rounding) / max(self.max_kl, EXACT)
        return max(of_kl, (size + self.reserved) / (self.max_size or math.inf))

    def fits(self, measurement: Measurement) -> bool:
        return self._measured_excess(measurement) <= 1

    def score(self, measurement: Measurement) -> tuple[float, float]:
        objective = -measurement.kl if self.max_kl is None else measurement.drafted_speed
        return -max(self._measured_excess(measurement), 1), objective

    def _measured_excess(self, measurement: Measurement) -> float:
        """With its standard error, so that the budget is likely to hold on other text too."""
        return self.excess(measurement.kl + measurement.kl_error, measurement.size)

    def __str__(self) -> str:
        kl = [] if self.max_kl is None else [f"a KL of {self.max_kl:g}"]
        return " and ".join(kl + ([mebibytes(self.max_size)] if self.max_size else []))
