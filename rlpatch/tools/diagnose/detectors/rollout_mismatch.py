"""A rollout engine whose probabilities for the tokens that it sampled are not the trainer's."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.finding import Finding
from rlpatch.tools.diagnose.table import Steps, median


@dataclass(frozen=True)
class Measure:
    """One way to measure the gap, with the values from which it is a note and a fault."""

    name: str
    note_from: float
    fault_from: float


# The first that was logged counts. verl's FAQ expects a gap in probability below 0.005, and calls one above 0.01 a
# precision issue. The other limits are estimates of the same gap.
MEASURES = {
    "probability_gap": Measure("mean gap in probability", 0.01, 0.03),
    "log_prob_gap": Measure("mean gap in log-probability", 0.05, 0.1),
    "rollout_kl": Measure("KL divergence", 0.01, 0.05),
    "mini_batch_log_prob_gap": Measure("mean gap in log-probability during the update", 0.1, 0.2),
}
LAST_STEPS = 3
STALE_TIMES = 3  # the limits, where samples come from older weights by design
FROM_THE_START = (
    "Check that the engine and the trainer load the same model, with the same dtype, quantization, temperature and "
    "`top_p`, and that the weight sync covers every parameter. For a MoE, try router replay."
)
LATER = (
    "The engine may have stopped getting the trainer's weights: check the weight sync, and any resume near that step. "
    "If the gap grew slowly, turn on importance sampling (verl's `rollout_correction`)."
)


def detect(steps: Steps) -> Iterator[Finding]:
    """Yield a finding if the gap is large in most steps, or in all of the last three."""
    figure = next((name for name in MEASURES if np.isfinite(steps.figure(name)).any()), None)
    if figure is None:
        return
    measure, times = MEASURES[figure], STALE_TIMES if _has_stale_samples(steps) else 1
    rows = np.flatnonzero(np.isfinite(steps.figure(figure)))
    gaps, limit = steps.figure(figure)[rows], times * measure.note_from
    lasting = max(float(np.quantile(gaps, 0.5, method="lower")), float(gaps[-LAST_STEPS:].min()))
    if lasting <= limit:
        return
    large = rows[gaps > limit]
    first, correlation = int(steps.number[large[0]]), median(steps.figure("rollout_correlation")[large])
    message = (
        f"The rollout engine and the trainer disagree on the sampled tokens: their {measure.name} is {lasting:.3g}. "
        f"It is above {limit:g} in {len(large):,} of {len(rows):,} steps, first in step {first:,}."
    )
    if np.isfinite(correlation):
        message += f" Their correlation is {correlation:.2f}."
    yield Finding(
        "rollout_mismatch",
        fault=lasting >= times * measure.fault_from,
        phase="step",
        message=message,
        fix=FROM_THE_START if large[0] == rows[0] else LATER,
        evidence={"figure": figure, "gap": lasting, "limit": limit, "correlation": correlation, "step": first},
        at=[first],
    )


def _has_stale_samples(steps: Steps) -> bool:
    """Return whether the trainer learns from samples that earlier weights generated."""
    is_async = steps.is_async or "async" in steps.settings.get("trainer_mode", "")
    return is_async or bool(steps.phases.keys() & phases.WAITS) or median(steps.figure("staleness")) > 0
