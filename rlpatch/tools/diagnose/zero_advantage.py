"""Estimate how many groups have equal rewards, and so zero advantage, from the reward figures that a trainer logs."""

import numpy as np

from rlpatch.tools.diagnose.table import Column, Steps, median
from rlpatch.tools.forecast.inputs import BY_GROUP

ROUNDING = 6e-4  # older logs have three decimals
MOST_SAMPLES = 1024
# Prompts differ in difficulty as a beta distribution whose two parameters add up to this. All three are assumed.
CONCENTRATIONS = (4.0, 1.0, 0.3)


def samples_per_prompt(steps: Steps) -> int | None:
    """Return the size of a group, from the config or else from the largest advantage.

    In GRPO that is (n - 1) / sqrt(n), which the only right or only wrong sample of n gets.
    """
    if configured := steps.setting("n") or steps.setting("n_samples_per_prompt"):
        return int(min(configured, MOST_SAMPLES))
    if (largest := largest_advantages(steps)) is None:
        return None
    counts = np.arange(2, MOST_SAMPLES)
    fitting = counts[abs((counts - 1) / counts**0.5 - np.nanmax(largest)) < 2 * ROUNDING]
    return int(fitting[0]) if len(fitting) else None


def largest_advantages(steps: Steps) -> Column | None:
    """Return each step's largest advantage in size, or None if the extremes were not logged."""
    extremes = [abs(steps.signed[name]) for name in ("advantage_max", "advantage_min") if name in steps.signed]
    return np.fmax.reduce(extremes) if extremes else None


def all_wrong_share(steps: Steps) -> Column | None:
    """Return each step's share of groups in which no reward is positive, from SkyRL's pass@k.

    Return None if it was not logged, or if such a group has advantages anyway.
    """
    solved = steps.figures.get("pass_at_n")
    return np.clip(1 - solved, 0, 1) if solved is not None and _equal_scores_cancel(steps) else None


def _equal_scores_cancel(steps: Steps) -> bool:
    """Return whether a group of equal scores gets zero advantage."""
    return steps.settings.get("adv_estimator", "grpo") in BY_GROUP and not steps.has_kl_reward


def _share_by_pass_rate(steps: Steps, all_wrong: Column, count: int | None) -> Column | None:
    """Return the share of groups that are all wrong or all right, or None if wrong answers may differ in reward."""
    mean, positive = steps.figure("reward"), steps.figure("positive_reward")
    if "reward" not in steps.learning:
        return None
    if np.any((mean < 0) | (positive > mean + ROUNDING)):
        if not median(abs(2 * positive - 1 - mean)) < 2 * ROUNDING:  # the rewards are not -1 or 1
            return None
        mean = positive
    solved = 1 - all_wrong
    if np.any(mean > solved + ROUNDING):  # the rewards are above 1, or are given before the last token
        return None
    return all_wrong + np.minimum(mean / np.fmax(solved, 1e-9), 1) ** (count or np.inf) * solved


def min_zero_advantage_share(steps: Steps) -> Column | None:
    """Return a lower bound on each step's share of zero-advantage samples, or None if the rewards give none.

    The bound is met if all prompts are equally hard. Prompts that differ only raise the share.
    """
    count = samples_per_prompt(steps)
    if (all_wrong := all_wrong_share(steps)) is not None:
        return _share_by_pass_rate(steps, all_wrong, count)
    right = _right_share(steps, count, if_unsure=False)
    return None if right is None or count is None else right**count + (1 - right) ** count


def zero_advantage_shares(steps: Steps, count: int | None) -> tuple[Column, Column, Column] | None:
    """Return a low, a likely and a high guess at each step's share of zero-advantage samples, or None."""
    if (all_wrong := all_wrong_share(steps)) is not None:
        least = _share_by_pass_rate(steps, all_wrong, count)
        if least is None or not count:
            return all_wrong, all_wrong, all_wrong
        # The groups that are all wrong tell how much the prompts differ, and so how many are all right.
        right = (np.maximum(least - all_wrong, 0) / np.fmax(1 - all_wrong, 1e-9)) ** (1 / count) * (1 - all_wrong)
        fitted = min(
            np.geomspace(0.05, 50, 31).tolist(),
            key=lambda tried: abs(np.nanmean(_all_of(1 - right, count, tried) - all_wrong)),
        )
        likely, most = (np.clip(all_wrong + _all_of(right, count, c), least, 1) for c in (fitted, fitted / 2))
        return least, likely, most
    if (share := _right_share(steps, count, if_unsure=True)) is None or not count:
        return None
    low, likely, high = (_all_of(share, count, c) + _all_of(1 - share, count, c) for c in CONCENTRATIONS)
    return low, likely, high


def _all_of(mean: Column, count: int, concentration: float) -> Column:
    """Return the share of the groups in which all samples have an outcome that a share `mean` of samples has."""
    earlier = np.arange(count)
    shares: Column = np.prod((concentration * mean[:, None] + earlier) / (concentration + earlier), axis=1)
    return shares


def _right_share(steps: Steps, count: int | None, *, if_unsure: bool) -> Column | None:
    """Return each step's share of right answers, or None unless rewards have two values and equal ones cancel.

    `if_unsure` says whether extremes of 0 and 1 are enough, where the log allows no check of the values between.
    """
    mean = steps.learning.get("reward")
    if mean is None or not _equal_scores_cancel(steps):
        return None
    if not (count and count > 1 and {"score_min", "score_max"} <= steps.signed.keys()):
        return None
    lows, highs = steps.signed["score_min"], steps.signed["score_max"]
    low, high = float(np.nanmin(lows)), float(np.nanmax(highs))
    extremes = np.concatenate([lows[~np.isnan(lows)], highs[~np.isnan(highs)]])
    if (low, high) not in ((0, 1), (-1, 1), (0, 0), (1, 1)) or not np.isin(extremes, (low, high)).all():
        return None
    right = np.clip((mean - low) / (high - low or 1), 0, 1)
    return right if low == high or _has_two_values(steps, right, count, if_unsure) else None


def _has_two_values(steps: Steps, right: Column, count: int, if_unsure: bool) -> bool:
    """Return whether the rewards seem to have two values.

    If so, a whole number of samples is right in each step, and GRPO's advantages take only a few values.
    """
    checks = []
    if (prompts := steps.setting("train_batch_size")) and (samples := prompts * count) * ROUNDING < 0.4:
        checks.append(np.nanmean(abs(right * samples - np.round(right * samples)) <= samples * ROUNDING) > 0.95)
    if (largest := largest_advantages(steps)) is not None and median(largest) > 1:
        right_in_group = np.arange(1, count)
        possible = np.append(np.sqrt((count - right_in_group) * (count - 1) / (right_in_group * count)), 0)
        checks.append(np.mean(abs(largest[:, None] - possible).min(axis=1) < 2 * ROUNDING) > 0.9)
    return all(checks) and bool(checks or if_unsure or prompts is None or count == 2)
