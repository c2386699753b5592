import itertools
import math

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlpatch
from rlpatch.planning import cost, packing, steps
from rlpatch.planning.balancing import lower_bound

balance, pack = rlpatch.planning.balance, rlpatch.planning.pack
LENGTHS = st.lists(st.integers(0, 100), min_size=1, max_size=40)


def samples_of(plan):
    return sorted(sample for samples in plan for sample in samples)


def totals(plan, values):
    return [sum(values[sample] for sample in samples) for samples in plan]


@given(LENGTHS | st.lists(st.floats(0, 1e12), min_size=1, max_size=40), st.integers(1, 9))
def test_balance_places_each_sample_once_in_equal_counts_and_always_alike(costs, ranks):
    plan = balance(costs, ranks)
    assert samples_of(plan) == list(range(len(costs)))
    assert [len(samples) for samples in plan] == [len(range(rank, len(costs), ranks)) for rank in range(ranks)]
    assert plan == balance(tuple(costs), ranks)


@given(st.lists(st.integers(0, 100), min_size=6, max_size=6), st.sampled_from([2, 3]))
def test_the_lower_bound_is_one_and_balance_is_near_the_best(costs, ranks):
    per_rank = 6 // ranks
    best = min(
        max(sum(p[r * per_rank : (r + 1) * per_rank]) for r in range(ranks)) for p in itertools.permutations(costs)
    )
    assert lower_bound(costs, [per_rank] * ranks) <= best <= max(totals(balance(costs, ranks), costs)) <= 1.1 * best


@given(LENGTHS, st.integers(1, 250), st.data())
def test_no_micro_batch_is_empty_or_over_budget_at_any_count(lengths, budget, data):
    fewest = pack(lengths, budget)
    count = data.draw(st.integers(len(fewest), len(lengths)))
    more = packing.even_out(packing.tightest(lengths, budget), count, lengths, cost.work(lengths, 50), budget)
    assert (len(more), fewest) == (count, pack(lengths, budget))
    for plan in (fewest, more):
        assert samples_of(plan) == list(range(len(lengths)))
        assert all(
            len(samples) == 1 or (samples and total <= budget)
            for samples, total in zip(plan, totals(plan, lengths), strict=True)
        )


def test_fractional_lengths_stay_within_the_budget():
    generator = numpy.random.default_rng(0)
    for count in generator.integers(4, 13, size=2000):
        lengths = (generator.integers(0, 800, size=count) / 8).tolist()
        assert max(totals(pack(lengths, 100), lengths)) <= 100


def test_pack_makes_few_and_even_micro_batches():
    lengths = [5, 5, 4, 4, 3, 3, 3, 3]
    assert totals(pack(lengths, 10), lengths) == [10, 10, 10]  # first fit, longest first, needs four
    assert totals(pack([1] * 12, 10), [1] * 12) == [6, 6]
    assert sorted(pack([3, 50, 4], 10)) == [[0, 2], [1]]


@pytest.mark.parametrize("convert", [numpy.array, torch.tensor, iter, lambda values: list(torch.tensor(values))])
def test_arrays_and_tensors_give_the_same_plans(convert):
    values = [7, 1, 4, 4]
    assert (balance(convert(values), 2), pack(convert(values), 8)) == (balance(values, 2), pack(values, 8))


@pytest.mark.parametrize("planner", [balance, pack])
@pytest.mark.parametrize(
    ("values", "number", "message"),
    [
        ([], 2, "is empty"),
        ([1, -1], 2, r"\[1\] is -1"),
        ([math.nan], 2, r"\[0\] is nan"),
        (["3"], 2, r"\[0\] is '3'"),
        ([1], 0, "at least 1, not 0"),
        ([1], 1.5, "whole number"),
    ],
)
def test_bad_input_names_its_cause(planner, values, number, message):
    with pytest.raises(ValueError, match=message):
        planner(values, number)


@st.composite
def schedules(draw):
    ranks, size, count, epochs = (draw(st.integers(1, most)) for most in (4, 4, 3, 3))
    shard, schedule = size * count, []
    for _ in range(epochs):
        drawn = [draw(st.permutations(range(rank * shard, (rank + 1) * shard))) for rank in range(ranks)]
        schedule += [[samples[step * size : (step + 1) * size] for samples in drawn] for step in range(count)]
    return draw(st.lists(st.integers(0, 100), min_size=ranks * shard, max_size=ranks * shard)), schedule


@given(schedules())
def test_every_optimizer_step_keeps_its_samples_and_is_never_slower(case):
    costs, schedule = case
    order = steps.reorder(costs, schedule)
    for step in schedule:
        assert sorted(order[position] for position in samples_of(step)) == samples_of(step)
    assert steps.imbalance(costs, schedule, order) <= steps.imbalance(costs, schedule, range(len(costs))) + 1e-12


def test_shuffled_epochs_are_improved_too():
    generator = numpy.random.default_rng(0)
    costs = generator.lognormal(0, 1, 512).tolist()
    epochs = [
        [(generator.permutation(128) + 128 * rank).reshape(4, 32).tolist() for rank in range(4)] for _ in range(2)
    ]
    schedule = [list(step) for epoch in epochs for step in zip(*epoch, strict=True)]
    assert steps.imbalance(costs, schedule, range(512)) > 1.15
    assert steps.imbalance(costs, schedule, steps.reorder(costs, schedule)) < 1.03


def test_shuffled_epochs_that_start_nearly_even_are_still_improved():
    costs = [8, 9, 15, 17, 32, 54, 68, 84, 104, 79, 65, 32, 18, 15, 12, 9]
    costs += [8, 9, 13, 16, 20, 57, 66, 89, 109, 69, 62, 47, 19, 16, 11, 9]
    draws = [[9, 13, 2, 1, 4, 8, 7, 5], [10, 15, 0, 6, 14, 12, 11, 3]]
    draws += [[3, 0, 15, 14, 6, 10, 9, 7], [8, 13, 1, 12, 11, 2, 4, 5]]
    schedule = [[draw, [16 + position for position in draw]] for draw in draws]  # as when the ranks share a seed
    before = steps.imbalance(costs, schedule, range(32))
    assert steps.imbalance(costs, schedule, steps.reorder(costs, schedule, 2)) < before < 1.02


def test_the_cost_comes_from_the_models_config():
    dense = {
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "intermediate_size": 128,
        "vocab_size": 10,
    }
    assert cost.crossover_of(dense) == (4 * 64 * 64 + 3 * 64 * 128 + 64 * 10 / 2) / 64
    assert cost.crossover_of({"text_config": dense}) == cost.crossover_of(dense)
    assert cost.crossover_of(dense | {"num_experts_per_tok": 2, "moe_intermediate_size": 64}) == cost.crossover_of(
        dense
    )
    assert cost.crossover_of({}) is None
    assert cost.work([0, 100], crossover=100) == [0, 200]
