"""Print the result of `rlpatch tune`: the answer, the overrides, and then each trial."""

import shlex
from typing import Any

from rlpatch.tools.diagnose.generation import bounds_of
from rlpatch.tools.report.terminal import console, plain, table

COLUMNS = ("trial", "seconds", "decode steps", "mismatch", "settings")
LEGEND = (
    "Seconds are those of generation and the weight sync in one step. Decode steps are those of the busiest replica. "
    "The mismatch is the trainer's own mean gap between its probabilities and the engine's."
)


def show_tuning(result: dict[str, Any]) -> None:
    """Print what `Search.result` returned."""
    out, bounds = console(), bounds_of(result["generation"])
    if result["best"]:
        answer = (
            f"Generation is {result['speedup']:.2f} times as fast (at least {result['speedup_at_least']:.2f}) with "
            f"other settings, which makes a step about {result['step_speedup']:.2f} times as fast."
        )
        advice = f"Add to the trainer's arguments: {shlex.join(result['best'])}"
    else:
        answer, advice = "No setting that was tried is faster than yours, beyond the noise.", "Change nothing."
    out.print(plain(answer, "bold"), soft_wrap=True)
    out.print(plain(advice), soft_wrap=True, end="\n\n")
    if bounds:
        out.print(plain(f"With your own settings: {bounds[0].evidence}"), soft_wrap=True, end="\n\n")

    trials = list(enumerate(result["trials"], 1))
    out.print(table("Trials", COLUMNS, (_row(number, trial) for number, trial in trials)))
    remarks = [f"Trial {number} was rejected: {trial['rejected']}." for number, trial in trials if trial["rejected"]]
    remarks += [f"Not tried: {lever}, since {reason}." for lever, reason in result["not_tried"].items()]
    for line in (*remarks, LEGEND):
        out.print(plain(line), soft_wrap=True)


def _row(number: int, trial: dict[str, Any]) -> list[object]:
    formats = {"seconds": ".4g", "decode_steps": ",.0f", "mismatch": ".2g"}
    figures = ["" if trial[name] is None else format(trial[name], form) for name, form in formats.items()]
    names = (override.partition("=") for override in trial["overrides"])
    return [number, *figures, " ".join(f"{key.rpartition('.')[2]}={value}" for key, _, value in names) or "your own"]
