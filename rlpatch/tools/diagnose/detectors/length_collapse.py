"""Responses that shrink to a fraction of what they were. Steps get quick, and the policy may have given up."""

from collections.abc import Iterator

import numpy as np

from rlpatch.tools.diagnose.finding import Finding
from rlpatch.tools.diagnose.lengths import lengths_of
from rlpatch.tools.diagnose.table import Steps

COLLAPSED, GONE = 1 / 3, 1 / 10  # of the highest level; a length penalty may well do the first


def detect(steps: Steps) -> Iterator[Finding]:
    """Yield a finding if responses end at a third of their greatest length, or less."""
    lengths = lengths_of(steps, most_parts=100)
    if lengths is None or lengths.levels[-1] > COLLAPSED * lengths.levels.max():
        return
    highest, last = float(lengths.levels.max()), float(lengths.levels[-1])
    last_high = np.flatnonzero(lengths.levels > COLLAPSED * highest)[-1]
    number = int(steps.number[lengths.parts[last_high + 1][0]])
    message = (
        f"{lengths.name} falls from {highest:,.0f} to {last:,.0f} tokens, by about step {number:,}. "
        "Quicker steps after that are no speed-up."
    )
    fix = "No flag fixes this. Read some rollouts from that step on, and check the reward, entropy and KL."
    evidence = {"highest": highest, "last": last, "step": number}
    yield Finding(
        "length_collapse",
        fault=last < GONE * highest,
        phase="step",
        message=message,
        fix=fix,
        evidence=evidence,
        cause="a policy that learned to stop early",
    )
