import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlpatch.planning import packing
from rlpatch.planning.padding import PaddedRows

PADDED = st.builds(
    PaddedRows,
    lengths=st.lists(st.integers(1, 100), min_size=1, max_size=40),
    alignment=st.sampled_from([1, 2, 16]),
    total_multiple=st.sampled_from([1, 32]),
    rectangular=st.booleans(),
    filler_rows=st.booleans(),
)


@pytest.mark.parametrize(
    ("padding", "sizes"),
    [
        ({}, [13, 9]),
        ({"alignment": 4}, [20, 12]),
        ({"total_multiple": 8}, [16, 16]),
        ({"alignment": 4, "filler_rows": True}, [20, 20]),
        ({"rectangular": True}, [18, 9]),
        ({"rectangular": True, "least_width": 10}, [30, 10]),
        ({"rectangular": True, "filler_rows": True}, [18, 27]),
    ],
)
def test_sizes_count_each_kind_of_padding(padding, sizes):
    assert PaddedRows([2, 5, 6, 9], **padding).sizes([[0, 1, 2], [3]]) == sizes


@settings(max_examples=500)
@given(PADDED, st.integers(32, 400), st.data())
def test_at_any_count_only_a_lone_sample_passes_the_budget(samples, budget, data):
    fewest = samples.fewest(budget)
    count = data.draw(st.integers(1, len(samples.lengths)))
    plan = samples.spread(fewest, count, budget)
    assert (len(plan), sorted(sample for batch in plan for sample in batch)) == (
        count,
        list(range(len(samples.lengths))),
    )
    for candidate in (fewest, plan) if count >= len(fewest) else (fewest,):
        assert all(
            len(batch) == 1 or size <= budget for batch, size in zip(candidate, samples.sizes(candidate), strict=True)
        )


@pytest.mark.parametrize(
    "padding",
    [
        {"alignment": 4, "filler_rows": True},
        {"alignment": 512, "filler_rows": True},
        {"alignment": 16, "total_multiple": 3000},
        {"rectangular": True},
        {"rectangular": True, "least_width": 8000},
    ],
    ids=str,
)
def test_a_plan_that_ignores_the_padding_overflows_and_this_one_does_not(padding):
    rng, blind, aware = random.Random(0), [], []
    for _ in range(20):
        samples = PaddedRows([min(int(rng.lognormvariate(7, 1)) + 1, 8000) for _ in range(128)], **padding)
        blind += samples.sizes(packing.pack(samples.lengths, 16384))
        fewest = samples.fewest(16384)
        aware += samples.sizes(samples.spread(fewest, len(fewest), 16384))
    assert max(aware) <= 16384 < max(blind)
