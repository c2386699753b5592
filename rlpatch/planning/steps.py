"""Reorder a batch so that every optimizer step keeps its samples, but the ranks get even work.

The trainer dispatches by position: `steps[s][r]` lists the positions that rank `r` trains on in step `s`. An order says
which sample to put at each position. Samples that are in the same steps are of one kind, and may swap places.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

from rlpatch.planning.balancing import partition
from rlpatch.planning.cost import TRAINING_PASSES

Steps = Sequence[Sequence[Sequence[int]]]
Slots = dict[int, list[int]]  # by rank, the positions that samples of one kind may take
Kinds = dict[tuple[int, ...], Slots]  # by the steps that the samples are in
SWAP_ROUNDS = 4
SWAP_CANDIDATES = 32  # from each rank, since every pair is tried


def reorder(costs: Sequence[float], steps: Steps, whole_passes: int = 0) -> list[int]:
    """Return an order that evens out each step, and is never slower than the present one.

    `whole_passes` is the number of forward passes, such as the log-prob pass, that run over each rank's whole shard.
    """
    kinds = _interchangeable(steps)
    unchanged = list(range(len(costs)))
    order = list(unchanged)
    swapped = []
    if all(sum(map(len, slots.values())) == sum(map(len, steps[kind[0]])) for kind, slots in kinds.items()):
        _partition_each_step(costs, list(kinds.values()), order)
    else:
        _partition_across_epochs(costs, kinds, order)
        # The trainer's own order can beat the partition, and still have room to improve.
        swapped = [_after_swaps(costs, steps, kinds, start) for start in (unchanged, order)]
    return min(unchanged, order, *swapped, key=lambda candidate: _duration(costs, steps, candidate, whole_passes))


def by_prompt(prompts: Sequence[str], steps: Steps) -> list[int]:
    """Return an order that fills the first epoch's steps, rank by rank, with one prompt's samples after another's."""
    positions = list(dict.fromkeys(position for step in steps for shard in step for position in shard))
    samples = dict(zip(positions, sorted(positions, key=prompts.__getitem__), strict=True))
    return [samples.get(position, position) for position in range(len(prompts))]


def imbalance(costs: Sequence[float], steps: Steps, order: Sequence[int]) -> float:
    """Return the slowest rank's work divided by the mean rank's, each summed over the steps."""
    loads = _loads(costs, steps, order)
    mean = sum(sum(step) / len(step) for step in loads)
    return sum(map(max, loads)) / mean if mean else 1.0


def whole_pass(steps: Steps) -> Steps:
    """Return a single step over each rank's whole shard, which is how a log-prob pass runs."""
    return [[sorted({position for step in steps for position in step[rank]}) for rank in range(len(steps[0]))]]


def _loads(costs: Sequence[float], steps: Steps, order: Sequence[int]) -> list[list[float]]:
    return [[sum(costs[order[position]] for position in shard) for shard in step] for step in steps]


def _duration(costs: Sequence[float], steps: Steps, order: Sequence[int], whole_passes: int) -> float:
    slowest = max(_loads(costs, whole_pass(steps), order)[0])
    return TRAINING_PASSES * sum(map(max, _loads(costs, steps, order))) + whole_passes * slowest


def _interchangeable(steps: Steps) -> Kinds:
    """Group the positions by their steps. Two samples may swap only if they share a step in every epoch."""
    steps_of: dict[int, list[int]] = defaultdict(list)
    rank_of = {}
    for number, step in enumerate(steps):
        for rank, shard in enumerate(step):
            for position in shard:
                steps_of[position].append(number)
                rank_of[position] = rank
    kinds: Kinds = defaultdict(lambda: defaultdict(list))
    for position in sorted(steps_of):
        kinds[tuple(steps_of[position])][rank_of[position]].append(position)
    return kinds


def _partition_each_step(costs: Sequence[float], kinds: list[Slots], order: list[int]) -> None:
    """Fill in `order` where each kind is one whole step, so that each can be balanced by itself."""
    totals: dict[int, float] = defaultdict(float)
    for slots in kinds:
        samples = [position for shard in slots.values() for position in shard]
        indices = partition([costs[sample] for sample in samples], [*map(len, slots.values())])
        shards = [[samples[index] for index in shard] for shard in indices]
        # The heaviest shard goes to the rank with the least so far, which evens out the whole passes too.
        shards.sort(key=lambda shard: (len(shard), -sum(costs[sample] for sample in shard)))
        for rank, shard in zip(sorted(slots, key=lambda rank: (len(slots[rank]), totals[rank])), shards, strict=True):
            for position, sample in zip(slots[rank], shard, strict=True):
                order[position] = sample
                totals[rank] += costs[sample]


def _partition_across_epochs(costs: Sequence[float], kinds: Kinds, order: list[int]) -> None:
    """Fill in `order` where each epoch is shuffled anew, so that a sample is in several steps.

    The most unusual samples are placed first. A slot that is still empty counts as its kind's mean cost.
    """
    samples = [(sample, kind) for kind, slots in kinds.items() for shard in slots.values() for sample in shard]
    mean, expected = {}, defaultdict[tuple[int, int], float](float)
    for kind, slots in kinds.items():
        members = [sample for shard in slots.values() for sample in shard]
        mean[kind] = sum(costs[sample] for sample in members) / len(members)
        for step in kind:
            for rank, shard in slots.items():
                expected[step, rank] += mean[kind] * len(shard)
    unfilled = {kind: {rank: list(shard) for rank, shard in slots.items()} for kind, slots in kinds.items()}
    for sample, kind in sorted(samples, key=lambda pair: -abs(costs[pair[0]] - mean[pair[1]])):
        surplus, free = costs[sample] - mean[kind], unfilled[kind]
        rank = min(free, key=lambda rank: surplus * sum(expected[step, rank] for step in kind))
        order[free[rank].pop()] = sample
        if not free[rank]:
            del free[rank]
        for step in kind:
            expected[step, rank] += surplus


def _after_swaps(costs: Sequence[float], steps: Steps, kinds: Kinds, start: Sequence[int]) -> list[int]:
    """Return `start` after rounds in which each kind's heaviest and lightest ranks swap their best pair."""
    order, loads = list(start), _loads(costs, steps, start)
    for kind, slots in [*kinds.items()] * SWAP_ROUNDS:
        mean = {rank: sum(loads[step][rank] for step in kind) / len(kind) for rank in slots}
        full, empty = max(mean, key=mean.__getitem__), min(mean, key=mean.__getitem__)
        excess = (mean[full] - mean[empty]) / 2
        miss, given, taken = min(
            (abs(costs[order[given]] - costs[order[taken]] - excess), given, taken)
            for given, taken in product(slots[full][:SWAP_CANDIDATES], slots[empty][:SWAP_CANDIDATES])
        )
        if miss < excess:
            moved = costs[order[given]] - costs[order[taken]]
            order[given], order[taken] = order[taken], order[given]
            for step in kind:
                loads[step][full] -= moved
                loads[step][empty] += moved
    return order
