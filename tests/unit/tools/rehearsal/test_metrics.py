"""Which differences between two runs' metrics count as rounding."""

import math

import pytest

from rlpatch.tools.rehearsal import metrics


@pytest.mark.parametrize(
    ("name", "stock", "patched", "differs"),
    [
        ("is_std", 2**-11, 0.0, False),  # the root of two rounding steps of fp32
        ("is_mean", 2**-11, 0.0, True),
        ("is_std", 1e-3, 0.0, True),
        ("is_std", 0.1, 0.1001, True),
        ("is_std", 0.0, math.nan, True),
    ],
)
def test_only_a_deviation_near_zero_may_differ_by_the_root_of_a_rounding_step(name, stock, patched, differs):
    assert bool(metrics.differences({name: stock}, {name: patched}, 1e-5)) == differs
