"""What the patches saved, from a run's record. docs/savings.md has the method."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from rlpatch.telemetry.run import Event, Process, Step

UNIT = "_us"  # counts are whole numbers
OWN, STOCK_TRAINING = "rlpatch", "stock_training"
MEASURED = (OWN, "verify")
OLD_LOG_PROBS = "rlpatch/skipped/old_log_prob_tokens"
EPOCHS = "rlpatch/epochs"
VERIFIED = ("gap", "noise", "stock_s", "patched_s")


def count_name(name: str) -> str:
    return f"{name}{UNIT}" if name == STOCK_TRAINING else f"saved_{name}{UNIT}"


def gpus(processes: Mapping[str, Process]) -> int:
    """Workers of different roles take turns, usually on the same GPUs."""
    return max(Counter(each.role for each in processes.values() if each.position).values(), default=0)


def of_step(processes: Mapping[str, Process], step: Step) -> dict[str, float]:
    """Seconds by patch. What rlpatch itself cost is negative."""
    by_role: dict[str, list[Any]] = defaultdict(list)
    for name, usage in step.usage.items():
        if processes[name].position:
            by_role[processes[name].role].append(usage)
    saved: dict[str, float] = defaultdict(float)
    for usages in by_role.values():
        for name in {name for each in usages for name in each.counts if name.endswith(UNIT)}:
            seconds = fmean(each.counts.get(name, 0) for each in usages) / 1e6
            saved[name.removeprefix("saved_").removesuffix(UNIT)] += seconds
    if training := saved.pop(STOCK_TRAINING, 0):
        before, after = (step.metrics.get(f"rlpatch/imbalance/{when}", 1) for when in ("before", "after"))
        if before != after > 0:  # the driver dealt the rows before the ranks saw them
            saved["balance"] += training * (before / after - 1)
        forward, backward = (
            sum(each.phases.get(name, 0) for each in step.usage.values()) for name in ("forward", "backward")
        )
        if forward and (share := step.metrics.get(OLD_LOG_PROBS)):
            saved["skip"] += share * training * forward / (forward + backward) / step.metrics.get(EPOCHS, 1)
    for event in (each for each in step.events if each.name == "verify"):
        saved["verify"] -= event.ended - event.began
    return dict(sorted(saved.items()))


def total(steps: Iterable[Mapping[str, float]]) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for name, amount in (pair for step in steps for pair in step.items()):
        seconds[name] += amount
    return dict(sorted(seconds.items(), key=lambda pair: -pair[1]))


def priced(saved: Mapping[str, float], devices: int) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "seconds": each,
            "gpu_hours": each * devices / 3600,
            "basis": "measured" if name in MEASURED else "estimated",
        }
        for name, each in saved.items()
    }


def verdict_of(events: Iterable[Event]) -> dict[str, Any]:
    """The last difference that was found, or else the last comparison."""
    found = [each for each in events if each.name == "verify"]
    shown = max(reversed(found), key=lambda each: each.label.startswith("differs"), default=None)
    verdict, *patches = (shown and shown.label.split()) or ["not_run"]
    return {"verdict": verdict, **{name: shown and shown.figures.get(name) for name in VERIFIED}, "patches": patches}
