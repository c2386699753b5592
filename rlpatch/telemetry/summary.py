"""One step across all ranks, as the metrics that join the trainer's log."""

from collections import defaultdict

from rlpatch.telemetry.run import Run, Step

GIB = 1 << 30


def summarise(run: Run, step: Step) -> dict[str, float]:
    samples: dict[str, list[float]] = defaultdict(list)
    busiest = (0.0, 0)
    for name, usage in step.usage.items():
        process = run.processes[name]
        if process.role == "driver":  # the trainer logs its own timers already
            figures = {f"{timer}_s": seconds for timer, seconds in usage.timers.items() if timer != "gc"}
        else:
            figures = {f"{phase}_s": seconds for phase, seconds in usage.seconds.items()} | usage.counts
            figures |= {f"{kind}_gib": size / GIB for kind, size in usage.memory.items()}
            if usage.phases:
                figures |= {"work_s": usage.work_s, "wait_s": usage.wait_s}
            if "backward" in usage.phases:
                busiest = max(busiest, (usage.work_s, process.rank))
        for figure, value in figures.items():
            samples[figure].append(value)
    summary = {"rlpatch/step": float(step.number)}
    if busiest[0]:
        summary["rlpatch/busiest_rank"] = float(busiest[1])
    for figure, values in sorted(samples.items()):
        summary[f"rlpatch/{figure}/mean"] = sum(values) / len(values)
        summary[f"rlpatch/{figure}/max"] = float(max(values))
    return summary
