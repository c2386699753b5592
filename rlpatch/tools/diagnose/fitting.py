"""The statistics that the detectors share. All of them take time linear in the number of steps."""

import math
from dataclasses import dataclass

import numpy as np

from rlpatch.tools.diagnose.distributions import normal_quantile, student_tail
from rlpatch.tools.diagnose.table import Column, Indices, Steps

FEWEST_STEPS = 15  # after warm-up, for any judgement of a trend
LEAST_NOISE = 1e-3  # of a time; below this is rounding
BLOCK = 12  # steps that share a baseline
TOKEN_EXPONENT_SD = 0.5  # the prior is that time goes as tokens to the power 1, with this standard deviation


@dataclass(frozen=True)
class Trend:
    """How a time changes over a run, at equal tokens."""

    rows: Indices  # of the table, that were fitted
    rise: float  # of log time, from the youngest step to the oldest
    error: float  # the standard error of `rise`
    sigmas: float  # the rise over its error, as a z-score
    adjusted: Column  # each row's time at the run's usual token count

    @property
    def growth(self) -> float:
        """Return the rise as a fraction: 0.1 if the last step is 10% slower than the first."""
        return math.expm1(min(self.rise, 20))


def spread(values: Column) -> float:
    """Return a robust standard deviation, from the median absolute deviation."""
    return float(np.median(abs(values - np.median(values))) / normal_quantile(0.75))


def trend(steps: Steps, seconds: Column, per_token: bool = False) -> Trend | None:
    """Regress log time on the job's age and log tokens, with AR(1) noise. Return None if there are too few steps.

    With `per_token`, time is taken to be proportional to tokens, and their effect is not fitted.
    """
    load = np.ones(len(steps)) if steps.load is None else steps.load
    rows = np.flatnonzero(steps.steady & (seconds > 0) & (load > 0))
    if len(rows) < FEWEST_STEPS or not np.ptp(steps.age[rows]):
        return None
    tokens = np.log(load[rows] / np.median(load[rows]))
    age = (steps.age[rows] - steps.age[rows].min()) / np.ptp(steps.age[rows])
    terms = [np.ones(len(rows)), age]
    if not per_token and np.ptp(tokens) > 0:
        terms += [tokens, tokens**2] if np.ptp(tokens) > 0.4 else [tokens]  # attention and fixed costs bend the line
    design, values = np.array(terms), np.log(seconds[rows]) - tokens

    weights, noise = np.zeros(len(terms)), 0.0
    winsorized = values
    for _ in range(6):  # stalls are clipped, so that they neither tilt the line nor hide it
        weights, _ = _solve(design, winsorized, noise)
        fitted = np.einsum("i,ij", weights, design)
        noise = max(spread(values - fitted), LEAST_NOISE)
        fitted += np.median(values - fitted)
        winsorized = fitted + np.clip(values - fitted, -2.5 * noise, 2.5 * noise)

    rho = _autocorrelation(winsorized - fitted)
    weights, error = _solve(_whiten(design, rho), _whiten(winsorized, rho), noise * math.sqrt(1 - rho**2))
    dof = max(len(rows) * (1 - rho) / (1 + rho) - 1, 3)
    adjusted = np.exp(values - np.einsum("i,ij", weights[2:], design[2:]))
    return Trend(rows, float(weights[1]), error, _z_score(float(weights[1] / error), dof), adjusted)


def _solve(design: Column, values: Column, noise: float) -> tuple[Column, float]:
    """Return the least-squares weights, and the standard error of the second, which is the weight of age.

    A weak prior on the weights of tokens keeps the fit stable where tokens rise in step with age.
    """
    prior = np.diag([1e-12, 1e-12, *[(max(noise, LEAST_NOISE) / TOKEN_EXPONENT_SD) ** 2] * (len(design) - 2)])
    inverse = np.linalg.inv(np.einsum("ij,kj", design, design) + prior)  # einsum starts no BLAS threads
    weights = np.einsum("ik,k", inverse, np.einsum("ij,j", design, values))
    residuals = values - np.einsum("i,ij", weights, design)
    variance = max(float((residuals**2).sum()) / (len(values) - len(design)), LEAST_NOISE**2)
    return weights, math.sqrt(variance * abs(inverse[1, 1]))


def _autocorrelation(residuals: Column) -> float:
    """Return the residuals' lag-1 autocorrelation, corrected for its bias in a short series."""
    residuals = residuals - residuals.mean()
    observed = float((residuals[1:] * residuals[:-1]).sum() / max((residuals**2).sum(), 1e-30))
    return min(max(observed + (2 + 4 * observed) / len(residuals), 0.0), 0.97)  # a fitted line hides some of it


def _whiten(values: Column, rho: float) -> Column:
    """Remove AR(1) correlation along the last axis (the Prais-Winsten transform)."""
    first = values[..., :1] * math.sqrt(1 - rho**2)
    return np.concatenate([first, values[..., 1:] - rho * values[..., :-1]], axis=-1)


def _z_score(t: float, dof: float) -> float:
    """Return the z-score that has the same tail probability as this Student's t."""
    return math.copysign(normal_quantile(max(student_tail(t, dof), 1e-300)), t)


def baseline(values: Column, quantile: float = 0.5) -> Column:
    """Return the local level at each value: a quantile of each block of steps, interpolated between the blocks."""
    block = min(BLOCK, len(values))
    whole = len(values) // block
    blocks = np.vstack([values[: whole * block].reshape(whole, block), values[-block:]])
    middles = np.append(np.arange(whole) * block, len(values) - block) + (block - 1) / 2
    return np.asarray(np.interp(np.arange(len(values)), middles, np.quantile(blocks, quantile, axis=1)))


@dataclass(frozen=True)
class Excess:
    """How far each steady step lies above its neighbours, at equal tokens."""

    rows: Indices
    seconds: Column
    sigmas: Column


def excess(steps: Steps, seconds: Column) -> Excess | None:
    """Return how much longer each steady step took than its neighbours, or None if there are too few steps."""
    fitted = trend(steps, seconds)
    if fitted is None:
        return None
    level = np.log(fitted.adjusted)
    above = level - baseline(level, 0.4)  # under the median, since every second step may be slow
    # One of these lags steps over a short period, or seldom meets a long one.
    noise = min(spread(level[lag:] - level[:-lag]) for lag in range(1, 7)) / math.sqrt(2)
    return Excess(fitted.rows, seconds[fitted.rows] * -np.expm1(-above), above / max(noise, LEAST_NOISE))


def line(x: Indices, y: Column) -> tuple[float, float]:
    """Return a least-squares line's value at the smallest x, and its slope."""
    slope, start = np.polyfit(x - x.min(), y, 1) if np.ptp(x) else (0.0, y.mean())
    return float(start), float(slope)
