"""The distributions that `diagnose` computes itself. The expected values are SciPy's."""

import math

import pytest

from rlpatch.tools.diagnose.distributions import hypergeom_logsf, student_quantile, student_tail


@pytest.mark.parametrize(
    ("t", "dof", "expected"),
    [
        (2.5, 3, 0.04385332350403278),
        (-0.3, 17.4, 0.38386580419506916),
        (12, 98.5, 2.773556577505142e-21),
        (4, 100_000, 3.1693998778597706e-05),
        (0, 5, 0.5),
        (math.inf, 5, 0),
    ],
)
def test_the_tail_of_students_t(t, dof, expected):
    assert student_tail(t, dof) == pytest.approx(expected, rel=1e-8, abs=0)


@pytest.mark.parametrize(
    ("dof", "expected"), [(1, 12.706204736174694), (4.7, 2.62072607535317), (250, 1.9694983934211532)]
)
def test_the_quantile_of_students_t(dof, expected):
    assert student_quantile(0.975, dof) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("hits", "draws", "marked", "population", "expected"),
    [(4, 5, 6, 100, -10.881233667728761), (30, 50, 400, 5000, -46.813123872558684), (4, 20, 50, 100, -4.043697287e-4)],
)
def test_the_hypergeometric_tail(hits, draws, marked, population, expected):
    assert hypergeom_logsf(hits, draws, marked, population) == pytest.approx(expected, rel=1e-8)
