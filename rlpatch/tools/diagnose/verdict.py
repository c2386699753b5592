"""Run every detector, and work out what each finding costs."""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rlpatch.tools.diagnose.detectors import (
    creep,
    died,
    diverged,
    generation_bound,
    length_collapse,
    length_growth,
    lost_progress,
    memory_growth,
    memory_spike,
    no_gradient,
    outlier,
    pauses,
    periodic_stall,
    rollout_mismatch,
    shares,
    slow_log_probs,
    straggler,
    untimed,
)
from rlpatch.tools.diagnose.finding import SPOIL_THE_RUN, Doubt, Finding
from rlpatch.tools.diagnose.potential import could_save
from rlpatch.tools.diagnose.table import Steps, median

MOST_STEPS_LISTED = 200
DETECTORS: tuple[Callable[[Steps], Iterable[Finding | Doubt]], ...] = tuple(
    module.detect
    for module in (
        creep,
        periodic_stall,
        straggler,
        memory_growth,
        memory_spike,
        untimed,
        outlier,
        length_growth,
        length_collapse,
        slow_log_probs,
    )
)
WITH_FEW_STEPS = tuple(
    module.detect for module in (died, lost_progress, diverged, no_gradient, rollout_mismatch, shares, generation_bound)
)


@dataclass(frozen=True)
class Diagnosis:
    """A run's steps, with all that the detectors found in them or could not decide."""

    steps: Steps
    findings: list[Finding]  # the most urgent first
    doubts: list[Doubt]

    @property
    def verdict(self) -> str:
        """Return `faults`, `cannot_tell` or `healthy`."""
        if any(finding.fault for finding in self.findings):
            return "faults"
        return "cannot_tell" if self.doubts else "healthy"

    def as_dict(self) -> dict[str, Any]:
        """Return what `rlpatch diagnose --json` prints."""
        steps = self.steps
        summary = {
            "source": steps.source,
            "format": steps.format,
            "verdict": self.verdict,
            "timed_steps": steps.timed,
            "median_step_s": median(steps.seconds),
            "first_step": int(steps.number[0]) if len(steps) else None,
            "last_step": int(steps.number[-1]) if len(steps) else None,
            "run_s": steps.run_s,
            "gpus": steps.gpus,
            "restarts": steps.restarts,
            "unused_lines": steps.unused_lines,
            "breakdown": steps.breakdown,
            "findings": [self._with_cost(finding) for finding in self.findings],
            "cannot_tell": [asdict(doubt) for doubt in self.doubts],
            "notes": steps.notes,
        }
        with np.errstate(all="ignore"):
            summary["could_save"] = could_save(steps, self.findings) if steps.run_s else None
        plain: dict[str, Any] = _json_ready(summary)
        return plain

    def _with_cost(self, finding: Finding) -> dict[str, Any]:
        """Return a finding's fields, with its lost time also as a share of the run and in GPU-hours."""
        fields = {name: value for name, value in asdict(finding).items() if value not in (None, ())}
        if finding.at:
            fields["at"] = finding.at[:MOST_STEPS_LISTED]
        lost, gpus = fields.pop("lost_s", None), self.steps.gpus
        if finding.cause is None:
            del fields["likely"]
        elif finding.likely:
            fields["message"] += f" Likely cause: {finding.cause}."
        share = finding.share
        if share is None and lost is not None and self.steps.run_s:
            share = min(lost / self.steps.run_s, 1)
        gpu_hours = None if lost is None or gpus is None else lost * gpus / 3600
        return fields | {"cost": {"seconds": lost, "share": share, "gpu_hours": gpu_hours}}


def diagnose(steps: Steps) -> Diagnosis:
    """Run the detectors on a table of steps. Those that judge speed need a timed step after warm-up."""
    detectors = (*DETECTORS, *WITH_FEW_STEPS) if steps.steady.any() else WITH_FEW_STEPS
    with np.errstate(all="ignore"):  # NaN stands for what was not logged
        results = [result for detect in detectors for result in detect(steps)]
        results += pauses.detect(steps, [result for result in results if isinstance(result, Finding)])
    if not steps.steady.any():
        results.append(Doubt("speed", "no step after warm-up has a time" if steps.timed else "no step has a time"))
    findings = [result for result in results if isinstance(result, Finding)]
    findings = [finding for finding in findings if not _part_of_a_stall(finding, findings)]
    findings.sort(key=_urgency)
    return Diagnosis(steps, findings, list(dict.fromkeys(result for result in results if isinstance(result, Doubt))))


def _urgency(finding: Finding) -> tuple[bool, bool, bool, float]:
    """Return a key that sorts a crash first, then faults that spoil the learning, other faults, and notes."""
    spoils_the_run = finding.fault and finding.kind in SPOIL_THE_RUN
    return finding.kind != "crash", not finding.fault, not spoils_the_run, -(finding.lost_s or 0)


def _part_of_a_stall(finding: Finding, findings: list[Finding]) -> bool:
    """Return whether this finding is an outlier whose steps a periodic stall already explains."""
    stall = next((other for other in findings if other.kind == "periodic_stall"), None)
    return stall is not None and finding.kind == "outlier" and set(finding.at) <= set(stall.at)


def _json_ready(value: Any) -> Any:
    """Replace numpy's types with Python's and NaN with None, and round floats to nine digits."""
    if isinstance(value, dict):
        return {key: _json_ready(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_json_ready(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return (float(f"{value:.9g}") if math.isfinite(value) else None) if isinstance(value, float) else value
