"""Partition samples across ranks, in equal numbers, so that the slowest rank finishes as early as it can."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from itertools import accumulate

from rlpatch.planning.inputs import positive, sizes

CLOSE_ENOUGH = 1.0005  # times the lower bound
PARTNERS_TRIED = 128
Shard = list[tuple[float, int]]  # (cost, sample), cheapest first


def balance(costs: Iterable[float], ranks: int) -> list[list[int]]:
    """Return the indices of each rank's samples, in ascending order, with the total costs as even as possible.

    If the samples do not divide evenly, the first ranks get one more.
    """
    numbers, ranks = sizes(costs, "costs"), positive(ranks, "ranks")
    per_rank, extra = divmod(len(numbers), ranks)
    return partition(numbers, [per_rank + (rank < extra) for rank in range(ranks)])


def partition(costs: Sequence[float], counts: Sequence[int]) -> list[list[int]]:
    """Return the indices of each rank's samples, where rank `r` gets exactly `counts[r]` of them.

    The costliest remaining sample goes to the lightest rank with a free slot. Swaps then lighten the heaviest rank.
    """
    shards: list[Shard] = [[] for _ in counts]
    # On a tie the rank with fewer slots goes first, so that a costly sample has few others beside it.
    lightest = sorted((0.0, count, rank) for rank, count in enumerate(counts) if count)
    for sample in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, free_slots, rank = lightest[0]
        shards[rank].append((costs[sample], sample))
        if free_slots > 1:
            heapq.heapreplace(lightest, (load + costs[sample], free_slots - 1, rank))
        else:
            heapq.heappop(lightest)
    _relieve_heaviest([shard for shard in shards if shard], lower_bound(costs, counts) * CLOSE_ENOUGH)
    return [sorted(sample for _, sample in shard) for shard in shards]


def even_by_swaps(costs: Sequence[float], shards: list[list[int]], close_enough: float) -> list[list[int]]:
    """Return the shards after the swaps that bring the heaviest within `close_enough` times the mean load.

    It stops early if no swap helps. Items that need not move stay in their shard.
    """
    with_costs = [[(costs[item], item) for item in shard] for shard in shards]
    _relieve_heaviest(with_costs, close_enough * sum(costs) / len(shards))
    return [[item for _, item in shard] for shard in with_costs]


def lower_bound(costs: Sequence[float], counts: Sequence[int]) -> float:
    """Return a load that the heaviest rank reaches in every partition.

    For each n, the n costliest samples lie on at most n ranks, whose other slots hold the cheapest samples at best.
    """
    others_per_rank = min(count for count in counts if count) - 1
    cheapest = [0.0, *accumulate(sorted(costs))]
    crowded = (
        cheapest[-1] - cheapest[-1 - n] + cheapest[n * others_per_rank] for n in range(1, sum(map(bool, counts)) + 1)
    )
    return max(cheapest[-1] / len(counts), *(total / n for n, total in enumerate(crowded, 1)))


def _relieve_heaviest(shards: list[Shard], goal: float) -> None:
    """Swap samples in place between the heaviest shard and lighter ones, until its load is at most `goal`."""
    for shard in shards:
        shard.sort()
    loads = sorted((sum(cost for cost, _ in shard), index) for index, shard in enumerate(shards))
    for _ in range(16 * len(shards)):
        heavy_load, heavy = loads[-1]
        if heavy_load <= goal:
            return
        for place, (light_load, light) in enumerate(loads[: min(PARTNERS_TRIED, len(loads) - 1)]):
            if moved := _swap(shards[heavy], shards[light], heavy_load - light_load):
                del loads[-1], loads[place]
                insort(loads, (heavy_load - moved, heavy))
                insort(loads, (light_load + moved, light))
                break
        else:
            return


def _swap(heavy: Shard, light: Shard, gap: float) -> float:
    """Swap the pair whose difference is nearest to half the gap, and return that difference."""
    best_miss, best = gap / 2 * (1 - 1e-9), None
    for heavy_index, (cost, _) in enumerate(heavy):
        place = bisect_left(light, (cost - gap / 2, -1))
        for light_index in range(max(place - 1, 0), min(place + 1, len(light))):
            if (miss := abs(cost - light[light_index][0] - gap / 2)) < best_miss:
                best_miss, best = miss, (heavy_index, light_index)
    if best is None:
        return 0.0
    given, taken = heavy.pop(best[0]), light.pop(best[1])
    insort(heavy, taken)
    insort(light, given)
    return given[0] - taken[0]
