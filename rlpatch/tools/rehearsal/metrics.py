"""Compare what two runs of a job have logged."""

import math
import re
from collections.abc import Mapping
from typing import Any

# Times, rates, queues and memory differ between any two runs, and rlpatch's own metrics are in only one.
NOT_COMPARABLE = re.compile(
    r"^(rlpatch|timing[a-z_]*|system|ray|vllm)/"
    r"|(?<![a-z])(time|seconds|latency|duration|throughput|mfu|t?flops|mem|memory|idle|utilization)(?![a-z])"
    r"|(?<![a-z])(per_s(ec(ond)?)?|qsize)(?![a-z])"
)
TRAINING_TIMERS = (
    *(f"timing_s/{name}" for name in ("old_log_prob", "ref", "update_actor")),  # verl
    *(f"timing/{name}" for name in ("fwd_logprobs_values_reward", "train_critic_and_policy")),  # SkyRL
)
LEAST_RELATIVE = 1e-4  # a metric is often a small difference of sums in fp32
Differences = dict[str, list[float | None]]


def comparable(logged: Mapping[str, Any]) -> dict[str, float]:
    """Return the logged scalars that two runs on the same batch should agree on."""
    scalars = ((str(name), value) for name, value in logged.items() if _is_scalar(value))
    return {name: float(value) for name, value in scalars if not NOT_COMPARABLE.search(name.lower())}


def training_seconds(logged: Mapping[str, Any]) -> float:
    """Return the seconds that a step's metrics give for the log-prob passes and the update, or 0 if they give none."""
    return sum(float(logged.get(name, 0)) for name in TRAINING_TIMERS)


def differences(stock: Mapping[str, float], patched: Mapping[str, float], tolerance: float) -> Differences:
    """Return both values of each metric that rounding cannot account for. None stands for a missing one."""
    pairs = {name: (stock.get(name), patched.get(name)) for name in {**stock, **patched}}
    return {
        name: list(pair)
        for name, pair in pairs.items()
        if not (_agree(*pair, tolerance) or _is_rounded_deviation(name, *pair))
    }


def _is_rounded_deviation(name: str, stock: float | None, patched: float | None) -> bool:
    """verl takes a deviation as the root of E[x²] - E[x]². For weights near 1, one rounding step of that gives 3e-4."""
    return name.endswith("_std") and stock is not None and patched is not None and abs(stock**2 - patched**2) < 5e-7


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float) or (getattr(value, "ndim", None) == 0 and not isinstance(value, str))


def _agree(stock: float | None, patched: float | None, tolerance: float) -> bool:
    if stock is None or patched is None:
        return False
    if math.isnan(stock):  # as the mean of no samples is
        return math.isnan(patched)
    return math.isclose(stock, patched, rel_tol=max(tolerance, LEAST_RELATIVE), abs_tol=tolerance)
