"""Tell a real difference between two gradients from rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

FLOOR = 1e-5  # sums in another order differ by less in fp32
TIMES_THE_NOISE = 2.0
SCALE_SHARE = 0.25  # of the noise. Rounding points in no set direction, so little of it is along the gradient


@dataclass(frozen=True)
class Difference:
    """Both are shares of the first gradient's length."""

    gap: float  # the length of the difference
    scale: float  # the part of it along the first, as from a wrong denominator

    @classmethod
    def between(cls, first: Sequence[float], second: Sequence[float]) -> "Difference":
        square = math.fsum(each * each for each in first)
        changes = [new - old for old, new in zip(first, second, strict=True)]
        if not all(map(math.isfinite, changes)):
            return cls(math.inf, math.inf)
        along = math.fsum(old * change for old, change in zip(first, changes, strict=True))
        return cls(math.sqrt(math.fsum(each * each for each in changes) / square), abs(along) / square)

    def is_within(self, noises: Sequence["Difference"]) -> bool:
        gap, scale = max(each.gap for each in noises), max(each.scale for each in noises)
        most_scale = TIMES_THE_NOISE * scale + SCALE_SHARE * gap
        return self.gap <= TIMES_THE_NOISE * gap + FLOOR and self.scale <= most_scale + FLOOR


def can_be_compared(sketch: Sequence[float]) -> bool:
    return any(sketch) and all(map(math.isfinite, sketch))
