"""Put sequences into as few micro-batches as a token budget allows, then even out their work."""

import heapq
import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence

from rlpatch.planning.inputs import positive, sizes

Plan = list[list[int]]
PARTNERS_TRIED = 8
CLOSE_ENOUGH = 1.02  # times the mean


def pack(lengths: Iterable[int], budget: int) -> Plan:
    """Each micro-batch's row numbers, ascending. A sequence longer than the budget gets one of its own."""
    numbers, budget = sizes(lengths, "lengths"), positive(budget, "budget")
    plan = tightest(numbers, budget)
    return even_out(plan, len(plan), numbers, numbers, budget)


def tightest(lengths: Sequence[int], budget: int) -> Plan:
    """Best fit, longest first. If that misses the lower bound, fill each micro-batch as fully as can be."""
    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    alone = [[row] for row in longest_first if lengths[row] > budget]
    rest = longest_first[len(alone) :]
    plan = _best_fit(rest, lengths, budget)
    if len(plan) > max(math.ceil(sum(lengths[row] for row in rest) / budget), 1):
        plan = min(plan, _fill_in_turn(rest, lengths, budget), key=len)
    return alone + plan


def _best_fit(longest_first: list[int], lengths: Sequence[int], budget: int) -> Plan:
    plan: Plan = []
    rooms: list[tuple[int, int]] = []
    for row in longest_first:
        place = bisect_left(rooms, (lengths[row], -1))
        room, index = rooms.pop(place) if place < len(rooms) else (budget, len(plan))
        if index == len(plan):
            plan.append([])
        plan[index].append(row)
        insort(rooms, (room - lengths[row], index))
    return plan


def _fill_in_turn(longest_first: list[int], lengths: Sequence[int], budget: int) -> Plan:
    """Take long rows while there is room for more, and close with the pair that fits best.

    That saves the short rows, which best fit would spend early, for the gaps at the end.
    """
    rows = longest_first[::-1]
    left = [lengths[row] for row in rows]
    plan: Plan = []
    while rows:
        plan.append([])
        room = budget
        while left and left[0] <= room:
            for place in _next_rows(left, room) if plan[-1] else [len(left) - 1]:
                room -= left.pop(place)
                plan[-1].append(rows.pop(place))
    return plan


def _next_rows(ascending: list[int], room: int) -> list[int]:
    """Places to take, highest first."""
    longest = bisect_right(ascending, room) - 1
    best, slack = [longest], room - ascending[longest]
    if slack > ascending[longest]:
        return best
    middle = min(bisect_left(ascending, room / 2), longest)
    for high in range(middle, longest + 1, max((longest - middle) // 24, 1)):
        low = bisect_right(ascending, room - ascending[high], 0, high) - 1
        if low >= 0 and room - ascending[high] - ascending[low] < slack:
            best, slack = [high, low], room - ascending[high] - ascending[low]
    return best


def even_out(plan: Plan, count: int, lengths: Sequence[int], costs: Sequence[float], budget: int) -> Plan:
    """Exactly `count` micro-batches, none empty: between `len(plan)` and the number of rows."""
    batches = _dearest_first(count, lengths, costs, budget) or split(plan, count, costs)
    _relieve_dearest([rows for rows in batches if lengths[rows[0]] <= budget], lengths, costs, budget)
    return [sorted(rows) for rows in batches]


def _dearest_first(count: int, lengths: Sequence[int], costs: Sequence[float], budget: int) -> Plan | None:
    """Each row to the cheapest micro-batch. It is nearly even, but fails where the budget is tight."""
    rows = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    plan = [[row] for row in rows[:count]]
    cheapest = sorted((costs[row], lengths[row], index) for index, (row,) in enumerate(plan))
    for row in rows[count:]:
        cost, length, index = cheapest[0]
        if length + lengths[row] > budget:
            return None
        plan[index].append(row)
        heapq.heapreplace(cheapest, (cost + costs[row], length + lengths[row], index))
    return plan


def split(plan: Plan, count: int, costs: Sequence[float]) -> Plan:
    batches = [sorted(rows, key=costs.__getitem__) for rows in plan]
    while len(batches) < count:
        dearest = max((rows for rows in batches if len(rows) > 1), key=lambda rows: sum(costs[row] for row in rows))
        batches.append(dearest[1::2])
        del dearest[1::2]
    return batches


def _relieve_dearest(batches: Plan, lengths: Sequence[int], costs: Sequence[float], budget: int) -> None:
    """Move or swap rows from dear micro-batches into the cheapest, for as long as that helps."""
    loads = sorted((sum(costs[row] for row in rows), index) for index, rows in enumerate(batches))
    mean = sum(load for load, _ in loads) / max(len(loads), 1)
    for _ in range(min(4 * len(batches), 64)):
        if len(loads) < 2 or loads[-1][0] <= loads[0][0] + mean * (CLOSE_ENOUGH - 1):
            return
        light_load, light = loads.pop(0)
        for place in range(len(loads) - 1, max(len(loads) - 1 - PARTNERS_TRIED, -1), -1):
            heavy_load, heavy = loads[place]
            if moved := _trade(batches[heavy], batches[light], heavy_load - light_load, lengths, costs, budget):
                del loads[place]
                insort(loads, (heavy_load - moved, heavy))
                insort(loads, (light_load + moved, light))
                break


def _trade(
    heavy: list[int], light: list[int], gap: float, lengths: Sequence[int], costs: Sequence[float], budget: int
) -> float:
    room = budget - sum(lengths[row] for row in light)
    returns = sorted([(0.0, 0, -1), *((costs[row], lengths[row], row) for row in light)])  # -1: nothing in return
    best_miss, best = gap / 2 * (1 - 1e-9), None
    for row in heavy:
        place = bisect_left(returns, (costs[row] - gap / 2, 0, -2))
        for cost, length, other in returns[max(place - 1, 0) : place + 1]:
            miss = abs(costs[row] - cost - gap / 2)
            if miss < best_miss and 0 <= lengths[row] - length <= room and (other >= 0 or len(heavy) > 1):
                best_miss, best = miss, (row, other, costs[row] - cost)
    if best is None:
        return 0.0
    row, other, moved = best
    heavy.remove(row)
    light.append(row)
    if other >= 0:
        light.remove(other)
        heavy.append(other)
    return moved
