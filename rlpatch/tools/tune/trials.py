"""One short run of the job with some settings changed, and what it measured."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rlpatch.telemetry.generation.figures import Figures, mean_figures

Changes = Mapping[str, object]  # values by the trainer's keys
# A mean over a batch's tokens repeats to a few percent. The floor is for fp32, where the gap is only rounding.
MISMATCH_FACTOR, MISMATCH_FLOOR = 1.2, 1e-5


@dataclass(frozen=True)
class Trial:
    """The result of one run. Its `steps` and `setup` are as `rlpatch.bootstrap.trial` reports them."""

    changes: Changes
    wall_s: float
    steps: Sequence[Mapping[str, Any]] = ()
    setup: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None

    @property
    def step_seconds(self) -> dict[int, float]:
        """Return the time of generation and the weight sync by step, without the first, which warms up.

        The engine's own clock is used where there is one, since verl looks for finished samples only every 2 s. A step
        whose figures came too late is then left out: the trainer's clock is slower, and the two must not be compared.
        """
        timed = dict(enumerate(self.steps[1:]))
        if not self._uses_engine_clock:
            return {index: step["rollout_s"] + step["weight_sync_s"] for index, step in timed.items()}
        return {
            index: step["generation"]["seconds"] + step["weight_sync_s"]
            for index, step in timed.items()
            if step["generation"]
        }

    @property
    def _uses_engine_clock(self) -> bool:
        return any(step["generation"] for step in self.steps[1:])

    @property
    def seconds(self) -> float:
        """Return the mean of `step_seconds`, which is infinite if the trial died."""
        return math.inf if self.error else fmean(self.step_seconds.values())

    @property
    def whole_step_s(self) -> float:
        """Return the mean time of the same steps, with their training."""
        return fmean(step["step_s"] for step in self.steps[1:])

    @property
    def generation(self) -> Figures:
        """Return the engine's mean figures for those steps, or nothing if it gave none."""
        return mean_figures(step["generation"] for step in self.steps[1:])

    @property
    def mismatch(self) -> float | None:
        """Return the mean gap between the engine's and the trainer's probabilities, if the trainer logs it."""
        gaps = [step["mismatch"] for step in self.steps if step["mismatch"] is not None]
        return fmean(gaps) if gaps else None

    def rejection(self, baseline: "Trial") -> str | None:
        """Return why these settings must not be used, or None."""
        if self.error:
            return self.error
        if self._uses_engine_clock != baseline._uses_engine_clock:
            return "only one of this trial and the first has the engine's statistics, so their times cannot be compared"
        if baseline.mismatch is None or not self.changes:
            return None
        if self.mismatch is None:
            return "the trainer logged no mismatch with these settings"
        if not self.mismatch <= MISMATCH_FACTOR * baseline.mismatch + MISMATCH_FLOOR:
            return f"it raises the mismatch with the trainer from {baseline.mismatch:.2g} to {self.mismatch:.2g}"
        return None
