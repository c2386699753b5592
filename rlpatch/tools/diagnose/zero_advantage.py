"""How many groups have equal rewards, from the few figures about rewards that a trainer logs."""

import numpy as np

from rlpatch.tools.diagnose.table import Column, Steps, median

ROUNDING = 6e-4  # older logs have three decimals
MOST_SAMPLES = 1024


def samples_per_prompt(steps: Steps) -> int | None:
    """As configured. Or else from GRPO's largest advantage, which a lone right or wrong sample of n gets."""
    if given := steps.setting("n") or steps.setting("n_samples_per_prompt"):
        return int(min(given, MOST_SAMPLES))
    if (largest := _largest_advantages(steps)) is None:
        return None
    counts = np.arange(2, MOST_SAMPLES)
    fitting = counts[abs((counts - 1) / counts**0.5 - np.nanmax(largest)) < 2 * ROUNDING]
    return int(fitting[0]) if len(fitting) else None


def _largest_advantages(steps: Steps) -> Column | None:
    extremes = [abs(steps.signed[name]) for name in ("advantage_max", "advantage_min") if name in steps.signed]
    return np.fmax.reduce(extremes) if extremes else None


def least_dead(steps: Steps) -> Column | None:
    """For each step, if rewards have two values. Prompts that differ in difficulty make it only larger."""
    count, mean = samples_per_prompt(steps), steps.learning.get("reward")
    if mean is None or steps.settings.get("adv_estimator", "grpo") not in ("grpo", "rloo", "grpo_vectorized"):
        return None
    if (solved := steps.figures.get("pass_at_n")) is not None:
        is_binary = np.all(~(mean < 0) & ~(mean > solved + ROUNDING))
        return (
            np.clip(1 - solved, 0, 1) + (mean / np.fmax(solved, 1e-9)) ** (count or np.inf) * solved
            if is_binary
            else None
        )
    if not (count and count > 1 and {"score_min", "score_max"} <= steps.signed.keys()):
        return None
    lows, highs = steps.signed["score_min"], steps.signed["score_max"]
    low, high = float(np.nanmin(lows)), float(np.nanmax(highs))
    if (low, high) not in ((0, 1), (-1, 1), (0, 0), (1, 1)) or not np.isin(
        [*lows[lows == lows], *highs[highs == highs]], (low, high)
    ).all():
        return None
    right = np.clip((mean - low) / (high - low or 1), 0, 1)
    return right**count + (1 - right) ** count if low == high or _has_two_values(steps, right, count) else None


def _has_two_values(steps: Steps, right: Column, count: int) -> bool:
    """Then a whole number of rows is right, and GRPO's advantages take only a few values."""
    signs = []
    if (prompts := steps.setting("train_batch_size")) and (rows := prompts * count) * ROUNDING < 0.4:
        signs.append(np.nanmean(abs(right * rows - np.round(right * rows)) <= rows * ROUNDING) > 0.95)
    if (largest := _largest_advantages(steps)) is not None and median(largest) > 1:
        few = np.arange(1, count)
        possible = np.append(np.sqrt((count - few) * (count - 1) / (few * count)), 0)
        signs.append(np.mean(abs(largest[:, None] - possible).min(axis=1) < 2 * ROUNDING) > 0.9)
    return all(signs) and bool(signs or prompts is None or count == 2)
