"""A run that goes on at full speed and learns nothing, since its gradient or all its advantages are zero."""

from collections.abc import Iterator

import numpy as np

from rlpatch.tools.diagnose.finding import Finding
from rlpatch.tools.diagnose.table import Column, Indices, Mask, Steps, median
from rlpatch.tools.diagnose.zero_advantage import largest_advantages

FEWEST_STEPS = 5
BY_CHANCE = 1e-3  # a small batch has such steps now and then
NEARLY_ALL = 0.9  # of the steps
TINY_NORM = 2e-3  # some logs have only three decimals, so a norm near this may be printed as 0
AT_THE_LIMIT = 0.95  # of the responses
LOWEST_LIMIT = 16  # tokens. Shorter responses of one length have more likely stopped at once
FIXES = {
    "responses that are cut off at the length limit": (
        "Raise `data.max_response_length` (SkyRL: `max_generate_length`), and check the chat template and stop tokens."
    ),
    "rewards that are equal within every group": (
        "Run the reward function by hand on a few rollouts. If it is right, the prompts are too hard or too easy."
    ),
    "a loss that does not reach the weights": "Check the loss mask, the clip range and that no weights are frozen.",
}
CUT_OFF, EQUAL_REWARDS, NO_PATH = FIXES


def detect(steps: Steps) -> Iterator[Finding]:
    """Yield a finding if nearly all steps have no gradient, or more of the last ones than chance explains."""
    norm, signal = steps.figure("grad_norm"), _signal(steps)
    # A loss that needs no advantages, such as distillation, shows as a gradient that nothing else explains.
    is_empty = (signal == 0) & (steps.has_regularizer | ~(norm > TINY_NORM))
    if not median(norm[norm > 0]) < TINY_NORM:
        is_empty |= norm == 0
    known = np.flatnonzero(~np.isnan(norm) | ~np.isnan(signal))
    rows = _lasting(known, is_empty[known])
    if len(rows) < FEWEST_STEPS:
        return
    first, cause = int(steps.number[rows[0]]), _cause(steps, rows, signal)
    what = "The gradient norm is 0" if median(norm[rows]) == 0 else "Every advantage is 0"
    message = f"{what} in {len(rows):,} steps from step {first:,} on, so the job learns nothing from its rewards."
    yield Finding(
        "no_gradient",
        fault=True,
        phase="step",
        message=message,
        fix=FIXES[cause] if cause else " ".join((FIXES[EQUAL_REWARDS], FIXES[NO_PATH])),
        evidence={"step": first, "steps": len(rows)},
        lost_s=float(np.nansum(steps.whole[rows])) * steps.stride if steps.timed else None,
        cause=cause,
        at=[first],
    )


def _signal(steps: Steps) -> Column:
    """Return a figure that is 0 in the steps in which every advantage is 0.

    It is NaN where nothing was logged, and infinite where only the scores were, and those differ.
    """
    if (largest := largest_advantages(steps)) is not None:
        return largest
    if "advantage_size" in steps.figures:
        return steps.figures["advantage_size"]
    all_zero = (steps.figure("pass_at_n") == 0) & (steps.figure("reward") == 0)
    all_equal = all_zero | (steps.figure("score_min") == steps.figure("score_max"))
    has_scores = np.isfinite(steps.figure("pass_at_n")) | np.isfinite(steps.figure("score_max"))
    return np.where(has_scores & (not steps.has_kl_reward), np.where(all_equal, 0, np.inf), np.nan)


def _lasting(rows: Indices, is_empty: Mask) -> Indices:
    """Return the rows without a gradient, if they are nearly all rows or an improbably long stretch at the end."""
    if not is_empty.any() or is_empty.mean() >= NEARLY_ALL:
        return rows[is_empty]
    start = np.flatnonzero(~is_empty)[-1] + 1
    return rows[start:] if is_empty[:start].mean() ** (len(rows) - start) < BY_CHANCE else rows[:0]


def _cause(steps: Steps, rows: Indices, signal: Column) -> str | None:
    if median(signal[rows]) > 0:
        return NO_PATH
    shortest, longest = (median(steps.figure(f"{end}_response")[rows]) for end in ("shortest", "longest"))
    if median(steps.figure("at_length_limit")[rows]) >= AT_THE_LIMIT or shortest == longest >= LOWEST_LIMIT:
        return CUT_OFF
    return EQUAL_REWARDS if median(signal[rows]) == 0 else None
