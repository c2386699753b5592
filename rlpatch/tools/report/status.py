"""What `rlpatch status` says about a run, as plain data."""

from collections import Counter, defaultdict
from dataclasses import asdict
from typing import Any

from rlpatch.telemetry import savings
from rlpatch.telemetry.generation.figures import mean_figures, replica_figures, step_figures
from rlpatch.telemetry.run import Process, Run, Usage
from rlpatch.tools.diagnose.generation import bounds_of


def status_of(run: Run) -> dict[str, Any]:
    """Return what `rlpatch status --json` prints, but for the path. docs/record.md describes the keys."""
    reporting = {name: process for name, process in run.processes.items() if process.position or process.total.seconds}
    in_order = sorted(reporting.items(), key=lambda item: (not item[1].position, item[1].role, item[1].rank))
    return {
        "run": run.header.get("run"),
        "packages": run.header.get("packages", {}),
        "steps": len(run.steps),
        "last_step": run.steps[-1].number if run.steps else None,
        "damaged_lines": run.damaged_lines,
        "unknown_rows": run.unknown_rows,
        "dropped_rows": sum(process.dropped for process in run.processes.values()),
        "patches": {name: outcome.as_dict() | _states(run, name) for name, outcome in run.patches().items()},
        "verify": savings.verdict_of(run.events),
        "saved": savings.Ledger(run.processes, run.steps).priced(),
        "generation": _generation(run),
        "ranks": [_rank(process, run.per_step(name)) for name, process in in_order],
    }


def _generation(run: Run) -> dict[str, Any] | None:
    """Return the rollout engine's mean figures for a step, in all and by replica, and what bound it."""
    per_step = mean_figures(step_figures(step.events) for step in run.steps)
    if not per_step:
        return None
    by_replica = defaultdict(list)
    for step in run.steps:
        for replica, figures in replica_figures(step.events).items():
            by_replica[replica].append(figures)
    replicas = []
    for replica, of_steps in by_replica.items():
        process = run.processes.get(replica.rpartition("/")[0], Process())
        replicas.append({"host": process.host, "pid": process.pid, **mean_figures(of_steps)})
    return {"per_step": per_step, "bounds": list(map(asdict, bounds_of(per_step))), "replicas": replicas}


def _states(run: Run, patch: str) -> dict[str, object]:
    """Count the processes in which the patch is in each state."""
    states = (process.patches[patch].state.value for process in run.processes.values() if patch in process.patches)
    return {"processes": dict(Counter(states))}


def _rank(process: Process, per_step: Usage) -> dict[str, Any]:
    return {
        "role": process.role,
        "rank": process.rank,
        "host": process.host,
        "pid": process.pid,
        **process.position,
        **_figures(process.total),
        "memory": process.total.memory,
        "per_step": _figures(per_step),
        "patches": {name: outcome.as_dict() for name, outcome in process.patches.items()},
    }


def _figures(usage: Usage) -> dict[str, Any]:
    return {"phases": usage.seconds, "wait": usage.wait, "work_s": usage.work_s, "wait_s": usage.wait_s, **usage.counts}
