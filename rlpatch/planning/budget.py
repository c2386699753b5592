"""Fit a rank's memory against its tokens, and move a token budget by what the fullest rank can take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import linear_regression
from typing import NamedTuple

UNLIMITED = 1 << 40
SPREAD = 1.25  # readings closer together than this give no slope
NEAR = 1.1  # a limit this close to the largest reading counts as measured
MARGIN = 0.98  # lowered a little further, so that noise does not lower it again
TRUST = 0.94
WORTH_RAISING = 1.03
MOST_GROWTH = 2  # times the largest reading


class PeakReading(NamedTuple):
    tokens: int  # in the pass's fullest micro-batch
    extra: int  # the peak, less what was allocated as the pass began


class Limits(NamedTuple):
    """In tokens. Each one's minimum over the ranks is the job's."""

    measured: int = UNLIMITED  # more has been seen to pass the target, or nearly
    foreseen: int = UNLIMITED  # more might pass it
    proven: int = 0  # a budget may be raised this far

    def divided(self, by: float) -> "Limits":
        return Limits(*(each if each == UNLIMITED else math.floor(each / by) for each in self))


def limits(readings: Sequence[PeakReading], room: float) -> Limits:
    """How many tokens fit in `room` bytes."""
    readings = [each for each in readings if each.tokens > 0 and each.extra > 0]
    if not readings:
        return Limits()
    largest = max(each.tokens for each in readings)
    fixed, slope = _line_above(readings)
    at_largest = fixed + slope * largest
    fitting = (room - fixed) / slope
    if at_largest > room:
        # Lowering is for good, so a noisy fit may go little further than some reading proves to be needed.
        at_most = min(each.tokens * room / each.extra if each.extra > room else largest for each in readings)
        fitting = max(fitting, TRUST * at_most)
    else:
        # Beyond the readings, nearly all memory is taken to grow with the tokens: part may have been hidden so far.
        fitting = min(fitting, largest * room / at_largest / TRUST)
    tokens = min(max(math.floor(fitting), 0), UNLIMITED)
    # One reading may date from before the optimizer's state existed.
    proven = min(tokens, MOST_GROWTH * largest) if len(readings) > 1 else 0
    return Limits(tokens if tokens < NEAR * largest else UNLIMITED, tokens, proven)


def _line_above(readings: Sequence[PeakReading]) -> tuple[float, float]:
    """Intercept and slope of a line that no reading exceeds."""
    tokens, extra = zip(*readings, strict=True)
    slope = max(readings).extra / max(tokens)
    if max(tokens) >= SPREAD * min(tokens):
        # A flat fit means that something else set the peak, and says nothing of the tokens.
        slope = max(linear_regression(tokens, extra).slope, slope / 2)
    return max(each.extra - slope * each.tokens for each in readings), slope


@dataclass
class Tuner:
    """A budget rises only until it is first lowered, or after `start_over`, so it cannot oscillate."""

    configured: int
    may_grow: bool
    tokens: int
    least: int = 0  # the longest sequence so far

    def __post_init__(self) -> None:
        self._might_grow = self.may_grow

    def start_over(self) -> None:
        """For when the device has more room than it has ever had."""
        self.tokens, self.may_grow = max(self.tokens, self.configured), self._might_grow

    @property
    def budget(self) -> int:
        return self.at_most(self.tokens)

    def at_most(self, tokens: int) -> int:
        return max(min(tokens, self.tokens), min(self.least, self.configured), 1)

    def next_pass(self, agreed: Limits, least: int) -> int:
        """Move the budget, and return what the coming pass may use: less, while far from any reading."""
        self.least = max(self.least, least)
        if agreed.measured < self.tokens:
            self.tokens, self.may_grow = math.floor(MARGIN * agreed.measured), False
        elif self.may_grow and MARGIN * agreed.proven > WORTH_RAISING * self.tokens:
            self.tokens = math.floor(MARGIN * agreed.proven)
        return self.at_most(agreed.foreseen)
