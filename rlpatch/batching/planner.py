"""Given the micro-batches that the trainer has made on every DP rank, find a quicker way through the same samples.

1. Samples with a common prefix are bundled, as far as a micro-batch has room.
2. Bundles stay on their own rank until it has the mean work. The rest go to the lightest ranks.
3. Each rank's bundles are packed into the same number of micro-batches.
4. Samples that need no backward pass go through the same steps, for a forward-only schedule of their own.

Every rank plans from the same input, so this is deterministic. No micro-batch needs more memory than stock's fullest,
or than is proven to fit. Stock's are kept unless the modelled pass gets shorter. Samples are numbered across the ranks,
in stock's order.
"""

import functools
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rlpatch.batching import prefix_tree, sizing
from rlpatch.batching.interfaces import Pipeline, SampleInfo
from rlpatch.batching.prefix_tree import Family, TokenMemory
from rlpatch.planning import balancing, cost
from rlpatch.planning.budget import UNLIMITED
from rlpatch.planning.padding import PaddedRows, rounded_up

MicroBatches = list[list[int]]  # one rank's. An empty one is a filler, which only keeps the ranks in step
WORTH_IT = 0.98  # of stock's modelled time
EVEN_ENOUGH = 1.005  # times the mean load
MORE_EACH_TRY = 1.25  # times as many micro-batches


@dataclass(frozen=True)
class PlanOptions:
    """What the planner may change in a pass, and how it models time and memory."""

    padding: PaddedRows  # only the rules: it has no lengths
    pipeline: Pipeline = Pipeline()  # noqa: RUF009 - frozen
    training: bool = True
    rebalance: bool = False  # samples may change ranks
    repack: bool = False  # samples may change micro-batches
    minimize_count: bool = False  # there may be fewer micro-batches than stock's, or more to keep to the budget
    share_prefixes: bool = False
    may_add_fillers: bool = False
    token_memory: TokenMemory | None = None  # None counts on no saving of memory from shared tokens
    budget: int = UNLIMITED  # which stock's micro-batches may exceed
    configured_budget: int = UNLIMITED  # the trainer's own
    proven_capacity: int = 0  # tokens that are known to fit, whatever stock used
    kept_shares: tuple[float, ...] = ()  # see `sizing.work_factor`
    shares_attention: bool = False
    crossover: float = cost.USUAL_CROSSOVER
    image_patch_cost: float = 0.0  # in tokens


@dataclass(frozen=True)
class Layout:
    """The micro-batches of one schedule, on every rank."""

    ranks: list[MicroBatches]
    sizes: list[list[int]]  # each micro-batch's memory, in tokens
    costs: list[list[float]]  # and its work

    def loads(self) -> list[float]:
        """Return each rank's modelled work, in tokens."""
        return [sum(costs) + cost.PER_MICRO_BATCH * len(costs) for costs in self.costs]

    def duration(self, pipeline: Pipeline) -> float:
        """Return the modelled time of the slowest rank, in tokens, including the pipeline's bubble."""
        return max(_duration(costs, pipeline) for costs in self.costs)

    @functools.cached_property
    def rank_of(self) -> dict[int, int]:
        """Return the rank that runs each sample, by the sample's number."""
        return {
            sample: rank
            for rank, micro_batches in enumerate(self.ranks)
            for samples in micro_batches
            for sample in samples
        }


@dataclass(frozen=True)
class Plan:
    """The micro-batches that a pass will run, beside those that stock would."""

    stock: Layout
    main: Layout  # the same object if nothing changes
    forward_only: Layout | None = None  # in training: the samples that need no backward pass
    is_whole: bool = True  # every micro-batch is one of stock's

    @property
    def layouts(self) -> list[Layout]:
        """Return the main layout, followed by the forward-only one if there is one."""
        return [self.main, self.forward_only] if self.forward_only else [self.main]

    def duration(self, pipeline: Pipeline) -> float:
        """Return the modelled time of both schedules, in tokens of this kind of pass."""
        others = self.forward_only.duration(pipeline) if self.forward_only else 0.0
        return self.main.duration(pipeline) + others / cost.TRAINING_PASSES

    def loads(self) -> list[float]:
        """Return each rank's modelled work in both schedules."""
        others = self.forward_only.loads() if self.forward_only else [0.0] * len(self.main.ranks)
        return [main + other / cost.TRAINING_PASSES for main, other in zip(self.main.loads(), others, strict=True)]


def plan_pass(
    samples: Sequence[SampleInfo],
    stock: list[MicroBatches],
    options: PlanOptions,
    no_backward: Collection[int] = (),
    no_forward: Collection[int] = (),
) -> Plan:
    """Return a plan that is modelled to be quicker than stock's, or else stock's.

    `no_backward` holds the samples whose backward pass may be dropped. `no_forward` holds those of them that need not
    run at all.
    """
    planner = _Planner(samples, stock, options)
    best = Plan(planner.stock, planner.stock)
    must_change = options.repack and planner.exceeds_budget()
    limit = math.inf if must_change else WORTH_IT * planner.duration(best)
    for plan in planner.candidates(set(no_backward), set(no_forward), may_keep_whole=not must_change):
        if planner.duration(plan) < limit:
            return plan
    return best


class _Bundle(NamedTuple):
    """Samples that stay together, since they share a prefix."""

    cost: float
    size: int
    family: Family


class _Planner:
    """The search for one pass's plan, with each sample's cost and the limits that stock's micro-batches set."""

    def __init__(self, samples: Sequence[SampleInfo], stock: list[MicroBatches], options: PlanOptions) -> None:
        self.samples, self.options = samples, options
        self.padded = replace(options.padding, lengths=[sample.length for sample in samples], filler_rows=False)
        self.patches = [sample.num_image_patches for sample in samples]
        work = cost.work(self.padded.aligned, options.crossover)
        self.costs = [
            text + options.image_patch_cost * patches for text, patches in zip(work, self.patches, strict=True)
        ]
        self.stock = self._measure_whole(stock)
        self.stock_count = len(stock[0])
        self.in_flight = options.pipeline.in_flight if options.training else 1
        self.peaks = _peaks(self.stock.sizes, self.in_flight)
        self.patch_peaks = self._patch_peaks(stock)
        # One sample that is over the trainer's budget is no reason to let several together be.
        usual = max([options.configured_budget, *self._sizes_with_several_samples])
        self.capacity = self.stock_capacity = min(self.peaks[0], usual, options.budget)
        # The memory of images has not been measured beyond stock's, and they limit a micro-batch anyway.
        self.proven_capacity = 0 if any(self.patches) else min(options.proven_capacity, options.budget)

    @functools.cached_property
    def _sizes_with_several_samples(self) -> list[int]:
        is_real = [not sample.is_filler for sample in self.samples]
        pairs = zip(itertools.chain(*self.stock.ranks), itertools.chain(*self.stock.sizes), strict=True)
        return [size for samples, size in pairs if sum(map(is_real.__getitem__, samples)) > 1]

    def exceeds_budget(self) -> bool:
        """Return whether one of stock's micro-batches with several samples is over the budget."""
        return max(self._sizes_with_several_samples, default=0) > self.options.budget

    def duration(self, plan: Plan) -> float:
        """Return the modelled time of a plan, with that of sending its images."""
        total = plan.duration(self.options.pipeline)
        if self.options.kept_shares:
            sizes = list(itertools.chain(*plan.main.sizes))
            usual_size = sum(size * size for size in sizes) / max(sum(sizes), 1)  # of a token's micro-batch
            saved = 1 - sizing.work_factor(usual_size, self.options.kept_shares)
            total -= saved * plan.main.duration(self.options.pipeline)
        if plan.main is not self.stock and any(self.patches):
            received = Counter[int]()
            for sample, rank in itertools.chain(*(layout.rank_of.items() for layout in plan.layouts)):
                if rank != self.stock.rank_of[sample]:
                    received[rank] += self.patches[sample]
            total += cost.PER_IMAGE_PATCH_SENT * max(received.values(), default=0)
        return total

    def candidates(self, no_backward: set[int], no_forward: set[int], may_keep_whole: bool) -> Iterator[Plan]:
        """Yield plans that fit in memory, the most promising first."""
        options = self.options
        real = [number for number, sample in enumerate(self.samples) if not sample.is_filler]
        if options.repack and no_backward:
            main = self._repack([number for number in real if number not in no_backward], rebalance=options.rebalance)
            rest = [number for number in real if number in no_backward and number not in no_forward]
            forward_only = self._repack(rest, rebalance=options.rebalance, is_main=False) if rest else None
            if main and (forward_only or not rest):
                yield Plan(self.stock, main, forward_only, is_whole=False)
        if options.repack and (options.rebalance or options.minimize_count or options.share_prefixes):
            main = self._repack(real, rebalance=options.rebalance)
            if main is None and options.rebalance:
                main = self._repack(real, rebalance=False)
            if main:
                yield Plan(self.stock, main, is_whole=False)
        if options.rebalance and may_keep_whole and self._fits(whole := self._swap_whole(), self.in_flight):
            yield Plan(self.stock, whole)

    def _swap_whole(self) -> Layout:
        """Return stock's micro-batches, swapped between ranks to even out their work."""
        micro_batches, costs = (list(itertools.chain(*by_rank)) for by_rank in (self.stock.ranks, self.stock.costs))
        shards = balancing.even_by_swaps(costs, _consecutive(list(map(len, self.stock.ranks))), EVEN_ENOUGH)
        ordered = (_in_running_order(shard, costs, self.in_flight) for shard in shards)
        return self._measure_whole([[micro_batches[index] for index in shard] for shard in ordered])

    def _repack(self, numbers: list[int], *, rebalance: bool, is_main: bool = True) -> Layout | None:
        """Return the fewest micro-batches of these samples that fit in memory, or None if none do."""
        groups = list(map(self._bundles, [numbers] if rebalance else self._by_rank(numbers)))
        self.capacity = self._capacity_for(list(itertools.chain(*groups)), is_main)
        shards = list(map(self._halved_to_fit, groups))
        if rebalance:
            shards = self._rebalance(shards[0])
        packers = list(map(self._packer, shards))
        tightest = [packer.fewest(self.capacity) if packer.lengths else [] for packer in packers]
        in_flight, multiple = self.in_flight if is_main else 1, self.options.pipeline.multiple
        least = rounded_up(max(1, *map(len, tightest)), multiple)
        if is_main and not self.options.minimize_count:
            most_samples = max(sum(len(bundle.family.samples) for bundle in shard) for shard in shards)
            if least > self.stock_count:
                return None
            least = min(self.stock_count, rounded_up(max(most_samples, 1), multiple))

        def pack(rank: int, count: int) -> list[list[_Bundle]] | None:
            return self._pack(shards[rank], packers[rank], tightest[rank], count, in_flight)

        counts = list(self._counts_from(least))
        if self.options.pipeline.stages > 1:  # more micro-batches shrink the bubble, and the busiest rank decides
            busiest = max(range(len(shards)), key=lambda rank: sum(bundle.cost for bundle in shards[rank]))
            best = min(counts, key=lambda count: self._duration_of(pack(busiest, count)))
            counts = [count for count in counts if count >= best]
        for count in counts:
            packed = []
            for rank in range(len(shards)):
                if (micro_batches := pack(rank, count)) is None:
                    return None
                if not self._fits(self._measure([micro_batches]), in_flight):
                    break
                packed.append(micro_batches)
            else:
                return self._measure(packed)
        return None

    def _counts_from(self, count: int) -> Iterator[int]:
        """Yield numbers of micro-batches to try, up to stock's, or one more if the budget needs more than stock's."""
        last = self.stock_count if count <= self.stock_count else count + 1
        while count < last:
            yield count
            count = rounded_up(math.ceil(count * MORE_EACH_TRY), self.options.pipeline.multiple)
        yield min(count, last) if last == self.stock_count else count

    def _duration_of(self, micro_batches: list[list[_Bundle]] | None) -> float:
        return _duration(list(map(self._cost, micro_batches)), self.options.pipeline) if micro_batches else math.inf

    def _by_rank(self, numbers: list[int]) -> list[list[int]]:
        by_rank: list[list[int]] = [[] for _ in self.stock.ranks]
        for number in numbers:
            by_rank[self.stock.rank_of[number]].append(number)
        return by_rank

    def _capacity_for(self, bundles: list[_Bundle], is_main: bool) -> int:
        """Return the size of micro-batch, from stock's up to what is proven to fit, that suits these samples."""
        if self.proven_capacity <= self.stock_capacity or not bundles:
            return self.stock_capacity
        shared = [
            sizing.SharedFamily(
                len(bundle.family.samples), bundle.size, self._unshared_size(bundle), self._saved_work(bundle.family)
            )
            for bundle in bundles
            if bundle.family.common
        ]
        work, size = sum(bundle.cost for bundle in bundles), sum(bundle.size for bundle in bundles)
        batch = sizing.Batch(work, size, shared, len(self.stock.ranks))
        return sizing.best_size(
            batch, self.stock_capacity, self.proven_capacity, self.options.kept_shares if is_main else ()
        )

    def _rebalance(self, bundles: list[_Bundle]) -> list[list[_Bundle]]:
        """Return each rank's bundles. A bundle stays on its home rank while that has less than the mean work."""
        ranks, owner = len(self.stock.ranks), self.stock.rank_of
        mean_load = sum(bundle.cost for bundle in bundles) / ranks
        shards: list[list[_Bundle]] = [[] for _ in range(ranks)]
        loads, unplaced = [0.0] * ranks, []
        for bundle in sorted(bundles, reverse=True):
            samples = bundle.family.samples
            home = owner[samples[0]] if len(samples) < 3 else Counter(map(owner.get, samples)).most_common(1)[0][0]
            assert home is not None
            if loads[home] + bundle.cost <= mean_load + cost.PER_IMAGE_PATCH_SENT * self.patches[samples[0]]:
                shards[home].append(bundle)
                loads[home] += bundle.cost
            else:
                unplaced.append((-bundle.cost, bundle))
        lightest = sorted((load, rank) for rank, load in enumerate(loads))
        heapq.heapify(unplaced)
        while unplaced:
            bundle, (load, rank) = heapq.heappop(unplaced)[1], lightest[0]
            if bundle.family.common and load + bundle.cost > EVEN_ENOUGH * mean_load + min(bundle.family.common):
                mean_load += min(bundle.family.common) / ranks  # that prefix is now computed twice
                for half in map(self._bundle, bundle.family.halves()):
                    heapq.heappush(unplaced, (-half.cost, half))
            else:
                shards[rank].append(bundle)
                heapq.heapreplace(lightest, (load + bundle.cost, rank))
        placed = list(itertools.chain(*shards))
        costs = [bundle.cost for bundle in placed]
        swapped = balancing.even_by_swaps(costs, _consecutive(list(map(len, shards))), EVEN_ENOUGH)
        return [[placed[index] for index in shard] for shard in swapped]

    def _bundles(self, numbers: list[int]) -> list[_Bundle]:
        """Group the samples by their prefixes."""
        if not self.options.share_prefixes:
            return [self._bundle(Family([number], [])) for number in numbers]
        return list(map(self._bundle, prefix_tree.families(numbers, self.samples)))

    def _halved_to_fit(self, waiting: list[_Bundle]) -> list[_Bundle]:
        """Halve each bundle until it fits in a micro-batch."""
        bundles = []
        while waiting:
            bundle = waiting.pop()
            if bundle.size <= self.capacity or not bundle.family.common:
                bundles.append(bundle)
            else:
                waiting += map(self._bundle, bundle.family.halves())
        return bundles if self.options.share_prefixes else bundles[::-1]

    def _bundle(self, family: Family) -> _Bundle:
        size = sum(map(self.padded.aligned.__getitem__, family.samples))
        if memory := self.options.token_memory:
            size = memory.of(size, self._shared_without_logits(family))
        if self.patch_peaks[0] and (patches := sum(map(self.patches.__getitem__, family.samples))):
            size = max(size, math.ceil(patches * self.capacity / self.patch_peaks[0]))
        return _Bundle(sum(map(self.costs.__getitem__, family.samples)) - self._saved_work(family), size, family)

    def _saved_work(self, family: Family) -> float:
        if self.options.shares_attention and family.common:
            return cost.SAVED_WORK * sum(cost.work(family.common, self.options.crossover))
        return cost.SAVED_WORK * sum(family.common)

    def _shared_without_logits(self, family: Family) -> int:
        """Return the shared tokens that save memory. A response token needs logits of its own, so it saves none."""
        if not family.common:
            return 0
        prompts = [self.samples[n].length - self.samples[n].num_response_tokens - 1 for n in family.samples]
        return sum(map(min, family.common, map(max, prompts, prompts[1:])))

    def _packer(self, bundles: list[_Bundle]) -> PaddedRows:
        costs = [bundle.cost for bundle in bundles]
        if self.padded.rectangular:
            lengths = [self.samples[bundle.family.samples[0]].length for bundle in bundles]
            return replace(self.padded, lengths=lengths, costs=costs)
        sizes = [bundle.size for bundle in bundles]
        if self.options.token_memory and sum(sizes) > sum(map(self._unshared_size, bundles)):
            sizes = list(map(self._unshared_size, bundles))  # too little is shared here to pay for the copies
        return PaddedRows(sizes, total_multiple=self.padded.total_multiple, costs=costs)

    def _unshared_size(self, bundle: _Bundle) -> int:
        return sum(map(self.padded.aligned.__getitem__, bundle.family.samples))

    def _pack(
        self, bundles: list[_Bundle], packer: PaddedRows, tightest: MicroBatches, count: int, in_flight: int
    ) -> list[list[_Bundle]] | None:
        """Return exactly `count` micro-batches for one rank, or None if it has too few samples."""
        if len(bundles) >= count:
            packed = [
                [bundles[index] for index in indices] for indices in packer.spread(tightest, count, self.capacity)
            ]
        else:
            bundles = list(bundles)
            while len(bundles) < count and (shared := [bundle for bundle in bundles if bundle.family.common]):
                bundles.remove(costliest := max(shared))
                bundles += map(self._bundle, costliest.family.halves())
            if len(bundles) < count and not self.options.may_add_fillers:
                return None
            packed = [[bundle] for bundle in bundles] + [[] for _ in range(count - len(bundles))]
        return [packed[index] for index in _in_running_order(range(count), list(map(self._cost, packed)), in_flight)]

    def _cost(self, bundles: list[_Bundle]) -> float:
        costs = [bundle.cost for bundle in bundles]
        return len(costs) * max(costs, default=0) if self.padded.rectangular else sum(costs)

    def _measure_whole(self, ranks: list[MicroBatches]) -> Layout:
        """Return the layout of micro-batches that stock has made, which hold the trainer's fillers already."""
        if self.padded.rectangular:
            costs = [
                [len(numbers) * max(map(self.costs.__getitem__, numbers)) for numbers in micro_batches]
                for micro_batches in ranks
            ]
        else:
            costs = [
                [sum(map(self.costs.__getitem__, numbers)) for numbers in micro_batches] for micro_batches in ranks
            ]
        return Layout(ranks, list(map(self.padded.sizes, ranks)), costs)

    def _measure(self, packed: list[list[list[_Bundle]]]) -> Layout:
        ranks = [
            [[n for bundle in bundles for n in bundle.family.samples] for bundles in micro_batches]
            for micro_batches in packed
        ]
        sizes = [[self._size(*pair) for pair in zip(*plans, strict=True)] for plans in zip(packed, ranks, strict=True)]
        return Layout(ranks, sizes, [list(map(self._cost, micro_batches)) for micro_batches in packed])

    def _size(self, bundles: list[_Bundle], samples: list[int]) -> int:
        """Return a micro-batch's memory, in tokens. The model shares nothing where sharing would take more."""
        (whole,) = self.padded.sizes([samples]) if samples else (0,)
        if not (memory := self.options.token_memory) or len(bundles) == len(samples):
            return whole
        tokens = sum(map(self.padded.aligned.__getitem__, samples))
        shared = sum(self._shared_without_logits(bundle.family) for bundle in bundles)
        return min(whole, memory.of(whole, whole - rounded_up(tokens - shared, self.padded.total_multiple)))

    def _patch_peaks(self, ranks: list[MicroBatches]) -> list[int]:
        return _peaks(
            [[sum(map(self.patches.__getitem__, numbers)) for numbers in micro_batches] for micro_batches in ranks],
            self.in_flight,
        )

    def _fits(self, layout: Layout, in_flight: int) -> bool:
        """Return whether no run of micro-batches in flight holds more tokens or image patches than stock's does.

        More tokens are allowed up to the proven capacity.
        """
        peaks = enumerate(zip(_peaks(layout.sizes, in_flight), self.peaks, strict=False), 1)
        if any(peak > max(stock_peak, held * self.proven_capacity) for held, (peak, stock_peak) in peaks):
            return False
        return not self.patch_peaks[0] or all(map(int.__le__, self._patch_peaks(layout.ranks), self.patch_peaks))


def _duration(costs: Sequence[float], pipeline: Pipeline) -> float:
    """Return a pipeline's time: the sum of its micro-batches, and the costliest once more for each other stage."""
    return sum(costs) + cost.PER_MICRO_BATCH * len(costs) + pipeline.bubble * (max(costs) + cost.PER_MICRO_BATCH)


def _in_running_order(indices: Sequence[int], costs: Sequence[float], in_flight: int) -> list[int]:
    """Order micro-batches so that the costly ones are not in flight together.

    Every rank follows the same pattern, since expert parallelism keeps the ranks in step.
    """
    costliest_first = sorted(indices, key=costs.__getitem__, reverse=True)
    apart = -(-len(indices) // in_flight)
    return [index for start in range(apart) for index in costliest_first[start::apart]]


def _consecutive(counts: list[int]) -> list[list[int]]:
    numbers = itertools.count()
    return [list(itertools.islice(numbers, count)) for count in counts]


def _peaks(sizes: list[list[int]], in_flight: int) -> list[int]:
    """Return the most that any rank holds in 1, 2, ... micro-batches that follow one another."""
    by_rank = [[0, *itertools.accumulate(rank_sizes)] for rank_sizes in sizes]
    return [
        max(sums[-1] if held >= len(sums) else max(map(int.__sub__, sums[held:], sums)) for sums in by_rank)
        for held in range(1, in_flight + 1)
    ]
