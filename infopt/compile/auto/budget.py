"""What a result must keep to, and which of two results is better."""

import math
from dataclasses import dataclass

from infopt.measure.judge import Verdict
from infopt.support.units import mebibytes

EXACT = 1e-4
"""A KL divergence that the backends' own rounding may give."""


@dataclass(frozen=True)
class Budget:
    """With a limit on the KL divergence, the fastest model is best. With one on size alone, the closest is."""

    max_kl: float | None
    max_size: int | None
    rounding: float = 0
    """What the source's own build is off by. It is not charged to the passes."""
    reserved: int = 0
    """Bytes for the drafters that will be added afterwards."""

    def excess(self, kl: float, size: float) -> float:
        """The greater of its shares of the two limits."""
        of_kl = 0 if self.max_kl is None else (kl - self.rounding) / max(self.max_kl, EXACT)
        return max(of_kl, (size + self.reserved) / (self.max_size or math.inf))

    def fits(self, verdict: Verdict) -> bool:
        return self._measured_excess(verdict) <= 1

    def merit(self, verdict: Verdict) -> tuple[float, float]:
        return -max(self._measured_excess(verdict), 1), -verdict.kl if self.max_kl is None else verdict.drafted_speed

    def _measured_excess(self, verdict: Verdict) -> float:
        """With its standard error, so that the budget is likely to hold on other text too."""
        return self.excess(verdict.kl + verdict.kl_error, verdict.size)

    def __str__(self) -> str:
        kl = [] if self.max_kl is None else [f"a KL of {self.max_kl:g}"]
        return " and ".join(kl + ([mebibytes(self.max_size)] if self.max_size else []))
