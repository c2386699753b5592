"""Choose how large micro-batches should be, where the memory would allow larger ones than stock's.

A larger one holds more of a prompt's samples, and spreads its fixed cost over more tokens. But it leaves less memory
for layers that would not have to be recomputed.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from rlpatch.planning import cost
from rlpatch.planning.memory import SHARES_EVERY, SIZES

GROWTH = 1.4  # from one size that is tried to the next
NEARLY_BEST = 1 + cost.PER_MICRO_BATCH / cost.LARGE_ENOUGH
_SHARE_SIZES = SIZES[::SHARES_EVERY]


class SharedFamily(NamedTuple):
    """Samples with a common prefix, as they would be in one micro-batch."""

    samples: int
    size: int
    unshared_size: int
    saved_work: float


class Batch(NamedTuple):
    """The samples of all DP ranks, if no family were split."""

    work: float
    size: int
    families: list[SharedFamily]
    ranks: int


def work_factor(size: float, kept_shares: Sequence[float]) -> float:
    """Return the work of a training micro-batch of this size, relative to one that recomputes every layer.

    `kept_shares` has the share of layers that can be kept at every `SHARES_EVERY`-th of `SIZES`, or is empty.
    """
    if not kept_shares:
        return 1.0
    place = min(bisect.bisect_left(_SHARE_SIZES, size), len(kept_shares) - 1)
    return 1 - cost.RECOMPUTED_WORK * kept_shares[place]


def best_size(batch: Batch, least: int, most: int, kept_shares: Sequence[float]) -> int:
    """Return the smallest size from `least` to `most` whose modelled time is nearly the best."""
    sizes = [least]
    while sizes[-1] < min(most, 2 * batch.size):
        sizes.append(min(int(GROWTH * sizes[-1]) + 1, most))
    times = [_time(batch, size, kept_shares) for size in sizes]
    return next(size for size, time in zip(sizes, times, strict=True) if time <= NEARLY_BEST * min(times))


def _time(batch: Batch, capacity: int, kept_shares: Sequence[float]) -> float:
    work, size = batch.work, float(batch.size)
    for family in batch.families:
        if family.size > capacity:
            lost = (_parts(family, capacity) - 1) / (family.samples - 1)
            work, size = work + lost * family.saved_work, size + lost * max(family.unshared_size - family.size, 0)
    count = batch.ranks * -(-size // (batch.ranks * capacity))
    return work * work_factor(size / count, kept_shares) + cost.PER_MICRO_BATCH * count


def _parts(family: SharedFamily, capacity: int) -> int:
    """Return into how many parts the planner would halve a family whose samples are all alike."""
    first = family.unshared_size / family.samples
    further, parts = (family.size - first) / (family.samples - 1), 2
    while parts < family.samples and first + further * (-(-family.samples // parts) - 1) > capacity:
        parts *= 2
    return min(parts, family.samples)
