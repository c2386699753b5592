"""How long responses are as the run goes on."""

from dataclasses import dataclass

import numpy as np

from rlpatch.tools.diagnose.table import Column, Indices, Steps

FEWEST_STEPS = 10


@dataclass(frozen=True)
class Lengths:
    """Response lengths, or else tokens per step, over consecutive parts of a run."""

    name: str
    levels: Column  # the median of each part of the run, which is at least three steps
    parts: list[Indices]  # their rows


def lengths_of(steps: Steps, most_parts: int) -> Lengths | None:
    """Split the run into at most `most_parts` and return each one's length, or None if too few were logged."""
    for figure, name in (("response_length", "The mean response"), ("tokens", "A step's batch")):
        values = steps.figures.get(figure)
        if values is not None and len(rows := np.flatnonzero(values > 0)) >= FEWEST_STEPS:
            parts = np.array_split(rows, min(most_parts, len(rows) // 3))
            return Lengths(name, np.array([np.median(values[part]) for part in parts]), parts)
    return None
