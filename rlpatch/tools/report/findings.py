"""A diagnosis in words, for the terminal and the page."""

import textwrap
from typing import Any

from rlpatch.telemetry.rows import printable
from rlpatch.tools.diagnose.finding import duration
from rlpatch.tools.report.terminal import console, plain, table

VERDICTS = {"faults": "red", "cannot_tell": "yellow", "healthy": "green"}
MOST_PARTS = 8
COULD_SAVE = ("rlpatch would save", "of the run", "because")
Plain = dict[str, Any]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def verdict_text(diagnosis: Plain) -> str:
    if any(finding["kind"] == "crash" for finding in diagnosis["findings"]):
        return "Died"
    faults = sum(finding["fault"] for finding in diagnosis["findings"])
    return {"faults": counted(faults, "fault"), "cannot_tell": "Cannot tell", "healthy": "Healthy"}[
        diagnosis["verdict"]
    ]


def title(finding: Plain) -> str:
    kind: str = finding["kind"].replace("_", " ").capitalize()
    if finding["kind"] == "straggler":
        return f"{kind}: rank {finding['rank']}, {'likely ' * finding['likely']}{finding['cause']}"
    if finding["kind"] == "crash":
        where = "" if finding["phase"] == "step" else f", in {finding['phase']}"
        return f"{kind}: {finding['cause'].replace('_', ' ')}{where}"
    return {"untimed": "Untimed work", "validation": kind, "reward_time": kind}.get(finding["kind"]) or (
        kind if finding["phase"] == "step" else f"{kind}: {finding['phase']}"
    )


def span(seconds: float) -> str:
    return (
        f"{seconds / 3600:,.1f} h"
        if seconds >= 7200
        else f"{seconds / 60:.0f} min"
        if seconds >= 300
        else duration(seconds)
    )


def cost_text(finding: Plain) -> str:
    cost = finding["cost"]
    if cost["share"] is None:
        return f"The job fails in about {counted(finding['steps_left'], 'step')}" if "steps_left" in finding else ""
    gpu_hours = (
        f", {cost['gpu_hours']:,.{0 if cost['gpu_hours'] >= 100 else 1}f} GPU-hours"
        if (cost["gpu_hours"] or 0) >= 0.05
        else ""
    )
    return f"{cost['share']:.1%} of the run: {span(cost['seconds'])}{gpu_hours}"


def largest_parts(diagnosis: Plain) -> dict[str, float]:
    shares = diagnosis["breakdown"]
    large = {name: share for name, share in list(shares.items())[:MOST_PARTS] if share >= 0.005}
    rest = 1 - sum(large.values())
    return large | {"the rest": rest} if shares and rest >= 0.005 else large


def could_save_rows(found: Plain) -> list[tuple[str, ...]]:
    def shown(each: Plain) -> str:
        ends = dict.fromkeys(f"{each[end] or 0:.0%}" for end in ("low", "high"))
        return "cannot tell" if each["high"] is None else " to ".join(ends)

    faster = " to ".join(dict.fromkeys(f"{each:.2f}" for each in found["step"]["faster"]))
    whole = ("in all", shown(found["step"]), f"{faster} times as fast, without what the log cannot tell")
    return [*((name, shown(each), each["why"]) for name, each in found["patches"].items()), whole]


def remarks(diagnosis: Plain) -> list[str]:
    lines = [
        f"Cannot tell about {doubt['kind'].replace('_', ' ')}: {doubt['reason']}." for doubt in diagnosis["cannot_tell"]
    ]
    if diagnosis["restarts"]:
        lines.append(f"The job restarted {counted(diagnosis['restarts'], 'time')}. Of repeated steps, the later count.")
    if diagnosis["unused_lines"]:
        lines.append(
            f"Could not use {counted(diagnosis['unused_lines'], 'line')}: cut short, damaged or without a time."
        )
    return [*lines, *diagnosis["notes"]]


def show_diagnosis(diagnosis: Plain) -> None:
    out = console()
    width = max(min(out.width, 120), 40) if out.is_terminal else 1 << 20  # whole lines, for grep
    facts = [diagnosis["format"], counted(diagnosis["timed_steps"], "timed step")]
    facts += [f"median {duration(diagnosis['median_step_s'])}"] if diagnosis["median_step_s"] else []
    facts += [counted(diagnosis["gpus"], "GPU")] if diagnosis["gpus"] else []
    out.print(plain(f"{diagnosis['source']}: {', '.join(facts)}"), soft_wrap=True)
    if parts := largest_parts(diagnosis):
        shares = ", ".join(f"{name} {share:.0%}" for name, share in parts.items())
        out.print(plain(f"Time: {shares}, of {span(diagnosis['run_s'])}"), soft_wrap=True)
    out.print(plain(f"Verdict: {verdict_text(diagnosis).lower()}", f"bold {VERDICTS[diagnosis['verdict']]}"))
    for finding in diagnosis["findings"]:
        heading = f"{'FAULT' if finding['fault'] else 'note'}  {title(finding)}"
        out.print()
        out.print(plain(heading, "bold red" if finding["fault"] else "bold"), soft_wrap=True)
        for label, text in (("evidence", finding["message"]), ("cost", cost_text(finding)), ("fix", finding["fix"])):
            for index, line in enumerate(textwrap.wrap(printable(text), width - 12, break_on_hyphens=False)):
                out.print(plain(f"  {'' if index else label:9}", "dim"), plain(line), soft_wrap=True)
    if diagnosis["could_save"]:
        out.print()
        out.print(table("Estimated from the log", COULD_SAVE, could_save_rows(diagnosis["could_save"])))
    if lines := remarks(diagnosis):
        out.print()
        for line in lines:
            out.print(plain(line), soft_wrap=True)
