"""Plans for moving, leaving out and sharing rows."""

import itertools
import random
from collections import Counter

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlpatch.planning import prefixes
from rlpatch.planning.padding import PaddedRows
from rlpatch.planning.regrouping import Outline, Pipeline, Rules, rearrange
from rlpatch.planning.sampling import sample
from rlpatch.trainers.results import with_images

PIPELINES = st.sampled_from([Pipeline(), Pipeline(2), Pipeline(4), Pipeline(2, 2, 2)])
TOKENS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(numpy.array), min_size=1, max_size=7)


@st.composite
def passes(draw):
    ranks, count, size = draw(st.integers(1, 4)), 2 * draw(st.integers(1, 4)), draw(st.integers(1, 4))
    dice, dead = random.Random(draw(st.integers(0, 999))), draw(st.sampled_from([0, 0.5, 1]))
    rows = []
    for _ in range(ranks * count * size):
        tokens = numpy.array(
            [dice.randrange(4)] * 300 + [dice.randrange(99) for _ in range(2 + dice.randrange(30) ** 2)]
        )
        rows.append(
            Outline(len(tokens), len(tokens) - 300, is_wanted=dice.random() >= dead, marks=prefixes.marks_of(tokens))
        )
    allowed = {name: draw(st.booleans()) for name in ("trades", "regroups", "recounts", "shares")}
    padding = PaddedRows((), alignment=draw(st.sampled_from([1, 8])))
    stock = numpy.arange(len(rows)).reshape(ranks, count, size).tolist()
    return rows, stock, Rules(padding, draw(PIPELINES), **allowed)


def flat(plan):
    return list(itertools.chain(*plan))


def most_in_flight(arrangement, held):
    return max(sum(sizes[start : start + held]) for sizes in arrangement.sizes for start in range(len(sizes)))


@given(passes())
def test_every_wanted_row_runs_once_and_no_sooner_or_larger_than_allowed(case):
    rows, stock, rules = case
    before, after = rearrange(rows, stock, rules)
    ran = Counter(row for plan in after.plans for row in flat(plan))
    assert set(ran.values()) == {1}
    assert all(number in ran for number, row in enumerate(rows) if row.is_wanted)
    (count,) = {len(plan) for plan in after.plans}
    assert count % rules.pipeline.multiple == 0
    assert all(itertools.chain(*after.plans))
    assert after.duration(rules.pipeline) <= before.duration(rules.pipeline)
    for held in range(1, rules.pipeline.in_flight + 1):
        assert most_in_flight(after, held) <= most_in_flight(before, held)
    assert rules.recounts or count == len(stock[0])
    assert rules.trades or all(set(flat(own)) <= set(flat(old)) for own, old in zip(after.plans, stock, strict=True))
    assert rules.regroups or sorted(flat(after.plans)) == sorted(flat(stock))
    assert after.plans == rearrange(rows, stock, rules)[1].plans


@pytest.mark.parametrize(("stages", "count"), [(1, 2), (16, 17)])
def test_short_rows_are_packed_unless_that_widens_a_pipelines_bubble(stages, count):
    rows = [Outline(16_000 if number == 0 else 1000) for number in range(17)]
    rules = Rules(PaddedRows(()), Pipeline(stages), regroups=True, recounts=True)
    assert len(rearrange(rows, [[[number] for number in range(17)]], rules)[1].plans[0]) == count


def test_rows_of_one_prompt_meet_in_one_micro_batch():
    texts = [numpy.array([number % 4] * 900 + [9 + number] * 100) for number in range(16)]
    rows = [Outline(1000, 100, marks=prefixes.marks_of(each)) for each in texts]
    stock = numpy.arange(16).reshape(2, 2, 4).tolist()
    _, chosen = rearrange(rows, stock, Rules(PaddedRows(()), trades=True, regroups=True, shares=True))
    assert [len({row % 4 for row in each}) for each in flat(chosen.plans)] == [1] * 4


@given(TOKENS, st.sampled_from([1, 4]))
def test_each_distinct_prefix_is_computed_once_and_spread_back_to_its_places(rows, alignment):
    widths = [len(row) + -len(row) % alignment for row in rows]
    found = prefixes.sharing_of(rows, widths, [len(row) // 2 for row in rows])
    at = [tuple(row[: place + 1]) for row, width in zip(rows, widths, strict=True) for place in range(width)]
    assert len(found.computed) == len(set(at))
    assert [at[place] for place in found.computed[found.spread]] == at
    assert len(found.scored) == sum(len(row) // 2 for row in rows)


@pytest.mark.parametrize(("shades", "computed"), [((1, 1), 6), ((1, 2), 12)], ids=["one image", "two images"])
def test_equal_ids_are_shared_only_if_their_images_are_equal(shades, computed):
    rows = [with_images(numpy.arange(6), {"pixel_values": torch.full((4, 3), shade)}) for shade in shades]
    assert len(prefixes.sharing_of(rows, [6, 6], [0, 0]).computed) == computed


def test_a_sample_gives_every_row_the_same_chance():
    lengths = [5, 900, 30, 30, 7, 400, 12, 60, 3, 250]
    picks = Counter(row for seed in range(4000) for row in sample(lengths, 0.3, random.Random(seed)))
    assert [picks[row] / 4000 for row in range(10)] == pytest.approx([0.3] * 10, abs=0.03)
