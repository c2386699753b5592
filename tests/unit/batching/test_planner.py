"""Plans for moving, leaving out and sharing samples."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlpatch.batching import prefix_tree, samples
from rlpatch.batching.interfaces import Pipeline, SampleInfo
from rlpatch.batching.planner import PlanOptions, plan_pass
from rlpatch.planning.budget import UNLIMITED
from rlpatch.planning.padding import PaddedRows, rounded_up
from rlpatch.planning.sampling import sample

PIPELINES = st.sampled_from([Pipeline(), Pipeline(2), Pipeline(4), Pipeline(2, 2, 2)])
TOKENS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(numpy.array), min_size=1, max_size=7)
PROMPT = 300  # tokens
BUDGETS = st.just(UNLIMITED) | st.integers(500, 4000)
TOKEN_MEMORIES = st.builds(prefix_tree.TokenMemory, st.sampled_from([1.1, 1.2]), st.sampled_from([0.35, 0.75, 1.0]))
SWITCHES = ("rebalance", "repack", "minimize_count", "share_prefixes", "may_add_fillers")


def info_of(tokens, response):
    return SampleInfo(len(tokens), response, prefix_hashes=prefix_tree.prefix_hashes(numpy.array(tokens)))


@st.composite
def passes(draw):
    """Draw a pass of samples from four prompts, stock's micro-batches, the options, and the zero-advantage samples."""
    ranks, count, size = draw(st.integers(1, 4)), 2 * draw(st.integers(1, 4)), draw(st.integers(1, 4))
    rng, zero_advantage = random.Random(draw(st.integers(0, 999))), draw(st.sampled_from([0, 0.5, 1]))
    patches, infos = draw(st.sampled_from([0, 0, 500])), []
    for _ in range(ranks * count * size):
        response = [rng.randrange(99) for _ in range(2 + rng.randrange(30) ** 2)]
        info = info_of([rng.randrange(4)] * PROMPT + response, len(response))
        infos.append(info._replace(num_image_patches=rng.randrange(patches + 1)))
    options = PlanOptions(
        PaddedRows((), alignment=draw(st.sampled_from([1, 8])), total_multiple=draw(st.sampled_from([1, 16]))),
        draw(PIPELINES),
        token_memory=draw(st.none() | TOKEN_MEMORIES),
        budget=draw(BUDGETS),
        configured_budget=draw(BUDGETS),
        proven_capacity=draw(st.just(0) | st.integers(500, 8000)),
        image_patch_cost=draw(st.sampled_from([0, 0.5])),
        **{name: draw(st.booleans()) for name in SWITCHES},
    )
    stock = numpy.arange(len(infos)).reshape(ranks, count, size).tolist()
    return infos, stock, options, [number for number in range(len(infos)) if rng.random() < zero_advantage]


def flat(lists):
    return list(itertools.chain(*lists))


def most_in_flight(sizes, held):
    return max(sum(rank[start : start + held]) for rank in sizes for start in range(len(rank)))


def patches_of(layout, infos):
    return [[sum(infos[n].num_image_patches for n in numbers) for numbers in rank] for rank in layout.ranks]


def memory_of(numbers, infos, options):
    """Return a micro-batch's memory from its real prompts, without the planner's bundles or hashes of prefixes."""
    padding = options.padding
    tokens = sum(rounded_up(infos[number].length, padding.alignment) for number in numbers)
    whole = rounded_up(tokens, padding.total_multiple)
    if not (options.share_prefixes and options.token_memory):
        return whole
    prompts = {infos[number].prefix_hashes[: prefix_tree.HASH_BYTES] for number in numbers}  # by their first token
    computed = rounded_up(tokens - (len(numbers) - len(prompts)) * (PROMPT - 1), padding.total_multiple)
    return min(whole, options.token_memory.of(whole, whole - computed))


def fullest_with_several_samples(layout):
    pairs = zip(flat(layout.ranks), flat(layout.sizes), strict=True)
    return max((size for numbers, size in pairs if len(numbers) > 1), default=0)


@given(passes())
def test_every_sample_runs_once_and_only_the_allowed_things_change(case):
    infos, stock, options, no_backward = case
    plan = plan_pass(infos, stock, options, no_backward)
    assert sorted(flat(flat(flat(layout.ranks for layout in plan.layouts)))) == list(range(len(infos)))
    assert set(plan.main.rank_of) | set(no_backward) == set(range(len(infos)))
    for layout in plan.layouts:
        (count,) = {len(rank) for rank in layout.ranks}
        assert count % options.pipeline.multiple == 0
        if not options.may_add_fillers:
            assert all(flat(layout.ranks))
        if not options.rebalance:
            assert layout.rank_of.items() <= plan.stock.rank_of.items()
    if not (options.minimize_count or no_backward):
        assert len(plan.main.ranks[0]) == len(stock[0])
    if not options.repack:
        assert sorted(flat(plan.main.ranks)) == sorted(flat(stock))
    assert plan == plan_pass(infos, stock, options, no_backward)


@given(passes())
def test_no_plan_is_slower_than_stocks_unless_that_exceeds_the_budget(case):
    infos, stock, options, no_backward = case
    plan = plan_pass(infos, stock, options, no_backward)
    if plan.duration(options.pipeline) > plan.stock.duration(options.pipeline):
        assert fullest_with_several_samples(plan.main) <= options.budget < fullest_with_several_samples(plan.stock)


@given(passes())
def test_no_plan_needs_more_memory_than_stocks_or_than_is_proven_to_fit(case):
    infos, stock, options, no_backward = case
    plan = plan_pass(infos, stock, options, no_backward)
    for layout in plan.layouts:
        for numbers, size in zip(flat(layout.ranks), flat(layout.sizes), strict=True):
            assert memory_of(numbers, infos, options) <= size
        if not plan.is_whole:
            assert fullest_with_several_samples(layout) <= options.budget
        for held in range(1, (options.pipeline.in_flight if layout is plan.main else 1) + 1):
            allowed = max(most_in_flight(plan.stock.sizes, held), held * options.proven_capacity)
            assert most_in_flight(layout.sizes, held) <= allowed
            patches, stock_patches = patches_of(layout, infos), patches_of(plan.stock, infos)
            assert most_in_flight(patches, held) <= most_in_flight(stock_patches, held)


@given(passes(), st.integers(1300, 3000))
def test_micro_batches_that_stock_overfilled_are_brought_within_the_budget(case, budget):
    infos, stock, options, _ = case
    switches = dict.fromkeys(("repack", "minimize_count", "may_add_fillers"), True)
    options = PlanOptions(options.padding, options.pipeline, rebalance=options.rebalance, budget=budget, **switches)
    infos = [info._replace(num_image_patches=0) for info in infos]
    assert max(flat(plan_pass(infos, stock, options).main.sizes)) <= budget


@pytest.mark.parametrize(("stages", "count"), [(1, 2), (16, 17)])
def test_short_samples_are_packed_unless_that_widens_a_pipelines_bubble(stages, count):
    infos = [SampleInfo(16_000 if number == 0 else 1000) for number in range(17)]
    options = PlanOptions(PaddedRows(()), Pipeline(stages), repack=True, minimize_count=True)
    assert len(plan_pass(infos, [[[number] for number in range(17)]], options).main.ranks[0]) == count


def test_samples_of_one_prompt_meet_in_one_micro_batch():
    infos = [info_of([number % 4] * 900 + [9 + number] * 100, 100) for number in range(16)]
    stock = numpy.arange(16).reshape(2, 2, 4).tolist()
    plan = plan_pass(infos, stock, PlanOptions(PaddedRows(()), rebalance=True, repack=True, share_prefixes=True))
    assert [len({number % 4 for number in numbers}) for numbers in flat(plan.main.ranks)] == [1] * 4


def test_a_bucket_as_large_as_the_budget_is_not_overfilled_by_shared_samples():
    infos = [info_of([number // 8] * 3000 + [9 + number] * 500, 500) for number in range(32)]
    switches = dict.fromkeys(("repack", "minimize_count", "share_prefixes"), True)
    options = PlanOptions(PaddedRows((), total_multiple=16_384), token_memory=prefix_tree.TokenMemory(), **switches)
    plan = plan_pass(infos, [numpy.arange(32).reshape(8, 4).tolist()], options)
    assert max(3500 * len(numbers) for numbers in plan.main.ranks[0]) <= 16_384


def test_only_the_samples_that_even_out_the_ranks_move():
    infos = [SampleInfo(1000 if number < 32 else 500) for number in range(64)]
    stock = numpy.arange(64).reshape(2, 8, 4).tolist()
    plan = plan_pass(infos, stock, PlanOptions(PaddedRows(()), rebalance=True, repack=True))
    assert max(plan.loads()) < 1.02 * min(plan.loads())
    assert len(plan.main.rank_of.items() - plan.stock.rank_of.items()) <= 11


@given(TOKENS, st.sampled_from([1, 4]))
def test_each_distinct_prefix_is_computed_once_and_spread_back_to_its_positions(token_ids, alignment):
    widths = [len(ids) + -len(ids) % alignment for ids in token_ids]
    sharing = prefix_tree.sharing_of(token_ids, widths, [len(ids) // 2 for ids in token_ids])
    prefixes = [
        tuple(ids[: position + 1]) for ids, width in zip(token_ids, widths, strict=True) for position in range(width)
    ]
    assert len(sharing.computed) == len(set(prefixes))
    assert [prefixes[position] for position in sharing.computed[sharing.spread]] == prefixes
    assert len(sharing.with_logits) == sum(len(ids) // 2 for ids in token_ids)


@given(TOKENS, st.sampled_from([1, 4]), st.integers(0, 3))
def test_each_computed_query_sees_exactly_its_own_prefix_under_the_bottom_right_mask(token_ids, alignment, padding):
    widths = [len(ids) + -len(ids) % alignment for ids in token_ids]
    sharing = prefix_tree.sharing_of(token_ids, widths, [0] * len(widths))
    keys, query_lengths, key_lengths = prefix_tree.segments_of(sharing, len(sharing.computed) + padding)
    seen = [
        own_keys[: len(own_keys) - later].tolist()
        for own_keys, queries in zip(numpy.split(keys, key_lengths.cumsum()), query_lengths, strict=False)
        for later in reversed(range(queries))
    ]
    starts = sharing.starts[numpy.searchsorted(sharing.starts, sharing.computed, side="right") - 1]
    assert seen[: len(starts)] == [
        list(range(start, place + 1)) for start, place in zip(starts, sharing.computed, strict=True)
    ]
    assert len(seen) == len(starts) + padding
    assert all(seen)


@pytest.mark.parametrize(("shades", "computed"), [((1, 1), 6), ((1, 2), 12)], ids=["one image", "two images"])
def test_equal_ids_are_shared_only_if_their_images_are_equal(shades, computed):
    adapter = SimpleNamespace(
        describe=lambda _: [SampleInfo(6), SampleInfo(6)],
        token_ids=lambda _: [numpy.arange(6)] * 2,
        images=lambda _: [{"pixel_values": torch.full((4, 3), shade)} for shade in shades],
    )
    token_ids = samples.sharable_ids(adapter, None, *samples.describe(adapter, [None], with_prefixes=True))
    assert len(prefix_tree.sharing_of(token_ids, [6, 6], [0, 0]).computed) == computed


def test_sampling_gives_every_sample_the_same_chance():
    lengths = [5, 900, 30, 30, 7, 400, 12, 60, 3, 250]
    picks = Counter(index for seed in range(4000) for index in sample(lengths, 0.3, random.Random(seed)))
    assert [picks[index] / 4000 for index in range(10)] == pytest.approx([0.3] * 10, abs=0.03)
