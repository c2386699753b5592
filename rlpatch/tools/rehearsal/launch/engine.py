"""Compare the real rollout engine's probabilities with the trainer's, after each weight sync."""

import math
from dataclasses import replace
from typing import Any

from rlpatch.tools.rehearsal.launch import host, runs
from rlpatch.tools.rehearsal.launch.reading import Command

TOLERANCE = {False: 1e-4, True: 0.1}  # by whether the model is in bf16
# The trainers' own largest difference in a batch: verl's of probabilities, and SkyRL's of log-probs, which is larger.
METRICS = ("training/rollout_probs_diff_max", "policy/rollout_train_logprobs_abs_diff_max")


def check_engine(server: host.Host, command: Command, stock: runs.Attempt, progress: runs.Progress) -> dict[str, Any]:
    """Return the `engine` entry of `result.json`.

    The patched run trains on stock's batches, which say nothing of its own engine. So it runs once more, on its own.
    """
    alone = runs.run(server, command, replace(stock.plan, patched=True, is_alone=True), progress)
    patched, tolerance = gaps_in(alone), TOLERANCE[stock.plan.bf16]
    if alone.error:
        verdict = "fails"
    elif not patched:
        verdict = "not_run"
    else:
        verdict = "equal" if all(gap is not None and gap <= tolerance for gap in patched) else "differs"
    gaps = {"stock": gaps_in(stock), "patched": patched}
    return {
        "name": stock.plan.engine,
        "verdict": verdict,
        "error": alone.error,
        "gaps": gaps,
        "tolerance": tolerance,
        "log": str(alone.log),
    }


def gaps_in(run: runs.Attempt) -> list[float | None]:
    """Return each step's largest difference, or None where it is not finite."""
    logged = (entry["values"] for entry in run.reported("metrics"))
    gaps = (values[name] for values in logged for name in METRICS if name in values)
    return [gap if math.isfinite(gap) else None for gap in gaps]
