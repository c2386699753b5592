"""Steps that slow down because responses get longer. That is learning, not a fault."""

from collections.abc import Iterator

import numpy as np

from rlpatch.tools.diagnose.finding import Finding, duration
from rlpatch.tools.diagnose.lengths import lengths_of
from rlpatch.tools.diagnose.table import Steps, median

LEAST_GROWTH = 1.3


def detect(steps: Steps) -> Iterator[Finding]:
    """Yield a note if responses end at least 30% longer than they began."""
    lengths = lengths_of(steps, most_parts=10)
    if lengths is None or lengths.levels[-1] < LEAST_GROWTH * lengths.levels[:2].max():
        return
    first, last = float(lengths.levels[0]), float(lengths.levels[-1])
    message = f"{lengths.name} grows from {first:,.0f} to {last:,.0f} tokens ({last / first:.1f}x)."
    busy = np.where(steps.steady, steps.busy, np.nan)
    before, after = median(busy[lengths.parts[0]]), median(busy[lengths.parts[-1]])
    lost = None
    if after > before:
        message += f" With it a step goes from {duration(before)} to {duration(after)}."
        lost = max(float(np.nansum(busy - before)), 0) * steps.stride
    fix = "None is needed. To bound it, lower the response length limit or add a length penalty."
    evidence = {"first": first, "last": last}
    yield Finding(
        "length_growth",
        fault=False,
        phase="step",
        message=message,
        fix=fix,
        evidence=evidence,
        lost_s=lost,
        cause="longer responses",
        likely=False,
    )
