"""Put a diagnosis into words, for the terminal and the report's page. It comes as `Diagnosis.as_dict` returns it."""

import textwrap
from typing import Any

from rich.console import Console

from rlpatch.telemetry.rows import printable
from rlpatch.tools.diagnose.detectors.died import QUOTE_INTRO
from rlpatch.tools.diagnose.finding import duration, span
from rlpatch.tools.report.terminal import console, plain

VERDICT_COLOURS = {"faults": "red", "cannot_tell": "yellow", "healthy": "green"}
MOST_PARTS = 8
LEAST_SHARE = 0.005  # of the run; less would print as 0%
COULD_SAVE = ("rlpatch would save", "of the run's time", "because")
TITLES = {
    "untimed": "Untimed work",
    "validation": "Validation",
    "reward_time": "Reward time",
    "dead_rows": "Zero-advantage samples",
    "slow_checkpoint": "Slow checkpointing",
    "slow_log_probs": "Slow log-prob pass",
}
QUESTIONS = {
    "creep": "whether steps are getting slower",
    "crash": "whether the job died",
    "periodic_stall": "whether steps stall at intervals",
    "straggler": "whether one rank holds the others up",
    "speed": "how fast the run is",
}
Plain = dict[str, Any]


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 step" or "1,200 steps"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def verdict_text(diagnosis: Plain) -> str:
    """Return the verdict in a word or two: "Died", "Hung", "2 faults", "Cannot tell" or "Healthy"."""
    if crashes := [finding for finding in diagnosis["findings"] if finding["kind"] == "crash"]:
        return "Died" if any("error" in crash["evidence"] for crash in crashes) else "Hung"  # it may still be running
    if diagnosis["verdict"] == "faults":
        return counted(sum(finding["fault"] for finding in diagnosis["findings"]), "fault")
    return "Healthy" if diagnosis["verdict"] == "healthy" else "Cannot tell"


def title(finding: Plain) -> str:
    """Return a finding's heading, such as "Creep: update_actor"."""
    if finding["kind"] in TITLES:
        return TITLES[finding["kind"]]
    kind: str = finding["kind"].replace("_", " ").capitalize()
    if finding["kind"] == "generation_bound":
        return f"Generation is bound by {finding['cause']}"
    if finding["kind"] == "straggler":
        likely = "likely " if finding["likely"] else ""
        return f"{kind}: rank {finding['rank']}, {likely}{finding['cause']}"
    where = "" if finding["phase"] == "step" else finding["phase"]
    if finding["kind"] == "crash":
        cause = finding["cause"].replace("_", " ")
        return f"{kind}: {cause}, in {where}" if where else f"{kind}: {cause}"
    return f"{kind}: {where}" if where else kind


def cost_text(finding: Plain) -> str:
    """Return the time that a finding costs, or the steps left before memory runs out, or else an empty string."""
    cost = finding["cost"]
    if cost["share"] is None:
        return f"The job fails in about {counted(finding['steps_left'], 'step')}" if "steps_left" in finding else ""
    text = f"{cost['share']:.1%} of the run: {span(cost['seconds'])}"
    gpu_hours = cost["gpu_hours"] or 0
    if gpu_hours >= 0.05:
        text += f", {gpu_hours:,.{0 if gpu_hours >= 100 else 1}f} GPU-hours"
    return text


def largest_parts(diagnosis: Plain) -> dict[str, float]:
    """Return the largest shares of the run's time, with the others summed up as "the rest"."""
    shares = diagnosis["breakdown"]
    large = {name: share for name, share in list(shares.items())[:MOST_PARTS] if share >= LEAST_SHARE}
    rest = 1 - sum(large.values())
    return large | {"the rest": rest} if shares and rest >= LEAST_SHARE else large


def could_save_rows(could_save: Plain | None) -> list[tuple[str, str, str]]:
    """Return the name, saving and reason of each patch that may save time, then their sum.

    There are no rows unless the log shows that something would be saved: a range that starts at 0% tells nothing.
    """
    if not could_save or could_save["step"]["low"] < LEAST_SHARE:
        return []
    rows = [
        (name, _saving_text(saving), saving["why"])
        for name, saving in could_save["patches"].items()
        if (saving["high"] or 0) >= LEAST_SHARE
    ]
    faster = _range_text(*(f"{factor:.2f}" for factor in could_save["step"]["faster"]))
    return [*rows, ("in all", _saving_text(could_save["step"]), f"the run would be {faster} times as fast")]


def _saving_text(saving: Plain) -> str:
    if saving["low"] < LEAST_SHARE:
        return f"up to {saving['high']:.0%}"
    return _range_text(f"{saving['low']:.0%}", f"{saving['high']:.0%}")


def _range_text(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def remarks(diagnosis: Plain) -> list[str]:
    """Return a sentence for each undecided question, and for restarts, unusable lines and the reader's notes."""
    lines = [_doubt_text(doubt) for doubt in diagnosis["cannot_tell"]]
    if diagnosis["restarts"]:
        times = counted(diagnosis["restarts"], "time")
        lines.append(f"The job restarted {times}. Where a step ran twice, the later one counts.")
    if diagnosis["unused_lines"]:
        lines.append(
            f"Could not use {counted(diagnosis['unused_lines'], 'line')}: cut short, damaged or without a time."
        )
    return [*lines, *diagnosis["notes"]]


def _doubt_text(doubt: Plain) -> str:
    question = QUESTIONS.get(doubt["kind"], f"about {doubt['kind']}")
    return f"Cannot tell {question}: {doubt['reason']}."


def show_diagnosis(diagnosis: Plain) -> None:
    """Print the verdict and what to do about it, then each finding, then the run's figures."""
    out = console()
    findings, answer = diagnosis["findings"], _answer(diagnosis)
    out.print(plain(f"Verdict: {answer}", f"bold {VERDICT_COLOURS[diagnosis['verdict']]}"), soft_wrap=True)
    worst_fault = findings[0] if diagnosis["verdict"] == "faults" else None
    if worst_fault:
        out.print(plain(f"What to do: {worst_fault['fix']}"), soft_wrap=True)
    for finding in findings:
        out.print()
        _show_finding(out, finding, with_fix=finding is not worst_fault)

    out.print()
    details = [*_figures(diagnosis), *(remark for remark in remarks(diagnosis) if remark != answer)]
    for line in details:
        out.print(plain(line), soft_wrap=True)
    if rows := could_save_rows(diagnosis["could_save"]):
        *patches, (_, saving, faster) = rows
        out.print()
        out.print(plain(f"rlpatch would save an estimated {saving} of the time: {faster}.", "bold"), soft_wrap=True)
        for name, saving, reason in patches:
            out.print(plain(f"  {name:13}  {saving:10}  {reason}"), soft_wrap=True)


def _answer(diagnosis: Plain) -> str:
    """Return the verdict, with the crash, the costliest fault or the first open question behind it."""
    verdict, findings = verdict_text(diagnosis), diagnosis["findings"]
    if diagnosis["verdict"] == "cannot_tell":
        return _doubt_text(diagnosis["cannot_tell"][0])
    if diagnosis["verdict"] == "healthy":
        notes = f", but see the {counted(len(findings), 'note')} below" if findings else ""
        return f"{verdict}. No fault was found in {counted(diagnosis['timed_steps'], 'step')}{notes}."
    worst = findings[0]
    if worst["kind"] == "crash":
        return f"{verdict}. {worst['message'].partition(QUOTE_INTRO)[0]}"
    share = worst["cost"]["share"]
    cost = "" if share is None else f", which costs {share:.1%} of the run's time"
    return f"{verdict}. {title(worst)}{cost}."


def _show_finding(out: Console, finding: Plain, *, with_fix: bool) -> None:
    width = max(min(out.width, 120), 40) if out.is_terminal else 1 << 20  # whole lines, for grep
    if finding["fault"]:
        out.print(plain(f"FAULT  {title(finding)}", "bold red"), soft_wrap=True)
    else:
        out.print(plain(f"note  {title(finding)}", "bold"), soft_wrap=True)
    parts = {"evidence": finding["message"], "cost": cost_text(finding), "fix": finding["fix"] if with_fix else ""}
    for label, text in parts.items():
        for index, line in enumerate(textwrap.wrap(printable(text), width - 12, break_on_hyphens=False)):
            out.print(plain(f"  {'' if index else label:9}", "dim"), plain(line), soft_wrap=True)
    for line in finding.get("listing", ()):
        out.print(plain(f"{'':12}{line}"), soft_wrap=True)


def _figures(diagnosis: Plain) -> list[str]:
    """Return a line on what was read, and one on where the time went if any was logged."""
    read = f"Read {counted(diagnosis['timed_steps'], 'timed step')} from {diagnosis['source']} ({diagnosis['format']})."
    if diagnosis["median_step_s"]:
        gpus = f" on {counted(diagnosis['gpus'], 'GPU')}" if diagnosis["gpus"] else ""
        read += f" The median step takes {duration(diagnosis['median_step_s'])}{gpus}."
    parts = largest_parts(diagnosis)
    if not parts:
        return [read]
    shares = ", ".join(f"{name} {share:.0%}" for name, share in parts.items())
    return [read, f"Time: {span(diagnosis['run_s'])} in all, of which {shares}."]
