"""Put sequences into as few micro-batches as a token budget allows, then even out their work."""

import heapq
import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence

from rlpatch.planning.inputs import positive, sizes

Partition = list[list[int]]  # the indices of each micro-batch's samples
PARTNERS_TRIED = 8
CLOSE_ENOUGH = 1.02  # times the mean


def pack(lengths: Iterable[int], budget: int) -> Partition:
    """Return the indices of each micro-batch's samples, in ascending order, with at most `budget` tokens in each.

    A sequence longer than the budget gets a micro-batch of its own.
    """
    numbers, budget = sizes(lengths, "lengths"), positive(budget, "budget")
    plan = tightest(numbers, budget)
    return even_out(plan, len(plan), numbers, numbers, budget)


def tightest(lengths: Sequence[int], budget: int) -> Partition:
    """Return as few micro-batches as can be found, without evening out their work.

    Best-fit decreasing is tried first. If it misses the lower bound, each micro-batch is filled in turn instead.
    """
    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    alone = [[sample] for sample in longest_first if lengths[sample] > budget]
    rest = longest_first[len(alone) :]
    plan = _best_fit(rest, lengths, budget)
    if len(plan) > max(math.ceil(sum(lengths[sample] for sample in rest) / budget), 1):
        plan = min(plan, _fill_in_turn(rest, lengths, budget), key=len)
    return alone + plan


def _best_fit(longest_first: list[int], lengths: Sequence[int], budget: int) -> Partition:
    """Put each sample in the micro-batch with the fewest free tokens that can hold it."""
    plan: Partition = []
    free_tokens: list[tuple[int, int]] = []
    for sample in longest_first:
        place = bisect_left(free_tokens, (lengths[sample], -1))
        free, index = free_tokens.pop(place) if place < len(free_tokens) else (budget, len(plan))
        if index == len(plan):
            plan.append([])
        plan[index].append(sample)
        insort(free_tokens, (free - lengths[sample], index))
    return plan


def _fill_in_turn(longest_first: list[int], lengths: Sequence[int], budget: int) -> Partition:
    """Fill one micro-batch at a time with long samples, and close it with the pair that fits best.

    That saves the short samples, which best fit would spend early, for the gaps at the end.
    """
    samples = longest_first[::-1]
    left = [lengths[sample] for sample in samples]
    plan: Partition = []
    while samples:
        plan.append([])
        free = budget
        while left and left[0] <= free:
            for place in _next_samples(left, free) if plan[-1] else [len(left) - 1]:
                free -= left.pop(place)
                plan[-1].append(samples.pop(place))
    return plan


def _next_samples(ascending: list[int], free: int) -> list[int]:
    """Return the indices of the one or two lengths to add to a micro-batch with `free` tokens, highest first."""
    longest = bisect_right(ascending, free) - 1
    best, slack = [longest], free - ascending[longest]
    if slack > ascending[longest]:
        return best
    middle = min(bisect_left(ascending, free / 2), longest)
    for high in range(middle, longest + 1, max((longest - middle) // 24, 1)):
        low = bisect_right(ascending, free - ascending[high], 0, high) - 1
        if low >= 0 and free - ascending[high] - ascending[low] < slack:
            best, slack = [high, low], free - ascending[high] - ascending[low]
    return best


def even_out(plan: Partition, count: int, lengths: Sequence[int], costs: Sequence[float], budget: int) -> Partition:
    """Return exactly `count` micro-batches of even work, none of them empty.

    `plan` must keep to the budget, and `count` must be between its length and the number of samples.
    """
    micro_batches = _costliest_first(count, lengths, costs, budget) or split(plan, count, costs)
    _relieve_costliest([samples for samples in micro_batches if lengths[samples[0]] <= budget], lengths, costs, budget)
    return [sorted(samples) for samples in micro_batches]


def _costliest_first(count: int, lengths: Sequence[int], costs: Sequence[float], budget: int) -> Partition | None:
    """Put each sample in the cheapest micro-batch, which is nearly even. Return None if that exceeds the budget."""
    samples = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    plan = [[sample] for sample in samples[:count]]
    cheapest = sorted((costs[sample], lengths[sample], index) for index, (sample,) in enumerate(plan))
    for sample in samples[count:]:
        cost, length, index = cheapest[0]
        if length + lengths[sample] > budget:
            return None
        plan[index].append(sample)
        heapq.heapreplace(cheapest, (cost + costs[sample], length + lengths[sample], index))
    return plan


def split(plan: Partition, count: int, costs: Sequence[float]) -> Partition:
    """Return `count` micro-batches, made by halving the costliest of the plan's again and again."""
    micro_batches = [sorted(samples, key=costs.__getitem__) for samples in plan]
    while len(micro_batches) < count:
        costliest = max(
            (samples for samples in micro_batches if len(samples) > 1),
            key=lambda samples: sum(costs[sample] for sample in samples),
        )
        micro_batches.append(costliest[1::2])
        del costliest[1::2]
    return micro_batches


def _relieve_costliest(micro_batches: Partition, lengths: Sequence[int], costs: Sequence[float], budget: int) -> None:
    """Move or swap samples from costly micro-batches into the cheapest, in place, for as long as that helps."""
    loads = sorted((sum(costs[sample] for sample in samples), index) for index, samples in enumerate(micro_batches))
    mean = sum(load for load, _ in loads) / max(len(loads), 1)
    for _ in range(min(4 * len(micro_batches), 64)):
        if len(loads) < 2 or loads[-1][0] <= loads[0][0] + mean * (CLOSE_ENOUGH - 1):
            return
        light_load, light = loads.pop(0)
        for place in range(len(loads) - 1, max(len(loads) - 1 - PARTNERS_TRIED, -1), -1):
            heavy_load, heavy = loads[place]
            if moved := _move_or_swap(
                micro_batches[heavy], micro_batches[light], heavy_load - light_load, lengths, costs, budget
            ):
                del loads[place]
                insort(loads, (heavy_load - moved, heavy))
                insort(loads, (light_load + moved, light))
                break


def _move_or_swap(
    heavy: list[int], light: list[int], gap: float, lengths: Sequence[int], costs: Sequence[float], budget: int
) -> float:
    """Make the move or swap that comes nearest to halving the gap, and return the cost that moved, or 0."""
    free = budget - sum(lengths[sample] for sample in light)
    returns = sorted(
        [(0.0, 0, -1), *((costs[sample], lengths[sample], sample) for sample in light)]
    )  # -1: nothing in return
    best_miss, best = gap / 2 * (1 - 1e-9), None
    for sample in heavy:
        place = bisect_left(returns, (costs[sample] - gap / 2, 0, -2))
        for cost, length, other in returns[max(place - 1, 0) : place + 1]:
            miss = abs(costs[sample] - cost - gap / 2)
            if miss < best_miss and 0 <= lengths[sample] - length <= free and (other >= 0 or len(heavy) > 1):
                best_miss, best = miss, (sample, other, costs[sample] - cost)
    if best is None:
        return 0.0
    sample, other, moved = best
    heavy.remove(sample)
    light.append(sample)
    if other >= 0:
        light.remove(other)
        heavy.append(other)
    return moved
