"""Compare the journals of the two runs, and give the verdict."""

import math
from collections import defaultdict
from typing import Any

from rlpatch.core.outcome import Outcome, most_telling
from rlpatch.patches.backports import per_token_loss
from rlpatch.tools.rehearsal import metrics
from rlpatch.tools.rehearsal.launch.reading import Command
from rlpatch.tools.rehearsal.launch.runs import Attempt

TOLERANCE = {False: 1e-5, True: 5e-2}  # by whether the model is in bf16
ONLY_ROUNDING = 1e-7  # of the run's largest gradient: what a KL term leaves in a step with only zero advantages
LOST_HOOKS = "Only parameters whose gradient hooks stock has lost differ. `autograd_leak` keeps those hooks."
NO_TOKEN_COUNT = (
    "`backports` corrects its gradient under `calculate_per_token_loss`. That hides any other difference, so rehearse "
    "again with RLPATCH_BACKPORTS=0 to check the other patches."
)


def result_of(command: Command, runs: list[Attempt]) -> dict[str, Any]:
    """Return the contents of `result.json`, given the stock run and, if that trained, the patched run."""
    stock, last = runs[0], runs[-1]
    left_out = [*command.left_out, *(entry["what"] for run in runs for entry in run.reported("left_out"))]
    result: dict[str, Any] = {
        "verdict": "stock_fails" if stock.error else "patched_fails",
        "error": last.error,
        "gap": None,
        "metrics": {},
        "corrects": None,
        "resume": None,
        "engine": None,
        "tolerance": TOLERANCE[stock.plan.bf16],
        "changed": {entry["key"]: [entry["old"], entry["new"]] for entry in stock.reported("changed")},
        "patches": patches_in(last),
        "shape": next(iter(stock.reported("shape")), {}).get("shape"),
        "peak_bytes": {run.plan.own.name: run.peak_bytes for run in runs},
        "verify_peak_bytes": max((entry["trial_peak"] for entry in last.reported("gradients")), default=0) or None,
        "device_bytes": last.plan.device_bytes,
        "flops": {run.plan.own.name: _flops(run) for run in runs},
        "seconds": {run.plan.own.name: round(run.seconds, 1) for run in runs},
        "training_seconds": {run.plan.own.name: _training_seconds(run) for run in runs},
        "log": str(last.log),
    }
    if not last.error:
        result |= _comparison(stock, last)
        if differing := _differing_metrics(stock, last):
            result["metrics"] = differing
            if result["verdict"] == "equal":
                result["verdict"] = "differs"
        if result["verdict"] == "differs" and result["gap"] is not None and _has_corrected_gradient(last):
            result["corrects"] = NO_TOKEN_COUNT
        if not stock.reported("batch"):
            left_out.append("This training loop's batches could not be replayed. Each run drew its own.")
    return result | {"left_out": list(dict.fromkeys(left_out))}


def _comparison(stock: Attempt, patched: Attempt) -> dict[str, Any]:
    """Return the verdict on the gradients, and the gap.

    The gap is the largest difference in an optimizer step, divided by that step's largest gradient on any rank.
    """
    taken = [sorted((entry["step"], entry["rank"]) for entry in run.reported("gradients")) for run in (stock, patched)]
    if taken[0] != taken[1]:
        return {"verdict": "differs", "error": "the two runs took different numbers of optimizer steps"}
    steps = defaultdict(list)
    for entry in patched.reported("gradients"):
        steps[entry["step"]].append(entry)
    largest = {step: max(entry["largest"] for entry in entries) for step, entries in steps.items()}
    if not all(map(math.isfinite, largest.values())) or not any(largest.values()):
        error = "Its gradients are not finite, or all zero, so nothing was compared. More --steps may help."
        return {"verdict": "stock_fails", "error": error}
    largest_of_run = max(largest.values())
    scales = {step: size if size > ONLY_ROUNDING * largest_of_run else largest_of_run for step, size in largest.items()}
    scaled = [(entry, scales[step]) for step, entries in steps.items() for entry in entries]
    gap, parameter = max((entry["difference"] / scale, entry["parameter"]) for entry, scale in scaled)
    unexplained, tolerance = max(entry["unexplained"] / scale for entry, scale in scaled), TOLERANCE[stock.plan.bf16]
    return {
        "verdict": "equal" if gap <= tolerance else "differs",
        "corrects": LOST_HOOKS if unexplained <= tolerance < gap else None,
        "gap": gap if math.isfinite(gap) else None,
        "parameter": parameter,
        "optimizer_steps": len({step.partition("-")[2] for step in steps}),
    }


def _has_corrected_gradient(patched: Attempt) -> bool:
    """Return whether `backports` gave Megatron a token count in any process. Only the last pipeline stage does."""
    outcomes = (entry["outcomes"].get("backports", {}) for entry in patched.reported("patches"))
    return any(per_token_loss.DONE in outcome.get("reason", "") for outcome in outcomes)


def _differing_metrics(stock: Attempt, patched: Attempt) -> metrics.Differences:
    """Return each metric's values at the first step at which they differ. JSON has no NaN, so that is None."""
    by_step: dict[str, tuple[dict[str, float], dict[str, float]]] = defaultdict(lambda: ({}, {}))
    for side, run in enumerate((stock, patched)):
        for entry in run.reported("metrics"):
            by_step[entry["step"]][side].update(entry["values"])
    differing: metrics.Differences = {}
    for logged in by_step.values():
        differing = metrics.differences(*logged, TOLERANCE[stock.plan.bf16]) | differing
    return {
        name: [value if value is None or math.isfinite(value) else None for value in differing[name]]
        for name in sorted(differing)
    }


def patches_in(run: Attempt) -> dict[str, dict[str, object]]:
    """Return each patch's most informative final outcome among the run's processes."""
    by_name = defaultdict(list)
    for outcomes in {entry["process"]: entry["outcomes"] for entry in run.reported("patches")}.values():
        for name, outcome in outcomes.items():
            by_name[name].append(Outcome.from_dict(outcome))
    return {name: most_telling(outcomes).as_dict() for name, outcomes in by_name.items()}


def _training_seconds(run: Attempt) -> list[float]:
    """Return each step's time in the log-prob passes and the update, by the trainer's own timers."""
    return [round(entry["seconds"], 3) for entry in run.reported("metrics") if entry["seconds"]]


def _flops(run: Attempt) -> list[float]:
    """Return each step's floating-point operations in Megatron's passes, on all ranks. Empty if nothing is counted."""
    steps, total = [], 0.0
    for entry in run.reported("pass", "metrics") if run.plan.counts_memory else ():
        total += entry.get("flops", 0)
        if entry.get("seconds") and total:
            steps.append(total)
            total = 0.0
    return steps
