"""Estimate how many groups have equal rewards, and so zero advantage, from the reward figures that a trainer logs."""

import numpy as np

from rlpatch.tools.diagnose.table import Column, Steps, median

ROUNDING = 6e-4  # older logs have three decimals
MOST_SAMPLES = 1024


def samples_per_prompt(steps: Steps) -> int | None:
    """Return the size of a group, from the config or else from the largest advantage.

    In GRPO that is (n - 1) / sqrt(n), which the only right or only wrong sample of n gets.
    """
    if configured := steps.setting("n") or steps.setting("n_samples_per_prompt"):
        return int(min(configured, MOST_SAMPLES))
    if (largest := _largest_advantages(steps)) is None:
        return None
    counts = np.arange(2, MOST_SAMPLES)
    fitting = counts[abs((counts - 1) / counts**0.5 - np.nanmax(largest)) < 2 * ROUNDING]
    return int(fitting[0]) if len(fitting) else None


def _largest_advantages(steps: Steps) -> Column | None:
    extremes = [abs(steps.signed[name]) for name in ("advantage_max", "advantage_min") if name in steps.signed]
    return np.fmax.reduce(extremes) if extremes else None


def min_zero_advantage_share(steps: Steps) -> Column | None:
    """Return a lower bound on each step's share of zero-advantage samples, or None unless rewards have two values.

    The bound is met if all prompts are equally hard. Prompts that differ only raise the share.
    """
    count, mean = samples_per_prompt(steps), steps.learning.get("reward")
    if mean is None or steps.settings.get("adv_estimator", "grpo") not in ("grpo", "rloo", "grpo_vectorized"):
        return None
    if (solved := steps.figures.get("pass_at_n")) is not None:
        if np.any((mean < 0) | (mean > solved + ROUNDING)):  # the rewards are not 0 or 1
            return None
        all_wrong = np.clip(1 - solved, 0, 1)
        all_right = (mean / np.fmax(solved, 1e-9)) ** (count or np.inf) * solved
        return all_wrong + all_right
    if not (count and count > 1 and {"score_min", "score_max"} <= steps.signed.keys()):
        return None
    lows, highs = steps.signed["score_min"], steps.signed["score_max"]
    low, high = float(np.nanmin(lows)), float(np.nanmax(highs))
    extremes = np.concatenate([lows[~np.isnan(lows)], highs[~np.isnan(highs)]])
    if (low, high) not in ((0, 1), (-1, 1), (0, 0), (1, 1)) or not np.isin(extremes, (low, high)).all():
        return None
    right = np.clip((mean - low) / (high - low or 1), 0, 1)
    return right**count + (1 - right) ** count if low == high or _has_two_values(steps, right, count) else None


def _has_two_values(steps: Steps, right: Column, count: int) -> bool:
    """Return whether the rewards seem to have two values.

    If so, a whole number of samples is right in each step, and GRPO's advantages take only a few values.
    """
    checks = []
    if (prompts := steps.setting("train_batch_size")) and (samples := prompts * count) * ROUNDING < 0.4:
        checks.append(np.nanmean(abs(right * samples - np.round(right * samples)) <= samples * ROUNDING) > 0.95)
    if (largest := _largest_advantages(steps)) is not None and median(largest) > 1:
        right_in_group = np.arange(1, count)
        possible = np.append(np.sqrt((count - right_in_group) * (count - 1) / (right_in_group * count)), 0)
        checks.append(np.mean(abs(largest[:, None] - possible).min(axis=1) < 2 * ROUNDING) > 0.9)
    return all(checks) and bool(checks or prompts is None or count == 2)
