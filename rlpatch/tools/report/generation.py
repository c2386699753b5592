"""Print what the rollout engine did, for `rlpatch status`."""

from typing import Any

from rlpatch.tools.diagnose.finding import span
from rlpatch.tools.report.terminal import console, narrowed, plain, table

MOST_REPLICAS = 16  # the busiest are shown
COLUMNS = {
    "decode steps": "{decode_steps:,.0f}",
    "running, mean": "{running_mean:,.1f}",
    "running, most": "{running_max:,.0f}",
    "waiting, mean": "{waiting_mean:,.1f}",
    "cache, most": "{cache_max:.0%}",
    "preemptions": "{preemptions:,.0f}",
    "idle seconds": "{idle_s:,.2f}",
    "accepted drafts": "{accepted:,.0f} of {drafted:,.0f}",
}


def generation_text(generation: dict[str, Any]) -> str:
    """Return a sentence on how long generation takes in a step, and what bound it."""
    figures, bounds = generation["per_step"], generation["bounds"]
    text = f"Generation takes {span(figures['seconds'])} and {figures['decode_steps']:,.0f} decode steps in a step"
    if not bounds:
        return f"{text}. No queue, tail or idle replica holds it back."
    return f"{text}, bound by {' and '.join(bound['title'] for bound in bounds)}."


def show_replicas(generation: dict[str, Any] | None) -> None:
    """Print each replica's mean figures for a step, if an engine has reported."""
    if generation:
        replicas = sorted(generation["replicas"], key=lambda replica: replica["idle_s"])[:MOST_REPLICAS]
        rows = (
            [f"{replica['host']} {replica['pid']}", *(cell.format_map(replica) for cell in COLUMNS.values())]
            for replica in replicas
        )
        title = "Rollout replicas, per step (running and waiting count samples; drafts count tokens)"
        console().print(narrowed(table(title, ("host and pid", *COLUMNS), rows, numbers=True)))
        if hidden := len(generation["replicas"]) - len(replicas):
            console().print(plain(f"--json also has the {hidden:,} replicas that are idle for longer."))
