"""Publish each step's figures as Ray's own metrics, which Ray exports to Prometheus."""

import functools
from typing import TYPE_CHECKING

from rlpatch.telemetry.run import Run, Step

if TYPE_CHECKING:
    from ray.util.metrics import Gauge

_GAUGES = {
    "step": ("The last step that ended", ()),
    "step_seconds": ("Its time", ()),
    "phase_seconds": ("Its phases, as the mean and the most over ranks", ("phase", "stat")),
    "rank_work_seconds": ("A rank's working time in it", ("role", "rank")),
    "rank_wait_seconds": ("A rank's waiting time in it", ("role", "rank")),
    "rank_tokens": ("The tokens that a rank trained on in it", ("role", "rank")),
    "rank_memory_bytes": ("A rank's memory in it", ("role", "rank", "kind")),
}
MEMORY = ("host", "device_peak")


class Gauges:
    """One run's gauges. They are created at the first step, so that importing this module imports no Ray."""

    def __init__(self, run_name: str) -> None:
        self._run_name = run_name

    @functools.cached_property
    def _gauges(self) -> dict[str, "Gauge"]:
        from ray.util.metrics import Gauge

        return {
            name: Gauge(f"rlpatch_{name}", description, ("run", *tags)).set_default_tags({"run": self._run_name})
            for name, (description, tags) in _GAUGES.items()
        }

    def publish(self, run: Run, step: Step, summary: dict[str, float]) -> None:
        """Set the gauges to this step's times, and to each rank's work, tokens and memory."""
        gauges = self._gauges
        gauges["step"].set(step.number)
        gauges["step_seconds"].set(step.seconds)
        for name, seconds in summary.items():
            phase, timed, stat = name.removeprefix("rlpatch/").rpartition("_s/")
            if timed and stat in ("mean", "max"):
                gauges["phase_seconds"].set(seconds, {"phase": phase, "stat": stat})
        for name, usage in step.usage.items():
            process = run.processes[name]
            if process.position:
                tags = {"role": process.role, "rank": str(process.rank)}
                gauges["rank_work_seconds"].set(usage.work_s, tags)
                gauges["rank_wait_seconds"].set(usage.wait_s, tags)
                gauges["rank_tokens"].set(usage.counts.get("tokens", 0), tags)
                for kind in usage.memory.keys() & MEMORY:
                    gauges["rank_memory_bytes"].set(usage.memory[kind], tags | {"kind": kind})
