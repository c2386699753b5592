"""The first lines of `rlpatch status`: how the run is doing, and what to do about it."""

import shlex
from typing import Any

from rlpatch.core.outcome import Cause
from rlpatch.tools.diagnose.finding import span
from rlpatch.tools.report.findings import counted
from rlpatch.tools.report.gains import saved_text
from rlpatch.tools.report.generation import generation_text
from rlpatch.tools.report.terminal import console, is_idle, plain

Status = dict[str, Any]
VERIFY_VERDICTS = {
    "equal": "verify found the same gradient as stock's",
    "differs": "verify found a DIFFERENCE from stock",
    "cannot_tell": "verify could not tell whether the gradient is stock's",
}


def show_overview(status: Status, median_step_s: float | None) -> None:
    """Print the answer, and then the advice, for a run's `status_of` with its `record`."""
    out = console()
    out.print(plain(_answer(status, median_step_s), "bold"), soft_wrap=True)
    if saving := saved_text(status["saved"], status["steps"]):
        out.print(plain(saving), soft_wrap=True)
    if generation := status["generation"]:
        out.print(plain(generation_text(generation)), soft_wrap=True)
    on_generation = [f"{bound['evidence']} {bound['fix']}" for bound in generation["bounds"]] if generation else []
    out.print("\nWhat to do:")
    for advice in (*_advice_on_patches(status), *on_generation, *_advice_on_run(status)):
        out.print(plain(f"- {advice}"), soft_wrap=True)
    out.print()


def _answer(status: Status, median_step_s: float | None) -> str:
    """Return one line with the run's progress, how many patches are applied, and `verify`'s verdict."""
    if median_step_s is None:
        progress = "No step has ended"
    else:
        progress = f"{counted(status['steps'], 'step')} ended (median {span(median_step_s)})"
    patches = status["patches"]
    if not patches:
        return f"{progress}, and no process has reported its patches."
    applied = sum(outcome["state"] == "applied" and not is_idle(outcome) for outcome in patches.values())
    patching = f"Patches applied: {applied} of {len(patches)}"
    if failed := [name for name, outcome in patches.items() if outcome["state"] == "failed"]:
        patching += f"; FAILED: {', '.join(failed)}"
    return f"{progress}. {patching}. {VERIFY_VERDICTS.get(status['verify']['verdict'], 'verify has not run')}."


def _advice_on_patches(status: Status) -> list[str]:
    """Return what to do about patches that differed or failed, and the settings that would let others act."""
    advice = []
    if at_fault := status["verify"]["patches"]:
        names = ",".join(at_fault)
        advice.append(f"verify turned off {names}. Use `rlpatch run --disable {names}` from now on, and report it.")
    elif status["verify"]["verdict"] == "differs":
        advice.append("Read verify's reason below, and report the difference.")
    for name, outcome in status["patches"].items():
        if outcome["state"] == "failed" and name not in at_fault:
            advice.append(f"{name} failed and turned itself off. Report its reason, with `rlpatch doctor`'s output.")
        elif outcome.get("unless") and outcome.get("cause") in (None, Cause.SETTINGS):  # never suggest forcing it
            advice.append(f"{name} does not act on this job. It would with `{outcome['unless']}`.")
    return advice


def _advice_on_run(status: Status) -> list[str]:
    """Return the commands that answer the next questions: why no step has ended, or where the time goes."""
    record, verify = shlex.quote(status["record"]), status["verify"]
    if not status["steps"]:
        return [
            "If the job has died, `rlpatch diagnose LOG` finds the cause in its log.",
            f"If it is still running, watch its ranks: rlpatch top {record}",
        ]
    advice = []
    if verify["stock_s"] and verify["patched_s"] and verify["patched_s"] > verify["stock_s"]:
        advice.append(
            f"verify timed one batch slower patched ({span(verify['patched_s'])}) than stock "
            f"({span(verify['stock_s'])}). Compare whole runs with `rlpatch report STOCK_LOG RUN`."
        )
    return [*advice, f"To look for slow ranks, stalls and leaks: rlpatch diagnose {record}"]
