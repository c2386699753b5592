"""Two runs side by side: the time that the second saved, and what each learned."""

from typing import Any

import numpy as np
from scipy.special import stdtrit

from rlpatch.tools.diagnose.table import Column, Steps

FEWEST_STEPS, LAST_STEPS = 8, 10
CONFIDENCE = 0.95
LEARNING = ("reward", "loss", "grad_norm", "entropy")


def compare(first: Steps, second: Steps) -> dict[str, Any]:
    """Step by step, since both runs' responses grow as they learn."""
    numbers, *places = np.intersect1d(first.number, second.number, return_indices=True)
    pair = list(zip((first, second), places, strict=True))
    is_steady = first.steady[places[0]] & second.steady[places[1]]
    result: dict[str, Any] = {"steps": int(is_steady.sum()), "saved": None, "declined": None}
    if result["steps"] < FEWEST_STEPS:
        needs = f"that needs {FEWEST_STEPS} timed steps after warm-up in both runs"
        result["declined"] = f"{needs}, and they have {result['steps']} in common"
    else:
        before, after = (steps.busy[own][is_steady] for steps, own in pair)
        result["saved"] = _saved(before, after, first.stride, second.gpus)
    loads = [steps.load[own][is_steady] for steps, own in pair if steps.load is not None]
    are_alike = first.figures.keys() & {"tokens"} == second.figures.keys() & {"tokens"}
    is_known = np.isfinite(sum(loads)) if len(loads) == 2 and are_alike else np.zeros(0, bool)
    result["token_change"] = float(loads[1][is_known].sum() / loads[0][is_known].sum() - 1) if is_known.any() else None
    result["learning"] = {
        name: [_mean(steps.learning[name][own][-LAST_STEPS:]) for steps, own in pair]
        for name in LEARNING
        if len(numbers) and name in first.learning and name in second.learning
    }
    return result


def _saved(first: Column, second: Column, stride: int, gpus: int | None) -> dict[str, float | None]:
    gains = first - second
    count, centred = len(gains), gains - gains.mean()
    # Neighbouring steps are alike, so they count as fewer. A short series understates that by about this much.
    likeness = centred[1:] @ centred[:-1] / (centred @ centred or 1)
    likeness = float(np.clip(likeness + (1 + 4 * likeness) / count, 0, 0.95))
    independent = max(count * (1 - likeness) / (1 + likeness), 2)
    margin = stdtrit(independent - 1, (1 + CONFIDENCE) / 2) * gains.std(ddof=1) / independent**0.5 * count * stride
    seconds = float(gains.sum()) * stride
    return {
        "seconds": seconds,
        "low_s": seconds - float(margin),
        "high_s": seconds + float(margin),
        "share": float(gains.sum() / first.sum()),
        "gpu_hours": gpus and seconds * gpus / 3600,
    }


def _mean(values: Column) -> float | None:
    """None if any was logged as NaN or infinite."""
    logged = values[~np.isnan(values)]
    return float(logged.mean()) if len(logged) and np.isfinite(logged).all() else None
