"""Pick a few rows that stand for the rest in logged means."""

import math
import random
from collections.abc import Sequence


def sample(lengths: Sequence[int], share: float, draw: random.Random) -> list[int]:
    """Every row is equally likely to be picked, and the picks are spread evenly from the shortest to the longest."""
    count = min(math.ceil(share * len(lengths)), len(lengths))
    by_length, start = sorted(range(len(lengths)), key=lengths.__getitem__), draw.randrange(len(lengths) or 1)
    return sorted(by_length[(start + pick * len(lengths)) // count] for pick in range(count))
