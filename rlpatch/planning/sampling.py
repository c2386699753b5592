"""Pick a few samples that represent the rest in logged means."""

import math
import random
from collections.abc import Sequence


def sample(lengths: Sequence[int], fraction: float, rng: random.Random) -> list[int]:
    """Return the indices of a random `fraction` of the samples, spread evenly from the shortest to the longest.

    Every sample is equally likely to be picked.
    """
    count = min(math.ceil(fraction * len(lengths)), len(lengths))
    by_length, start = sorted(range(len(lengths)), key=lengths.__getitem__), rng.randrange(len(lengths) or 1)
    return sorted(by_length[(start + pick * len(lengths)) // count] for pick in range(count))
