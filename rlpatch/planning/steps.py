"""Reorder a batch so that every optimizer step keeps its rows, but deals them evenly.

The trainer decides by position: `steps[s][r]` lists the positions that rank `r` trains on in step `s`.
An order says which row to put at each position.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

from rlpatch.planning.balancing import deal
from rlpatch.planning.cost import TRAINING_PASSES

Steps = Sequence[Sequence[Sequence[int]]]
Slots = dict[int, list[int]]  # by rank, the positions that rows of one kind may take
Kinds = dict[tuple[int, ...], Slots]  # by the steps that the rows are in
TRADING_ROUNDS = 4
ROWS_ON_OFFER = 32  # from each rank, since every pair is tried


def reorder(costs: Sequence[float], steps: Steps, whole_passes: int = 0) -> list[int]:
    """Never slower than the order as it is. `whole_passes` also run forward over each rank's whole share."""
    kinds = _interchangeable(steps)
    unchanged = list(range(len(costs)))
    order = list(unchanged)
    traded = []
    if all(sum(map(len, slots.values())) == sum(map(len, steps[kind[0]])) for kind, slots in kinds.items()):
        _deal_each_step(costs, list(kinds.values()), order)
    else:
        _deal_across_epochs(costs, kinds, order)
        # The trainer's own order can beat the deal, and still have room to improve.
        traded = [_after_trades(costs, steps, kinds, start) for start in (unchanged, order)]
    return min(unchanged, order, *traded, key=lambda each: _duration(costs, steps, each, whole_passes))


def by_prompt(prompts: Sequence[str], steps: Steps) -> list[int]:
    """An order that fills the first epoch's steps, rank by rank, with one prompt's rows after another's."""
    positions = list(dict.fromkeys(position for step in steps for share in step for position in share))
    rows = dict(zip(positions, sorted(positions, key=prompts.__getitem__), strict=True))
    return [rows.get(position, position) for position in range(len(prompts))]


def imbalance(costs: Sequence[float], steps: Steps, order: Sequence[int]) -> float:
    """The slowest rank's work over the mean rank's, summed over the steps."""
    loads = _loads(costs, steps, order)
    mean = sum(sum(step) / len(step) for step in loads)
    return sum(map(max, loads)) / mean if mean else 1.0


def whole_pass(steps: Steps) -> Steps:
    """One step over each rank's whole share, as a log-prob pass is."""
    return [[sorted({position for step in steps for position in step[rank]}) for rank in range(len(steps[0]))]]


def _loads(costs: Sequence[float], steps: Steps, order: Sequence[int]) -> list[list[float]]:
    return [[sum(costs[order[position]] for position in share) for share in step] for step in steps]


def _duration(costs: Sequence[float], steps: Steps, order: Sequence[int], whole_passes: int) -> float:
    slowest = max(_loads(costs, whole_pass(steps), order)[0])
    return TRAINING_PASSES * sum(map(max, _loads(costs, steps, order))) + whole_passes * slowest


def _interchangeable(steps: Steps) -> Kinds:
    """Two rows may trade places only if they are in the same step in every epoch."""
    steps_of: dict[int, list[int]] = defaultdict(list)
    rank_of = {}
    for number, step in enumerate(steps):
        for rank, share in enumerate(step):
            for position in share:
                steps_of[position].append(number)
                rank_of[position] = rank
    kinds: Kinds = defaultdict(lambda: defaultdict(list))
    for position in sorted(steps_of):
        kinds[tuple(steps_of[position])][rank_of[position]].append(position)
    return kinds


def _deal_each_step(costs: Sequence[float], kinds: list[Slots], order: list[int]) -> None:
    totals: dict[int, float] = defaultdict(float)
    for slots in kinds:
        rows = [position for share in slots.values() for position in share]
        hands = [[rows[i] for i in hand] for hand in deal([costs[row] for row in rows], [*map(len, slots.values())])]
        # The heaviest hand goes to the rank with the least so far, which evens out the whole passes too.
        hands.sort(key=lambda hand: (len(hand), -sum(costs[row] for row in hand)))
        for rank, hand in zip(sorted(slots, key=lambda rank: (len(slots[rank]), totals[rank])), hands, strict=True):
            for position, row in zip(slots[rank], hand, strict=True):
                order[position] = row
                totals[rank] += costs[row]


def _deal_across_epochs(costs: Sequence[float], kinds: Kinds, order: list[int]) -> None:
    """Each epoch is shuffled anew, so a row joins several steps. Empty slots count as their kind's mean."""
    rows = [(row, kind) for kind, slots in kinds.items() for share in slots.values() for row in share]
    mean, expected = {}, defaultdict[tuple[int, int], float](float)
    for kind, slots in kinds.items():
        members = [row for share in slots.values() for row in share]
        mean[kind] = sum(costs[row] for row in members) / len(members)
        for step in kind:
            for rank, share in slots.items():
                expected[step, rank] += mean[kind] * len(share)
    unfilled = {kind: {rank: list(share) for rank, share in slots.items()} for kind, slots in kinds.items()}
    for row, kind in sorted(rows, key=lambda each: -abs(costs[each[0]] - mean[each[1]])):
        surplus, free = costs[row] - mean[kind], unfilled[kind]
        rank = min(free, key=lambda rank: surplus * sum(expected[step, rank] for step in kind))
        order[free[rank].pop()] = row
        if not free[rank]:
            del free[rank]
        for step in kind:
            expected[step, rank] += surplus


def _after_trades(costs: Sequence[float], steps: Steps, kinds: Kinds, start: Sequence[int]) -> list[int]:
    """In each round, each kind's fullest and emptiest ranks trade the two rows that even its steps out most."""
    order, loads = list(start), _loads(costs, steps, start)
    for kind, slots in [*kinds.items()] * TRADING_ROUNDS:
        mean = {rank: sum(loads[step][rank] for step in kind) / len(kind) for rank in slots}
        full, empty = max(mean, key=mean.__getitem__), min(mean, key=mean.__getitem__)
        excess = (mean[full] - mean[empty]) / 2
        miss, given, taken = min(
            (abs(costs[order[given]] - costs[order[taken]] - excess), given, taken)
            for given, taken in product(slots[full][:ROWS_ON_OFFER], slots[empty][:ROWS_ON_OFFER])
        )
        if miss < excess:
            moved = costs[order[given]] - costs[order[taken]]
            order[given], order[taken] = order[taken], order[given]
            for step in kind:
                loads[step][full] -= moved
                loads[step][empty] += moved
    return order
