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
from rlpatch.planning.padding import PaddedRows
from rlpatch.planning.sampling import sample

PIPELINES = st.sampled_from([Pipeline(), Pipeline(2), Pipeline(4), Pipeline(2, 2, 2)])
TOKENS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(numpy.array), min_size=1, max_size=7)
SWITCHES = ("rebalance", "repack", "minimize_count", "share_prefixes", "may_add_fillers")


def info_of(tokens, response):
    return SampleInfo(len(tokens), response, prefix_hashes=prefix_tree.prefix_hashes(numpy.array(tokens)))


@st.composite
def passes(draw):
    ranks, count, size = draw(st.integers(1, 4)), 2 * draw(st.integers(1, 4)), draw(st.integers(1, 4))
    dice, dead = random.Random(draw(st.integers(0, 999))), draw(st.sampled_from([0, 0.5, 1]))
    patches, infos = draw(st.sampled_from([0, 0, 500])), []
    for _ in range(ranks * count * size):
        response = [dice.randrange(99) for _ in range(2 + dice.randrange(30) ** 2)]
        info = info_of([dice.randrange(4)] * 300 + response, len(response))
        infos.append(info._replace(num_image_patches=dice.randrange(patches + 1)))
    options = PlanOptions(
        PaddedRows((), alignment=draw(st.sampled_from([1, 8])), total_multiple=draw(st.sampled_from([1, 16]))),
        draw(PIPELINES),
        token_memory=draw(st.sampled_from([None, prefix_tree.TokenMemory()])),
        **{name: draw(st.booleans()) for name in SWITCHES},
    )
    stock = numpy.arange(len(infos)).reshape(ranks, count, size).tolist()
    return infos, stock, options, [number for number in range(len(infos)) if dice.random() < dead]


def flat(lists):
    return list(itertools.chain(*lists))


def most_in_flight(sizes, held):
    return max(sum(own[start : start + held]) for own in sizes for start in range(len(own)))


def patches_of(layout, infos):
    return [[sum(infos[n].num_image_patches for n in numbers) for numbers in own] for own in layout.ranks]


@given(passes())
def test_every_sample_runs_once_and_no_plan_is_slower_or_larger_than_stocks(case):
    infos, stock, options, no_backward = case
    plan, pipeline = plan_pass(infos, stock, options, no_backward), options.pipeline
    assert sorted(flat(flat(flat(layout.ranks for layout in plan.layouts)))) == list(range(len(infos)))
    assert set(plan.main.rank_of) | set(no_backward) == set(range(len(infos)))
    assert plan.duration(pipeline) <= plan.stock.duration(pipeline)
    for layout in plan.layouts:
        (count,) = {len(own) for own in layout.ranks}
        assert count % pipeline.multiple == 0
        assert options.may_add_fillers or all(flat(layout.ranks))
        assert options.rebalance or layout.rank_of.items() <= plan.stock.rank_of.items()
        for held in range(1, (pipeline.in_flight if layout is plan.main else 1) + 1):
            assert most_in_flight(layout.sizes, held) <= most_in_flight(plan.stock.sizes, held)
            patches, stocks = patches_of(layout, infos), patches_of(plan.stock, infos)
            assert most_in_flight(patches, held) <= most_in_flight(stocks, held)
    assert options.minimize_count or plan.forward_only or no_backward or len(plan.main.ranks[0]) == len(stock[0])
    assert options.repack or sorted(flat(plan.main.ranks)) == sorted(flat(stock))
    assert plan == plan_pass(infos, stock, options, no_backward)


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
    assert [len({number % 4 for number in own}) for own in flat(plan.main.ranks)] == [1] * 4


def test_a_bucket_as_large_as_the_budget_is_not_overfilled_by_shared_samples():
    infos = [info_of([number // 8] * 3000 + [9 + number] * 500, 500) for number in range(32)]
    switches = dict.fromkeys(("repack", "minimize_count", "share_prefixes"), True)
    options = PlanOptions(PaddedRows((), total_multiple=16_384), token_memory=prefix_tree.TokenMemory(), **switches)
    plan = plan_pass(infos, [numpy.arange(32).reshape(8, 4).tolist()], options)
    assert max(3500 * len(own) for own in plan.main.ranks[0]) <= 16_384


def test_only_the_samples_that_even_out_the_ranks_move():
    infos = [SampleInfo(1000 if number < 32 else 500) for number in range(64)]
    stock = numpy.arange(64).reshape(2, 8, 4).tolist()
    plan = plan_pass(infos, stock, PlanOptions(PaddedRows(()), rebalance=True, repack=True))
    assert max(plan.loads()) < 1.02 * min(plan.loads())
    assert len(plan.main.rank_of.items() - plan.stock.rank_of.items()) <= 11


@given(TOKENS, st.sampled_from([1, 4]))
def test_each_distinct_prefix_is_computed_once_and_spread_back_to_its_places(rows, alignment):
    widths = [len(row) + -len(row) % alignment for row in rows]
    found = prefix_tree.sharing_of(rows, widths, [len(row) // 2 for row in rows])
    at = [tuple(row[: place + 1]) for row, width in zip(rows, widths, strict=True) for place in range(width)]
    assert len(found.computed) == len(set(at))
    assert [at[place] for place in found.computed[found.spread]] == at
    assert len(found.with_logits) == sum(len(row) // 2 for row in rows)


@pytest.mark.parametrize(("shades", "computed"), [((1, 1), 6), ((1, 2), 12)], ids=["one image", "two images"])
def test_equal_ids_are_shared_only_if_their_images_are_equal(shades, computed):
    adapter = SimpleNamespace(
        describe=lambda _: [SampleInfo(6), SampleInfo(6)],
        token_ids=lambda _: [numpy.arange(6)] * 2,
        images=lambda _: [{"pixel_values": torch.full((4, 3), shade)} for shade in shades],
    )
    rows = samples.sharable_ids(adapter, None, *samples.describe(adapter, [None], with_prefixes=True))
    assert len(prefix_tree.sharing_of(rows, [6, 6], [0, 0]).computed) == computed


def test_a_sample_gives_every_row_the_same_chance():
    lengths = [5, 900, 30, 30, 7, 400, 12, 60, 3, 250]
    picks = Counter(row for seed in range(4000) for row in sample(lengths, 0.3, random.Random(seed)))
    assert [picks[row] / 4000 for row in range(10)] == pytest.approx([0.3] * 10, abs=0.03)
