"""The few probability distributions that a diagnosis needs. SciPy has them too, but is 125 MB on every node."""

import math
from statistics import NormalDist

import numpy as np

normal_quantile = NormalDist().inv_cdf


def student_tail(t: float, dof: float) -> float:
    """Return the probability that Student's t, with `dof` degrees of freedom, is above `abs(t)`."""
    square = t * t
    if square == 0:
        return 0.5
    if math.isinf(square):
        return 0.0
    # Both are computed directly, since `1 - x` would lose the digits of a small t.
    x, complement = dof / (dof + square), square / (dof + square)
    if x < (dof + 2) / (dof + 5):
        return _incomplete_beta(dof / 2, 0.5, x, complement) / 2
    return (1 - _incomplete_beta(0.5, dof / 2, complement, x)) / 2


def student_quantile(probability: float, dof: float) -> float:
    """Return the value below which Student's t lies with this probability, which must be from 0.5 to below 1."""
    low, high = 0.0, 1.0
    while student_tail(high, dof) > 1 - probability:
        low, high = high, 2 * high
    for _ in range(60):
        middle = (low + high) / 2
        if student_tail(middle, dof) > 1 - probability:
            low = middle
        else:
            high = middle
    return high


def _incomplete_beta(a: float, b: float, x: float, complement: float) -> float:
    """Return the regularized incomplete beta function I_x(a, b), where `complement` is `1 - x`.

    This evaluates its continued fraction by Lentz's method, which converges quickly for x < (a + 1) / (a + b + 2).
    """
    if x == 0:
        return 0.0
    fraction, numerator_ratio, denominator_ratio = 1.0, 1.0, 0.0
    for term in range(1, 1000):
        m = term // 2
        if term % 2:
            coefficient = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        else:
            coefficient = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        denominator_ratio = 1 / (1 + coefficient * denominator_ratio)
        numerator_ratio = 1 + coefficient / numerator_ratio
        fraction *= numerator_ratio * denominator_ratio
        if abs(numerator_ratio * denominator_ratio - 1) < 1e-15:
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log(complement) - log_beta) / (a * fraction)


def hypergeom_logsf(hits: int, draws: int, marked: int, population: int) -> float:
    """Return the log of the probability that at least `hits` of the draws, without replacement, are marked."""
    log_ways = [
        _log_choose(marked, count) + _log_choose(population - marked, draws - count)
        for count in range(hits, min(draws, marked) + 1)
    ]
    return float(np.logaddexp.reduce(log_ways)) - _log_choose(population, draws)


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
