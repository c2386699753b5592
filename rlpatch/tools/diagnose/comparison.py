"""Compare two runs: the time that the second saved, and what each learned."""

from typing import Any

import numpy as np

from rlpatch.tools.diagnose.distributions import student_quantile
from rlpatch.tools.diagnose.table import Column, Steps

FEWEST_STEPS, LAST_STEPS = 8, 10
CONFIDENCE = 0.95
LEARNING = ("reward", "loss", "grad_norm", "entropy")


def compare(first: Steps, second: Steps) -> dict[str, Any]:
    """Return the time that the second run saved, its change in tokens, and both runs' last rewards and losses.

    Steps are paired by number, since responses grow as a run learns.
    """
    numbers, *common_rows = np.intersect1d(first.number, second.number, return_indices=True)
    pair = list(zip((first, second), common_rows, strict=True))
    is_steady = first.steady[common_rows[0]] & second.steady[common_rows[1]]
    result: dict[str, Any] = {"steps": int(is_steady.sum()), "saved": None, "declined": None}
    if result["steps"] < FEWEST_STEPS:
        needs = f"that needs {FEWEST_STEPS} timed steps after warm-up in both runs"
        result["declined"] = f"{needs}, and they have {result['steps']} in common"
    else:
        before, after = (steps.busy[rows][is_steady] for steps, rows in pair)
        result["saved"] = _saved(before, after, first.stride, second.gpus)
    loads = [steps.load[rows][is_steady] for steps, rows in pair if steps.load is not None]
    same_unit = first.figures.keys() & {"tokens"} == second.figures.keys() & {"tokens"}
    is_known = np.isfinite(sum(loads)) if len(loads) == 2 and same_unit else np.zeros(0, bool)
    result["token_change"] = float(loads[1][is_known].sum() / loads[0][is_known].sum() - 1) if is_known.any() else None
    result["learning"] = {
        name: [_mean(steps.learning[name][rows][-LAST_STEPS:]) for steps, rows in pair]
        for name in LEARNING
        if len(numbers) and name in first.learning and name in second.learning
    }
    return result


def _saved(first: Column, second: Column, stride: int, gpus: int | None) -> dict[str, float | None]:
    """Return the time saved over these paired steps, with its confidence interval."""
    gains = first - second
    count, centred = len(gains), gains - gains.mean()
    # Autocorrelated steps count as fewer independent ones. The second line corrects the bias of a short series.
    rho = centred[1:] @ centred[:-1] / (centred @ centred or 1)
    rho = float(np.clip(rho + (1 + 4 * rho) / count, 0, 0.95))
    independent = max(count * (1 - rho) / (1 + rho), 2)
    margin = (
        student_quantile((1 + CONFIDENCE) / 2, independent - 1) * gains.std(ddof=1) / independent**0.5 * count * stride
    )
    seconds = float(gains.sum()) * stride
    return {
        "seconds": seconds,
        "low_s": seconds - float(margin),
        "high_s": seconds + float(margin),
        "share": float(gains.sum() / first.sum()),
        "gpu_hours": gpus and seconds * gpus / 3600,
    }


def _mean(values: Column) -> float | None:
    """Return the mean of the logged values, or None if any was logged as NaN or infinite."""
    logged = values[~np.isnan(values)]
    return float(logged.mean()) if len(logged) and np.isfinite(logged).all() else None
