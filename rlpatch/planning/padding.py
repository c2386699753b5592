"""Plan micro-batches by the tokens that the model really gets, with all that a trainer pads them by."""

import functools
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from rlpatch.planning import cost, packing
from rlpatch.planning.packing import Plan

MOST_EXTRA = 1.5  # times as many micro-batches, to make room for the filler beside a long row


def rounded_up(tokens: int, multiple: int) -> int:
    return -(-tokens // multiple) * multiple


@dataclass(frozen=True)
class PaddedRows:
    lengths: Sequence[int]
    alignment: int = 1  # each row is padded to a multiple of this
    total_multiple: int = 1  # and then each micro-batch to a multiple of this
    rectangular: bool = False  # a micro-batch's rows are all padded to its longest
    least_width: int = 0  # or to this, if it is more
    filler_rows: bool = False  # rows of one token bring each micro-batch up to the same number of rows
    costs: Sequence[float] | None = None  # each row's work, if its length does not tell

    @functools.cached_property
    def aligned(self) -> list[int]:
        return [rounded_up(max(length, self.least_width), self.alignment) for length in self.lengths]

    def sizes(self, plan: Plan) -> list[int]:
        most_rows, sizes = max(map(len, plan)), []
        for rows in plan:
            lengths = [self.aligned[row] for row in rows]
            lengths += [self.alignment] * (most_rows - len(rows)) * self.filler_rows
            sizes.append(len(lengths) * max(lengths) if self.rectangular else sum(lengths))
        return [rounded_up(size, self.total_multiple) for size in sizes]

    def fewest(self, budget: int) -> Plan:
        """Only a micro-batch with one row of its own may pass the budget."""
        if self.rectangular:
            return self._rectangles(self._room(budget))
        return self._with_filler(budget) if self.filler_rows else packing.tightest(self.aligned, self._room(budget))

    def spread(self, fewest: Plan, count: int, budget: int) -> Plan:
        """Exactly `count` micro-batches of even work. They pass the budget if that is fewer than `fewest` has."""
        if self.rectangular:
            return self._even_rectangles(count)
        if count < len(fewest):
            return self._even([list(range(len(self.lengths)))], count, sum(self.aligned))
        if not self.filler_rows:
            return self._even(fewest, count, self._room(budget))
        even = self._even(fewest, count, max(sum(self.aligned[row] for row in rows) for rows in fewest))
        halved = packing.split(fewest, count, self._costs)  # which adds no filler
        return min(even, [sorted(rows) for rows in halved], key=lambda plan: self._excess(plan, budget))

    @functools.cached_property
    def _costs(self) -> Sequence[float]:
        return self.costs or cost.work(self.aligned, cost.USUAL_CROSSOVER)

    def _room(self, budget: int) -> int:
        return budget // self.total_multiple * self.total_multiple or budget

    def _even(self, plan: Plan, count: int, room: int) -> Plan:
        return packing.even_out(plan, count, self.aligned, self._costs, room)

    def _excess(self, plan: Plan, budget: int) -> tuple[int, int]:
        """The most by which a micro-batch passes the budget: of those with several rows, and of all that need not."""
        over = [(size - budget, rows) for size, rows in zip(self.sizes(plan), plan, strict=True) if size > budget]
        shared = max((excess for excess, rows in over if len(rows) > 1), default=0)
        return shared, max((excess for excess, rows in over if self.aligned[rows[0]] <= budget), default=0)

    def _with_filler(self, budget: int) -> Plan:
        """The filler depends on the plan, so more and more room is left for it."""
        spare = 0
        good: Plan = []
        while True:
            room = max(self._room(budget) - spare, 1)
            tight = packing.tightest(self.aligned, room)
            if good and len(tight) > MOST_EXTRA * len(good):
                return good
            plan = self._even(tight, len(tight), room)
            shared, any_row = self._excess(plan, budget)
            if not any_row or room == 1:
                return plan
            good = good or ([] if shared else plan)
            spare += max(min(any_row, budget // 16), spare // 2, 1)

    @functools.cached_property
    def _longest_first(self) -> list[int]:
        return sorted(range(len(self.lengths)), key=self.lengths.__getitem__, reverse=True)

    def _rectangles(self, room: int) -> Plan:
        """Rows of like length go together, which needs the fewest micro-batches and the least padding."""
        plan, start = [], 0
        while start < len(self.lengths):
            widest = self._longest_first[0 if self.filler_rows else start]
            end = start + max(room // max(self.aligned[widest], 1), 1)
            plan.append(self._longest_first[start:end])
            start = end
        return plan

    def _even_rectangles(self, count: int) -> Plan:
        rooms = range(len(self.lengths) * max(self.aligned) + 1)
        least = bisect_left(rooms, True, key=lambda room: len(self._rectangles(room)) <= count)
        return [sorted(rows) for rows in packing.split(self._rectangles(least), count, self._costs)]
