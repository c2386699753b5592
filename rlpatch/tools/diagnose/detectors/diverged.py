"""A run whose loss or gradient stops being a number, or whose gradient blows up. Its speed no longer matters."""

from collections.abc import Iterator

import numpy as np

from rlpatch.tools.diagnose.finding import Finding
from rlpatch.tools.diagnose.table import Steps, median

NAMES = {"loss": "The loss", "grad_norm": "The gradient norm", "entropy": "The entropy"}
BLOWN_UP, FOR_STEPS = 100, 5  # times the earlier median
FIX = (
    "Resume from a checkpoint before that step, with a lower learning rate or a KL loss. "
    "`rlpatch verify -- COMMAND` tells whether a patch changes the gradient."
)


def detect(steps: Steps) -> Iterator[Finding]:
    """Yield the earliest divergence of the loss, gradient norm or entropy. One that lasts is preferred."""
    findings = [finding for name in NAMES if name in steps.learning for finding in _in_one_figure(steps, name)]
    yield from sorted(findings, key=lambda finding: (not finding.fault, finding.at[0]))[:1]


def _in_one_figure(steps: Steps, name: str) -> Iterator[Finding]:
    is_timed = np.isfinite(steps.seconds) if steps.timed else np.ones(len(steps), bool)
    rows = np.flatnonzero(~np.isnan(steps.learning[name]) & is_timed)
    values = steps.learning[name][rows]
    is_bad, how = np.isinf(values), "is NaN or infinite"
    if name == "grad_norm" and not is_bad[-1:].any() and (usual := median(values[: len(values) // 2])) > 0:
        is_large = values > BLOWN_UP * usual
        if len(values) > 2 * FOR_STEPS and is_large[-FOR_STEPS:].all():
            is_bad, how = is_large, f"is over {BLOWN_UP} times its earlier {usual:.3g}"
    if is_bad[-1:].any():
        start = rows[np.flatnonzero(~is_bad)[-1] + 1] if not is_bad.all() else rows[0]
        first, lost_s = int(steps.number[start]), float(np.nansum(steps.seconds[start:])) * steps.stride
        message = f"{NAMES[name]} {how} from step {first:,} to the end."
        evidence = {"figure": name, "step": first}
        yield Finding(
            "diverged",
            fault=True,
            phase="step",
            message=message,
            fix=FIX,
            evidence=evidence,
            lost_s=lost_s if steps.timed else None,
            at=[first],
        )
    elif is_bad.any():
        at = steps.number[rows[is_bad]].tolist()
        message = f"{NAMES[name]} {how} in {len(at):,} of the steps, first in step {at[0]:,}, and then recovers."
        fix = "In fp16 such steps are skipped, which is normal. Otherwise read the rollouts of those steps."
        evidence = {"figure": name, "step": at[0]}
        yield Finding("diverged", fault=False, phase="step", message=message, fix=fix, evidence=evidence, at=at)
