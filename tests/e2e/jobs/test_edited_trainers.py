"""Whole jobs on a copy of the trainer that has been edited. `verify` is off, so the other guards must hold alone."""

import json

import pytest

from tests.e2e.jobs import matrix
from tests.e2e.jobs.edits import EDITS
from tests.integration.workers.test_changed_trainer import fork_trainer
from tests.support import NEWEST, TRAINER

pytestmark = pytest.mark.skipif(not NEWEST, reason="the edits are written for the newest release of each trainer")
IN_CI = "a language-model term on every token"


def shortcuts_taken(patches):
    """Return the names of the shortcuts that the patches' reasons say were taken."""
    acting = {name: outcome["reason"] for name, outcome in patches.items() if outcome["state"] == "applied"}
    taken = {
        "backward": "leaves out the backward pass" in acting.get("skip", ""),
        "old log-probs": "old log-prob pass" in acting.get("skip", ""),
        "head": "prefix" in acting and "the head ran on every token" not in acting["prefix"],
    }
    return {name for name in taken if taken[name]} | (acting.keys() & {"balance", "pack", "prefix"})


@pytest.mark.parametrize("headroom", [pytest.param(1.02, marks=pytest.mark.slow), 4])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == IN_CI else pytest.mark.slow) for name in EDITS]
)
def test_it_learns_and_logs_what_stock_does_and_loses_only_the_shortcuts_that_it_must(shell, name, headroom):
    edit, (_, module, *launch) = EDITS[name], matrix.PLAIN_LAUNCH
    root = fork_trainer(shell) if edit.lines else None
    for lines in edit.lines:
        lines.add_to(root)
    program = shell.write("main.py", edit.main).name if edit.main else f"-m {module}"
    settings = (*launch, *matrix.on_ranks(2), *matrix.RECOMPUTES, *edit.settings)
    shell.write("train.sh", f"python3 {program} {' '.join(settings)}\n")

    options = ("--json", "--steps=3", f"--headroom={headroom}")
    done = shell.rlpatch("rehearse", "train.sh", *options, status=None, timeout=900, RLPATCH_VERIFY="0")

    result = json.loads(done.stdout)
    patches = result["patches"]
    reasons = "\n".join(f"{name}: {patches[name]['reason']}" for name in patches.keys() & {"skip", "prefix", "pack"})
    print(f"{TRAINER}, {name}: gap {result['gap']}\n{reasons}")
    assert result["verdict"] == "equal", (result["error"], result["gap"], result["metrics"])
    assert [name for name, outcome in patches.items() if outcome["state"] == "failed"] == []
    assert result["peak_bytes"]["patched"] <= max(1.01, 0.9 * headroom) * result["peak_bytes"]["stock"]
    assert shortcuts_taken(patches) == edit.keeps, reasons
    assert edit.names in reasons
