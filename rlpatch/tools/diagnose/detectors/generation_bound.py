"""What held the rollout engine back, in a run whose record or log has the engine's own figures."""

from collections.abc import Iterator

import numpy as np

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.finding import Finding
from rlpatch.tools.diagnose.generation import bounds_of
from rlpatch.tools.diagnose.table import Steps


def detect(steps: Steps) -> Iterator[Finding]:
    """Yield a note for each bound. Its time is not all lost, since the engine works while samples wait."""
    figures = steps.generation
    for bound in bounds_of(figures) if steps.run_s else ():
        seconds = bound.share * float(np.nansum(steps.figure("generation/seconds"))) * steps.stride
        yield Finding(
            "generation_bound",
            fault=False,
            phase=steps.first_of(phases.ROLLOUT) or "step",
            message=bound.evidence,
            fix=bound.fix,
            evidence=figures | {"bound": bound.cause},
            lost_s=seconds,
            cause=bound.title,
            likely=False,
        )
