"""Fit a rank's peak memory to the tokens in its micro-batches, and lower a token budget by that fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import linear_regression
from typing import NamedTuple

UNLIMITED = 1 << 40
SPREAD = 1.25  # readings closer together than this give no slope
NEAR = 1.1  # a limit this close to the largest reading counts as measured
MARGIN = 0.98  # lowered a little further, so that noise does not lower it again
TRUST = 0.94  # a fit may differ by this factor from scaling a reading in proportion to its tokens
DEFAULT_TARGET = 0.9  # of the device


class PeakReading(NamedTuple):
    """The peak memory of one pass, and the micro-batch size that caused it."""

    tokens: int  # in the pass's fullest micro-batch
    extra: int  # the peak, less what was allocated as the pass began


class Limits(NamedTuple):
    """What a rank's readings say about the token budget. The job's limits are the minimum over its ranks."""

    measured: int = UNLIMITED  # more has been seen to pass the target, or nearly
    foreseen: int = UNLIMITED  # more might pass it

    def divided(self, by: float) -> "Limits":
        """Return these limits divided by a factor and rounded down. An unlimited one stays unlimited."""
        return Limits(*(tokens if tokens == UNLIMITED else math.floor(tokens / by) for tokens in self))


def limits(readings: Sequence[PeakReading], available: float) -> Limits:
    """Return how many tokens a micro-batch may hold, if a pass may allocate `available` bytes."""
    readings = [reading for reading in readings if reading.tokens > 0 and reading.extra > 0]
    if not readings:
        return Limits()
    largest = max(reading.tokens for reading in readings)
    fixed, slope = _line_above(readings)
    at_largest = fixed + slope * largest
    fitting = (available - fixed) / slope
    if at_largest > available:
        # A lowered budget does not rise again, so a noisy fit must stay close to what a reading proves.
        at_most = min(
            reading.tokens * available / reading.extra if reading.extra > available else largest for reading in readings
        )
        fitting = max(fitting, TRUST * at_most)
    else:
        # Beyond the readings, nearly all memory is taken to grow with the tokens: part may have been hidden so far.
        fitting = min(fitting, largest * available / at_largest / TRUST)
    tokens = min(max(math.floor(fitting), 0), UNLIMITED)
    return Limits(tokens if tokens < NEAR * largest else UNLIMITED, tokens)


def _line_above(readings: Sequence[PeakReading]) -> tuple[float, float]:
    """Return the intercept and the slope of a line, in bytes against tokens, that no reading exceeds."""
    tokens, extra = zip(*readings, strict=True)
    slope = max(readings).extra / max(tokens)
    if max(tokens) >= SPREAD * min(tokens):
        # A flat fit means that something else set the peak, and says nothing of the tokens.
        slope = max(linear_regression(tokens, extra).slope, slope / 2)
    return max(reading.extra - slope * reading.tokens for reading in readings), slope


@dataclass
class Tuner:
    """One token budget. It only falls, except at `start_over`, so it cannot oscillate."""

    configured: int
    tokens: int
    least: int = 0  # the longest sequence so far

    def start_over(self) -> None:
        """Forget that the budget was lowered. Call this when the device has more free memory than ever before."""
        self.tokens = self.configured

    @property
    def budget(self) -> int:
        """Return the current budget, in tokens."""
        return self.at_most(self.tokens)

    def at_most(self, tokens: int) -> int:
        """Return the budget capped at `tokens`, but never too small for a sequence that the configured one holds."""
        return max(min(tokens, self.tokens), min(self.least, self.configured), 1)

    def next_pass(self, agreed: Limits, least: int) -> int:
        """Lower the budget by the ranks' limits, and return the tokens that the coming pass may use.

        That is less than the budget while no reading comes close to it. `least` is the pass's longest sequence.
        """
        self.least = max(self.least, least)
        if agreed.measured < self.tokens:
            self.tokens = math.floor(MARGIN * agreed.measured)
        return self.at_most(agreed.foreseen)
