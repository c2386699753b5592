"""Summarise one step across all ranks, as the metrics that join the trainer's log."""

from collections import defaultdict

from rlpatch.telemetry import savings
from rlpatch.telemetry.generation.figures import METRIC_PREFIX, step_figures
from rlpatch.telemetry.run import Run, Step

GIB = 1 << 30
RATIOS = {  # each metric's numerator, and the counts that add up to its denominator
    "skipped/rows": ("skipped_rows", ("rows",)),
    "skipped/tokens": ("skipped_tokens", ("tokens", "skipped_tokens")),
    "shared/tokens": ("shared_tokens", ("tokens",)),
    **{
        metric.removeprefix("rlpatch/"): (f"{load}_most", (f"{load}_mean",))
        for training, work in ((True, savings.TRAINING_WORK), (False, savings.LOG_PROB_WORK))
        for metric, load in zip(savings.IMBALANCE[work], savings.LOADS[training], strict=True)
    },
}


def summarise(run: Run, step: Step) -> dict[str, float]:
    """Return the step's `rlpatch/*` metrics, which docs/timing.md lists."""
    readings: dict[str, list[float]] = defaultdict(list)
    busiest = (0.0, 0)
    for name, usage in step.usage.items():
        process = run.processes[name]
        if process.role == "driver":  # the trainer logs its own timers already
            figures = {f"{timer}_s": seconds for timer, seconds in usage.timers.items() if timer != "gc"}
        else:
            figures = {f"{phase}_s": seconds for phase, seconds in usage.seconds.items()}
            figures |= {name: count for name, count in usage.counts.items() if not name.endswith(savings.UNIT)}
            figures |= {f"{kind}_gib": size / GIB for kind, size in usage.memory.items()}
            if usage.phases:
                figures |= {"work_s": usage.work_s, "wait_s": usage.wait_s}
            if "backward" in usage.phases:
                busiest = max(busiest, (usage.work_s, process.rank))
        for figure, value in figures.items():
            readings[figure].append(value)
    summary = {"rlpatch/step": float(step.number)}
    if busiest[0]:
        summary["rlpatch/busiest_rank"] = float(busiest[1])
    for figure, values in sorted(readings.items()):
        if not figure.endswith(("_most", "_mean")):
            summary[f"rlpatch/{figure}/mean"] = sum(values) / len(values)
            summary[f"rlpatch/{figure}/max"] = float(max(values))
    for name, (numerator, terms) in RATIOS.items():
        denominator = sum(sum(readings.get(term, ())) for term in terms)
        if numerator in readings and denominator:
            summary[f"rlpatch/{name}"] = sum(readings[numerator]) / denominator
    for name, saved in savings.Ledger(run.processes, [step]).priced().items():
        summary |= {f"rlpatch/saved_s/{name}": saved["seconds"], f"rlpatch/saved_gpu_hours/{name}": saved["gpu_hours"]}
    return summary | {METRIC_PREFIX + name: float(value) for name, value in step_figures(step.events).items()}
