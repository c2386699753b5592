"""Restart the patched job from its own checkpoint, and compare the next optimizer step with the unbroken run's."""

import math
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.launch import host, runs
from rlpatch.tools.rehearsal.launch.reading import Command

TOLERANCE = 1e-3  # of the size of one update
LATEST = {"verl": "latest_checkpointed_iteration.txt", "skyrl": "latest_ckpt_global_step.txt"}
PREFIX = "global_step_"


def try_resume(
    server: host.Host, command: Command, unbroken: runs.Attempt, progress: runs.Progress
) -> dict[str, Any] | None:
    """Return the `resume` entry of `result.json`, or None if the launch saves no checkpoints."""
    if not (saves := unbroken.reported("saves")):
        return None
    folder, latest = unbroken.plan.own / "checkpoints", LATEST[command.trainer]
    steps = sorted(int(path.name.removeprefix(PREFIX)) for path in folder.glob(f"{PREFIX}*"))
    if steps and not ((folder / latest).exists() and (folder / latest).read_text().strip() == str(steps[-1])):
        return _result("fails", steps[-1], f"its last checkpoint was saved, but {latest} does not name it")
    if len(steps) < 2 or (taken := _optimizer_steps_until(unbroken, steps[-2])) is None:
        return _result("not_run", None, "it saved no checkpoint before its last step. More --steps may help")
    step, plan = steps[-2], replace(unbroken.plan, resumed_steps=taken)
    shutil.copytree(folder / f"{PREFIX}{step}", plan.own / "checkpoints" / f"{PREFIX}{step}", symlinks=True)
    (plan.own / "checkpoints" / latest).write_text(str(step))
    resumed = runs.run(server, command, plan, progress)
    firsts = {f"{optimizer}-{count + 1}" for optimizer, count in taken.items()}
    entries = [entry for entry in resumed.reported("weights") if entry["step"] in firsts]
    if resumed.error or not entries:
        return _result("fails", step, resumed.error or "it took no optimizer step", resumed.log)
    size = math.hypot(*(entry["size"] for entry in entries))
    if not size:
        return _result("not_run", step, "the next update was zero, so there was nothing to compare")
    weights, update = (math.hypot(*(entry[name] for entry in entries)) / size for name in ("weights", "update"))
    if not weights <= TOLERANCE:
        verdict, reason = "differs", "it does not go on from the weights that were saved"
    elif update <= TOLERANCE:
        verdict, reason = "equal", "its weights and its next update are those of the unbroken run"
    elif saves[0]["optimizer"]:
        verdict, reason = "differs", "it has the saved weights, but its next update is not the unbroken run's"
    else:
        verdict, reason = (
            "equal",
            "it has the saved weights. Adam starts afresh, since the launch loads no state for it",
        )
    gaps = {"weights_gap": weights, "update_gap": update}
    return _result(verdict, step, reason, resumed.log) | {name: gap for name, gap in gaps.items() if math.isfinite(gap)}


def _result(verdict: str, step: int | None, reason: str, log: Path | None = None) -> dict[str, Any]:
    unmeasured = dict.fromkeys(("weights_gap", "update_gap"))
    return {"verdict": verdict, "step": step, "reason": reason, "log": log and str(log), **unmeasured}


def _optimizer_steps_until(run: runs.Attempt, step: int) -> dict[str, int] | None:
    """Return each optimizer's number of steps when the trainer logged this step, or None if it never did."""
    taken = Counter[str]()
    for entry in journal.read(run.plan.own / "journal.jsonl", "gradients", "metrics"):
        if entry["kind"] == "gradients":
            optimizer, _, count = entry["step"].partition("-")
            taken[optimizer] = max(taken[optimizer], int(count))
        elif entry["step"] == str(step):
            return dict(taken)
    return None
