"""Deal rows to ranks, equally many to each, so that the slowest rank finishes as early as it can."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from itertools import accumulate

from rlpatch.planning.inputs import positive, sizes

CLOSE_ENOUGH = 1.0005  # times the lower bound
PARTNERS_TRIED = 128
Hand = list[tuple[float, int]]  # (cost, row), cheapest first


def balance(costs: Iterable[float], ranks: int) -> list[list[int]]:
    """Each rank's row numbers, ascending. If the rows do not divide, the first ranks get one more."""
    numbers, ranks = sizes(costs, "costs"), positive(ranks, "ranks")
    each, extra = divmod(len(numbers), ranks)
    return deal(numbers, [each + (rank < extra) for rank in range(ranks)])


def deal(costs: Sequence[float], counts: Sequence[int]) -> list[list[int]]:
    """Dearest row first to the lightest rank with room, then swaps that relieve the heaviest."""
    hands: list[Hand] = [[] for _ in counts]
    # On a tie the rank with less room goes first: a dear row is best kept from many companions.
    lightest = sorted((0.0, count, rank) for rank, count in enumerate(counts) if count)
    for row in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, room, rank = lightest[0]
        hands[rank].append((costs[row], row))
        if room > 1:
            heapq.heapreplace(lightest, (load + costs[row], room - 1, rank))
        else:
            heapq.heappop(lightest)
    _relieve_heaviest([hand for hand in hands if hand], lower_bound(costs, counts) * CLOSE_ENOUGH)
    return [sorted(row for _, row in hand) for hand in hands]


def even_by_swaps(costs: Sequence[float], shards: list[list[int]], close_enough: float) -> list[list[int]]:
    """Swap as few items as bring the heaviest shard within `close_enough` times the mean, or as near as swaps can."""
    hands = [[(costs[item], item) for item in shard] for shard in shards]
    _relieve_heaviest(hands, close_enough * sum(costs) / len(shards))
    return [[item for _, item in hand] for hand in hands]


def lower_bound(costs: Sequence[float], counts: Sequence[int]) -> float:
    """No plan beats the mean of the n ranks that hold the n dearest rows, with the cheapest rows as company."""
    company = min(count for count in counts if count) - 1
    cheapest = [0.0, *accumulate(sorted(costs))]
    crowded = (cheapest[-1] - cheapest[-1 - n] + cheapest[n * company] for n in range(1, sum(map(bool, counts)) + 1))
    return max(cheapest[-1] / len(counts), *(total / n for n, total in enumerate(crowded, 1)))


def _relieve_heaviest(hands: list[Hand], goal: float) -> None:
    for hand in hands:
        hand.sort()
    loads = sorted((sum(cost for cost, _ in hand), index) for index, hand in enumerate(hands))
    for _ in range(16 * len(hands)):
        heavy_load, heavy = loads[-1]
        if heavy_load <= goal:
            return
        for place, (light_load, light) in enumerate(loads[: min(PARTNERS_TRIED, len(loads) - 1)]):
            if moved := _swap(hands[heavy], hands[light], heavy_load - light_load):
                del loads[-1], loads[place]
                insort(loads, (heavy_load - moved, heavy))
                insort(loads, (light_load + moved, light))
                break
        else:
            return


def _swap(heavy: Hand, light: Hand, gap: float) -> float:
    """Swap the pair whose difference is nearest to half the gap, and return that difference."""
    best_miss, best = gap / 2 * (1 - 1e-9), None
    for mine, (cost, _) in enumerate(heavy):
        place = bisect_left(light, (cost - gap / 2, -1))
        for theirs in range(max(place - 1, 0), min(place + 1, len(light))):
            if (miss := abs(cost - light[theirs][0] - gap / 2)) < best_miss:
                best_miss, best = miss, (mine, theirs)
    if best is None:
        return 0.0
    given, taken = heavy.pop(best[0]), light.pop(best[1])
    insort(heavy, taken)
    insort(light, given)
    return given[0] - taken[0]
