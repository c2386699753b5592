"""Turn the modelled savings into ranges of speed-up, for the passes and for the whole step."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from rlpatch.tools.forecast.decoding import Replica, generation_seconds
from rlpatch.tools.forecast.inputs import Logged, Training
from rlpatch.tools.forecast.passes import BEST, LIKELY, WORST, saved_seconds

Range = tuple[float, float]  # times as fast
Cases = tuple[float, float, float]  # the worst, the likely and the best
WIDEST = 1.29  # a range's top over its bottom
UNMODELLED = 0.03  # of the passes' time, either way: rlpatch's own work, and the patches that have no model


@dataclass(frozen=True)
class Forecast:
    """What the patches would save of a logged step."""

    logged: Logged
    saved: tuple[Counter[str], ...]  # seconds by patch, in each of `Cases`

    @classmethod
    def of(cls, training: Training, logged: Logged) -> "Forecast":
        """Return the forecast for a launch and its log."""
        return cls(logged, tuple(saved_seconds(training, logged, case) for case in (WORST, LIKELY, BEST)))

    @property
    def _passes(self) -> Cases:
        """Return the passes' speed-up in each case. The ends are drawn in as `_narrowed` does."""
        margin, seconds = 0 if self.logged.is_patched else UNMODELLED, self.logged.passes_s
        worst, likely, best = (seconds / max(seconds - saved.total(), 1e-3 * seconds) for saved in self.saved)
        low, high = _narrowed((worst * (1 - margin), likely, best * (1 + margin)))
        return low, likely, high

    @property
    def passes(self) -> Range:
        """Return the speed-up of the log-prob passes and the update together."""
        return self._passes[::2]

    def step_cases(self, generation_saved_s: Cases = (0, 0, 0)) -> Cases:
        """Return the whole step's speed-up in each case, if generation also gets shorter by these seconds."""
        logged = self.logged
        passes_s = 0 if logged.waits_for_samples else logged.passes_s
        worst, likely, best = (
            logged.step_s / (logged.step_s - passes_s * (1 - 1 / speedup) - saved_s)
            for speedup, saved_s in zip(self._passes, generation_saved_s, strict=True)
        )
        return worst, likely, best

    def step(self, generation_saved_s: Cases = (0, 0, 0)) -> Range:
        """Return the range of `step_cases`."""
        return _narrowed(self.step_cases(generation_saved_s))


def _narrowed(cases: Cases) -> Range:
    """Return the range from the worst case to the best, as far as it lies near the likely one.

    Every guess would have to be off in the same direction to reach an end that is further out.
    """
    worst, likely, best = cases
    return max(min(worst, likely), likely / math.sqrt(WIDEST)), min(max(best, likely), likely * math.sqrt(WIDEST))


def generation_saved_s(before: Replica, after: Replica, logged: Logged) -> Cases:
    """Return the seconds of generation that other engine settings would save.

    Where the log is slower than the model, the worst case leaves the difference as it is, and the best case scales it.
    """
    if before.eager_layer_s:  # a quicker host than the fitted one has less to gain from graphs
        host = min(logged.generation_s / generation_seconds(before, logged), 1)
        before, after = (replace(replica, eager_layer_s=host * replica.eager_layer_s) for replica in (before, after))
    before_s, after_s = generation_seconds(before, logged), generation_seconds(after, logged)
    share = max(1 - after_s / before_s, 0)
    least, most = share * min(before_s, logged.generation_s), share * logged.generation_s
    return 0.8 * least, (least + most) / 2, min(1.1 * most, 0.95 * logged.generation_s)
