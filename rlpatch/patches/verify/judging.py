"""Tell a real difference between two gradients from rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

FLOOR = 1e-5  # sums in another order differ by less in fp32
TIMES_THE_NOISE = 2.0
SCALE_FRACTION = 0.25  # of the noise. Rounding points in no set direction, so little of it is along the gradient
MOST_NOISE = 0.1  # more would hide a fault that matters


@dataclass(frozen=True)
class Difference:
    """How far one gradient is from another, in fractions of the first one's norm."""

    gap: float  # the norm of the difference
    scale: float  # the part of it along the first, as from a wrong denominator

    def is_within(self, noises: Sequence["Difference"]) -> bool:
        """Return whether rounding, which gave these differences, can explain this one."""
        gap, scale = max(noise.gap for noise in noises), max(noise.scale for noise in noises)
        most_scale = TIMES_THE_NOISE * scale + SCALE_FRACTION * gap
        return self.gap <= TIMES_THE_NOISE * gap + FLOOR and self.scale <= most_scale + FLOOR


class Products(NamedTuple):
    """Inner products of a gradient and of a change in it. Those of its parts add up to the whole's."""

    first_squared: float
    change_squared: float
    along: float

    @classmethod
    def of(cls, first: Sequence[float], second: Sequence[float]) -> "Products":
        """Return the inner products for two gradients, or for the same part of each."""
        changes = [new - old for old, new in zip(first, second, strict=True)]
        pairs = ((first, first), (changes, changes), (first, changes))
        return cls(*(sum(a * b for a, b in zip(one, other, strict=True)) for one, other in pairs))

    def difference(self) -> Difference | None:
        """Return the difference that these products give, or None if the first gradient is zero, or not finite."""
        if not 0 < self.first_squared < math.inf:
            return None
        if not math.isfinite(self.change_squared):
            return Difference(math.inf, math.inf)
        return Difference(math.sqrt(self.change_squared / self.first_squared), abs(self.along) / self.first_squared)
