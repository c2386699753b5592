"""Given the micro-batches that the trainer has made on every DP rank, find a quicker way through the same rows.

Every rank runs this on the same input, so it is deterministic. Rows are numbered across the ranks, in stock's order.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rlpatch.planning import cost, prefixes
from rlpatch.planning.balancing import deal
from rlpatch.planning.budget import UNLIMITED
from rlpatch.planning.packing import Plan
from rlpatch.planning.padding import PaddedRows

WORTH_IT = 0.98  # of stock's modelled time
MORE_EACH_TRY = 1.25  # times as many micro-batches
FINER_TRIES = 4


@dataclass(frozen=True)
class Outline:
    """What planning knows of one row."""

    length: int
    scored: int = 0  # the tokens at its end whose log-probs are read
    counted: int = 0  # those of them that the loss counts
    is_dead: bool = False  # all its advantages are zero
    patches: int = 0  # of its images
    mass: float = 0.0  # in proportion to its weight in the logged entropy
    is_wanted: bool = True
    marks: bytes = b""  # see `prefixes.marks_of`


@dataclass(frozen=True)
class Pipeline:
    stages: int = 1
    chunks: int = 1  # of the model, in each stage
    multiple: int = 1  # the number of micro-batches must be a multiple of this

    @property
    def in_flight(self) -> int:
        """The most micro-batches whose activations a stage holds at once."""
        return self.stages if self.chunks == 1 else self.stages + self.multiple


@dataclass(frozen=True)
class Rules:
    padding: PaddedRows  # without any rows
    pipeline: Pipeline = Pipeline()
    training: bool = True
    trades: bool = False  # rows may change ranks
    regroups: bool = False  # rows may change micro-batches
    recounts: bool = False  # the number of micro-batches may change
    shares: bool = False  # a micro-batch computes its rows' common prefixes once
    shared_memory: float = 1.0  # of a token that is then not computed, against any other; 1 counts on no saving
    budget: int = UNLIMITED  # which stock's micro-batches may exceed
    configured: int = UNLIMITED  # the trainer's own budget
    room: int = 0  # tokens that are known to fit, whatever stock used
    crossover: float = cost.USUAL_CROSSOVER
    patch_cost: float = 0.0  # in tokens


@dataclass(frozen=True)
class Arrangement:
    plans: list[Plan]  # for each rank
    sizes: list[list[int]]  # each micro-batch's memory, in tokens
    costs: list[list[float]]
    is_whole: bool  # every micro-batch is one of stock's
    unshared: float = 0.0  # the work of all its rows, if each were computed whole

    def loads(self) -> list[float]:
        return [sum(each) for each in self.costs]

    def times(self) -> list[list[float]]:
        """In tokens: each micro-batch's work, and what any micro-batch costs."""
        return [[cost.PER_MICRO_BATCH + each for each in costs] for costs in self.costs]

    def duration(self, pipeline: Pipeline) -> float:
        """In tokens. A pipeline takes the sum of its micro-batches, and its dearest once more for each other stage."""
        bubble = (pipeline.stages - 1) / pipeline.chunks
        return max(sum(each) + bubble * max(each) for each in self.times())


def rearrange(rows: Sequence[Outline], stock: list[Plan], rules: Rules) -> tuple[Arrangement, Arrangement]:
    """Stock's arrangement and the best one, which may be the same object."""
    planner = _Planner(rows, stock, rules)
    best, limit = planner.stock, WORTH_IT * planner.stock.duration(rules.pipeline)
    if rules.regroups and any(
        size > rules.budget and planner.has_several_rows(micro_batch)
        for plan, sizes in zip(stock, best.sizes, strict=True)
        for micro_batch, size in zip(plan, sizes, strict=True)
    ):
        limit = math.inf
    for each in planner.candidates(may_keep_stocks=limit < math.inf):
        if (duration := each.duration(rules.pipeline)) < limit:
            best, limit = each, duration
    return planner.stock, best


@dataclass(frozen=True)
class _Bundle:
    """Rows that stay together, since they share a prefix."""

    rows: list[int]
    size: int
    cost: float


class _Planner:
    def __init__(self, rows: Sequence[Outline], stock: list[Plan], rules: Rules) -> None:
        self.rows, self.rules = rows, rules
        self.padded = replace(rules.padding, lengths=[row.length for row in rows], filler_rows=False)
        work = cost.work(self.padded.aligned, rules.crossover)
        self.costs = [each + rules.patch_cost * row.patches for each, row in zip(work, rows, strict=True)]
        self.stock = self._measured(stock, is_whole=True)
        self.in_flight = rules.pipeline.in_flight if rules.training else 1
        self.peaks = _peaks(self.stock.sizes, self.in_flight)
        self.patch_peaks = self._patch_peaks(stock)
        # One row that is over the trainer's budget is no reason to let several together be.
        each = zip(itertools.chain(*stock), itertools.chain(*self.stock.sizes), strict=True)
        usual = max([rules.configured, *(size for micro_batch, size in each if self.has_several_rows(micro_batch))])
        self.room = min(max(min(self.peaks[0], usual), rules.room), rules.budget)
        self._saves_memory = False

    def has_several_rows(self, micro_batch: list[int]) -> bool:
        """SkyRL fills micro-batches up with rows of one token."""
        return sum(self.rows[row].length > 1 for row in micro_batch) > 1

    def candidates(self, may_keep_stocks: bool) -> Iterator[Arrangement]:
        """Those that need no more memory than stock's."""
        if self.rules.trades and may_keep_stocks and self._fits(whole := self._whole()):
            yield whole
        if not self.rules.regroups:
            return
        ranks = len(self.stock.plans)
        by_rank = [[row for micro_batch in plan for row in micro_batch] for plan in self.stock.plans]
        pools = [(list(range(len(self.rows))), ranks)] if self.rules.trades else [(rows, 1) for rows in by_rank]
        runs = [(self._runs(self._wanted(rows, size)), size) for rows, size in pools]
        shared = sum(sum(run.common) for own, _ in runs for run in own)
        tokens = sum(self.padded.aligned[row] for own, _ in runs for run in own for row in run.rows)
        self._saves_memory = prefixes.memory(tokens, shared, self.rules.shared_memory) < tokens
        largest, last = self.room, math.inf
        for _ in range(FINER_TRIES):  # smaller bundles share less, but can be dealt more evenly
            bundled = [([each for run in own for each in self._bundles(run, largest)], size) for own, size in runs]
            found = list(self._regrouped(bundled))
            yield from found
            sizes = [each.size for bundles, _ in bundled for each in bundles if len(each.rows) > 1]
            duration = min((each.duration(self.rules.pipeline) for each in found), default=math.inf)
            if not sizes or duration > last or any(map(self._is_even, found)):
                return
            largest, last = max(sizes) * 3 // 4, duration

    def _is_even(self, arrangement: Arrangement) -> bool:
        loads = arrangement.loads()
        return self.rules.pipeline.stages == 1 and WORTH_IT * max(loads) <= sum(loads) / len(loads)

    def _whole(self) -> Arrangement:
        micro_batches = [each for plan in self.stock.plans for each in plan]
        costs = [each for own in self.stock.costs for each in own]
        hands = deal(costs, [len(plan) for plan in self.stock.plans])
        return self._measured([[micro_batches[i] for i in self._ordered(hand, costs)] for hand in hands], True)

    def _wanted(self, rows: list[int], ranks: int) -> list[int]:
        """With the shortest of the others, if some rank would otherwise be left without its micro-batches."""
        wanted = [row for row in rows if self.rows[row].is_wanted]
        spare = sorted((row for row in rows if not self.rows[row].is_wanted), key=lambda row: self.rows[row].length)
        least = self.rules.pipeline.multiple
        if ranks < len(self.stock.plans):  # it must keep up with the rank that has the most to do
            least = max(least, self._most_micro_batches_alone())
        missing = max(ranks * least - len(wanted), 0)
        return wanted + [row for row in spare if self.rows[row].length > 1][:missing]

    def _most_micro_batches_alone(self) -> int:
        kept = ([row for each in plan for row in each if self.rows[row].is_wanted] for plan in self.stock.plans)
        most = max(len(self._packer(list(map(self._alone, rows))).fewest(self.room)) if rows else 1 for rows in kept)
        return _rounded_up(most, self.rules.pipeline.multiple)

    def _runs(self, rows: list[int]) -> list[prefixes.Run]:
        if not self.rules.shares:
            return [prefixes.Run([row], []) for row in rows]
        outlines = [self.rows[row] for row in rows]
        # A token that is scored needs logits of its own, so its memory is not saved.
        unscored = [each.length - each.scored - 1 for each in outlines]
        return prefixes.runs(rows, [each.marks for each in outlines], [each.length for each in outlines], unscored)

    def _alone(self, row: int) -> _Bundle:
        return self._bundle(prefixes.Run([row], []))

    def _bundle(self, run: prefixes.Run) -> _Bundle:
        tokens, shared = sum(self.padded.aligned[row] for row in run.rows), sum(run.common)
        size = prefixes.memory(tokens, shared, self.rules.shared_memory) if self._saves_memory else tokens
        if patches := sum(self.rows[row].patches for row in run.rows):
            size = max(size, math.ceil(patches * self.room / self.patch_peaks[0]))
        return _Bundle(run.rows, size, sum(self.costs[row] for row in run.rows) - prefixes.SAVED_WORK * shared)

    def _bundles(self, run: prefixes.Run, largest: int) -> Iterator[_Bundle]:
        waiting = [run]
        while waiting:
            bundle = self._bundle(run := waiting.pop())
            if bundle.size <= largest or len(run.rows) == 1:
                yield bundle
            else:
                waiting += run.halves()

    def _packer(self, bundles: list[_Bundle]) -> PaddedRows:
        costs = [each.cost for each in bundles]
        if self.padded.rectangular:
            return replace(self.padded, lengths=[self.rows[each.rows[0]].length for each in bundles], costs=costs)
        return PaddedRows([each.size for each in bundles], total_multiple=self.padded.total_multiple, costs=costs)

    def _regrouped(self, pools: list[tuple[list[_Bundle], int]]) -> Iterator[Arrangement]:
        """From the fewest micro-batches upwards, for as long as that helps."""
        if not all(bundles for bundles, _ in pools):
            return
        packers = [self._packer(bundles) for bundles, _ in pools]
        tightest = [packer.fewest(self.room) for packer in packers]
        least = max(-(-len(plan) // ranks) for plan, (_, ranks) in zip(tightest, pools, strict=True))
        stocks, multiple, best = len(self.stock.plans[0]), self.rules.pipeline.multiple, math.inf
        count = _rounded_up(least if self.rules.recounts else max(least, stocks), multiple)
        while count <= stocks or (self.rules.recounts and best == math.inf):
            plans: list[list[list[_Bundle]]] = []
            for (bundles, ranks), packer, fewest in zip(pools, packers, tightest, strict=True):
                plans += self._dealt(bundles, packer, fewest, ranks, count)
            if len(plans) < len(self.stock.plans):
                return
            arrangement = self._measured_bundles(plans)
            if self._fits(arrangement):
                yield arrangement
                duration = arrangement.duration(self.rules.pipeline)
                if duration > best or self.rules.pipeline.stages == 1:
                    return
                best = duration
            elif count > stocks:
                return
            more = _rounded_up(math.ceil(count * MORE_EACH_TRY), multiple)
            count = min(more, stocks) if count < stocks else more

    def _dealt(
        self, bundles: list[_Bundle], packer: PaddedRows, fewest: Plan, ranks: int, count: int
    ) -> list[list[list[_Bundle]]]:
        """`count` micro-batches for each rank, or none if there are too few rows."""
        if len(bundles) < ranks * count:
            bundles = self._at_least(bundles, ranks * count)
            if len(bundles) < ranks * count:
                return []
            micro_batches = [[each] for each in bundles]
        else:
            micro_batches = [[bundles[i] for i in each] for each in packer.spread(fewest, ranks * count, self.room)]
        costs = [self._cost(each) for each in micro_batches]
        return [[micro_batches[i] for i in self._ordered(hand, costs)] for hand in deal(costs, [count] * ranks)]

    def _at_least(self, bundles: list[_Bundle], count: int) -> list[_Bundle]:
        """Halve the dearest bundles, and then add rows that are not needed."""
        bundles = list(bundles)
        while len(bundles) < count and (shared := [each for each in bundles if len(each.rows) > 1]):
            for dearest in sorted(shared, key=lambda each: -each.cost)[: count - len(bundles)]:
                (run,) = self._runs_of_one_bundle(dearest)
                bundles.remove(dearest)
                bundles += map(self._bundle, run.halves())
        if self.rules.trades:
            used = {row for each in bundles for row in each.rows}
            spare = [row for row, each in enumerate(self.rows) if row not in used and each.length > 1]
            bundles += map(self._alone, sorted(spare, key=lambda row: self.rows[row].length)[: count - len(bundles)])
        return bundles

    def _runs_of_one_bundle(self, bundle: _Bundle) -> list[prefixes.Run]:
        runs = self._runs(bundle.rows)
        common = [each for run in runs for each in (0, *run.common)][1:]
        return [prefixes.Run([row for run in runs for row in run.rows], common)]

    def _ordered(self, hand: list[int], costs: Sequence[float]) -> list[int]:
        """Alike on every rank, since expert parallelism keeps ranks in step, and with the dear ones far apart."""
        dearest_first = sorted(hand, key=lambda index: -costs[index])
        apart = -(-len(hand) // self.in_flight)
        return [index for start in range(apart) for index in dearest_first[start::apart]]

    def _cost(self, bundles: list[_Bundle]) -> float:
        if not self.padded.rectangular:
            return sum(each.cost for each in bundles)
        return len(bundles) * max(each.cost for each in bundles)

    def _measured(self, plans: list[Plan], is_whole: bool) -> Arrangement:
        def alone(row: int) -> _Bundle:
            return _Bundle([row], self.padded.aligned[row], self.costs[row])

        return self._measured_bundles([[list(map(alone, rows)) for rows in plan] for plan in plans], is_whole)

    def _measured_bundles(self, plans: list[list[list[_Bundle]]], is_whole: bool = False) -> Arrangement:
        rows = [[[row for bundle in each for row in bundle.rows] for each in plan] for plan in plans]
        sizes = [self.padded.sizes(plan) for plan in rows]
        if not is_whole and self._saves_memory:
            sizes = [[*map(self._shared_size, *each)] for each in zip(plans, sizes, strict=True)]
        costs = [list(map(self._cost, plan)) for plan in plans]
        shared = sum(
            sum(self.costs[row] for row in each.rows) - each.cost for plan in plans for own in plan for each in own
        )
        return Arrangement(rows, sizes, costs, is_whole, sum(map(sum, costs)) + shared)

    def _shared_size(self, bundles: list[_Bundle], whole: int) -> int:
        return min(whole, _rounded_up(sum(each.size for each in bundles), self.padded.total_multiple))

    def _patch_peaks(self, plans: list[Plan]) -> list[int]:
        patches = [[sum(self.rows[row].patches for row in each) for each in plan] for plan in plans]
        return _peaks(patches, self.in_flight)

    def _fits(self, arrangement: Arrangement) -> bool:
        peaks = zip(_peaks(arrangement.sizes, self.in_flight), self.peaks, strict=True)
        fits = all(peak <= max(stocks, held * self.rules.room) for held, (peak, stocks) in enumerate(peaks, 1))
        return fits and all(map(int.__le__, self._patch_peaks(arrangement.plans), self.patch_peaks))


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _peaks(sizes: list[list[int]], in_flight: int) -> list[int]:
    """The most that any rank holds in 1, 2, ... micro-batches that follow one another."""
    sums = [[0, *itertools.accumulate(each)] for each in sizes]
    return [
        max(each[min(start + held, len(each) - 1)] - each[start] for each in sums for start in range(len(each) - 1))
        for held in range(1, in_flight + 1)
    ]
