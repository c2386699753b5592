"""Plan micro-batches by the tokens that the model really gets, including the trainer's padding."""

import functools
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from rlpatch.planning import cost, packing
from rlpatch.planning.packing import Partition

MOST_EXTRA = 1.5  # times as many micro-batches, to make room for the filler beside a long sample


def rounded_up(tokens: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `tokens`."""
    return -(-tokens // multiple) * multiple


@dataclass(frozen=True)
class PaddedRows:
    """The lengths of one rank's samples, and the rules by which the trainer pads them."""

    lengths: Sequence[int]
    alignment: int = 1  # each sample is padded to a multiple of this
    total_multiple: int = 1  # and then each micro-batch to a multiple of this
    rectangular: bool = False  # a micro-batch's samples are all padded to its longest
    least_width: int = 0  # or to this, if it is more
    filler_rows: bool = False  # one-token fillers bring each micro-batch up to the same number of samples
    costs: Sequence[float] | None = None  # each sample's work, if its length does not tell

    @functools.cached_property
    def aligned(self) -> list[int]:
        """Return each sample's length after its own padding."""
        return [rounded_up(max(length, self.least_width), self.alignment) for length in self.lengths]

    def sizes(self, plan: Partition) -> list[int]:
        """Return each micro-batch's tokens, with all its padding."""
        most_samples, sizes = max(map(len, plan)), []
        for samples in plan:
            lengths = [self.aligned[sample] for sample in samples]
            if self.filler_rows:
                lengths += [self.alignment] * (most_samples - len(samples))
            sizes.append(len(lengths) * max(lengths) if self.rectangular else sum(lengths))
        return [rounded_up(size, self.total_multiple) for size in sizes]

    def fewest(self, budget: int) -> Partition:
        """Return as few micro-batches as the budget allows. Only one with a single sample may exceed it."""
        if self.rectangular:
            return self._rectangles(self._capacity(budget))
        if self.filler_rows:
            return self._with_filler(budget)
        return packing.tightest(self.aligned, self._capacity(budget))

    def spread(self, fewest: Partition, count: int, budget: int) -> Partition:
        """Return exactly `count` micro-batches of even work. If `fewest` has more, they exceed the budget."""
        if self.rectangular:
            return self._even_rectangles(count)
        if count < len(fewest):
            return self._even([list(range(len(self.lengths)))], count, sum(self.aligned))
        if not self.filler_rows:
            return self._even(fewest, count, self._capacity(budget))
        even = self._even(fewest, count, max(sum(self.aligned[sample] for sample in samples) for samples in fewest))
        halved = packing.split(fewest, count, self._costs)  # which adds no filler
        return min(even, [sorted(samples) for samples in halved], key=lambda plan: self._excess(plan, budget))

    @functools.cached_property
    def _costs(self) -> Sequence[float]:
        return self.costs or cost.work(self.aligned, cost.USUAL_CROSSOVER)

    def _capacity(self, budget: int) -> int:
        return budget // self.total_multiple * self.total_multiple or budget

    def _even(self, plan: Partition, count: int, capacity: int) -> Partition:
        return packing.even_out(plan, count, self.aligned, self._costs, capacity)

    def _excess(self, plan: Partition, budget: int) -> tuple[int, int]:
        """Return the largest excess over the budget among two sets of micro-batches.

        The first set is those with several samples. The second is those whose first sample would fit by itself.
        """
        over = [(size - budget, samples) for size, samples in zip(self.sizes(plan), plan, strict=True) if size > budget]
        shared = max((excess for excess, samples in over if len(samples) > 1), default=0)
        return shared, max((excess for excess, samples in over if self.aligned[samples[0]] <= budget), default=0)

    def _with_filler(self, budget: int) -> Partition:
        """Pack to a lower and lower capacity until the fillers fit too, since their number depends on the plan."""
        spare = 0
        fallback: Partition = []
        while True:
            capacity = max(self._capacity(budget) - spare, 1)
            tight = packing.tightest(self.aligned, capacity)
            if fallback and len(tight) > MOST_EXTRA * len(fallback):
                return fallback
            plan = self._even(tight, len(tight), capacity)
            with_several, avoidable = self._excess(plan, budget)
            if not avoidable or capacity == 1:
                return plan
            if not (fallback or with_several):
                fallback = plan
            spare += max(min(avoidable, budget // 16), spare // 2, 1)

    @functools.cached_property
    def _longest_first(self) -> list[int]:
        return sorted(range(len(self.lengths)), key=self.lengths.__getitem__, reverse=True)

    def _rectangles(self, capacity: int) -> Partition:
        """Group samples of similar length, which needs the fewest micro-batches and the least padding."""
        plan, start = [], 0
        while start < len(self.lengths):
            widest = self._longest_first[0 if self.filler_rows else start]
            end = start + max(capacity // max(self.aligned[widest], 1), 1)
            plan.append(self._longest_first[start:end])
            start = end
        return plan

    def _even_rectangles(self, count: int) -> Partition:
        capacities = range(len(self.lengths) * max(self.aligned) + 1)
        least = bisect_left(capacities, True, key=lambda capacity: len(self._rectangles(capacity)) <= count)
        return [sorted(samples) for samples in packing.split(self._rectangles(least), count, self._costs)]
