"""The statistics that detectors share. All of it is linear in the number of steps."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special  # not scipy.stats, which takes a second to import, also inside a job

from rlpatch.tools.diagnose.table import Column, Indices, Steps

FEWEST_STEPS = 15  # after warm-up, for any judgement of a trend
LEAST_NOISE = 1e-3  # of a time; below this is rounding
BLOCK = 12  # steps that share a baseline
TOKEN_POWER_DOUBT = 0.5  # time is taken to go as tokens to the power 1, give or take this


@dataclass(frozen=True)
class Trend:
    rows: Indices
    rise: float  # in the logarithm, from the youngest step to the oldest
    error: float
    sigmas: float  # the rise over its error, as a normal deviate
    adjusted: Column  # each row's time at the run's usual token count

    @property
    def growth(self) -> float:
        return math.expm1(min(self.rise, 20))


def spread(values: Column) -> float:
    """The standard deviation, as outliers do not move it."""
    return float(np.median(abs(values - np.median(values))) / special.ndtri(0.75))


def trend(steps: Steps, seconds: Column, per_token: bool = False) -> Trend | None:
    """How a time changes with the job's age at equal tokens: log time on age and log tokens, with AR(1) noise."""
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
    tamed = values
    for _ in range(6):  # stalls are pulled in, so that they neither tilt the line nor hide it
        weights, _ = _solve(design, tamed, noise)
        fitted = np.einsum("i,ij", weights, design)
        noise = max(spread(values - fitted), LEAST_NOISE)
        fitted += np.median(values - fitted)
        tamed = fitted + np.clip(values - fitted, -2.5 * noise, 2.5 * noise)

    memory = _autocorrelation(tamed - fitted)
    weights, error = _solve(_whiten(design, memory), _whiten(tamed, memory), noise * math.sqrt(1 - memory**2))
    freedom = max(len(rows) * (1 - memory) / (1 + memory) - 1, 3)
    adjusted = np.exp(values - np.einsum("i,ij", weights[2:], design[2:]))
    return Trend(rows, float(weights[1]), error, _as_normal(weights[1] / error, freedom), adjusted)


def _solve(design: Column, values: Column, noise: float) -> tuple[Column, float]:
    """Least squares, and the error of the second weight. A weak prior settles tokens that rise in step with age."""
    prior = np.diag([1e-12, 1e-12, *[(max(noise, LEAST_NOISE) / TOKEN_POWER_DOUBT) ** 2] * (len(design) - 2)])
    inverse = np.linalg.inv(np.einsum("ij,kj", design, design) + prior)  # einsum starts no BLAS threads
    weights = np.einsum("ik,k", inverse, np.einsum("ij,j", design, values))
    residuals = values - np.einsum("i,ij", weights, design)
    variance = max(float((residuals**2).sum()) / (len(values) - len(design)), LEAST_NOISE**2)
    return weights, math.sqrt(variance * abs(inverse[1, 1]))


def _autocorrelation(residuals: Column) -> float:
    residuals = residuals - residuals.mean()
    seen = float((residuals[1:] * residuals[:-1]).sum() / max((residuals**2).sum(), 1e-30))
    return min(max(seen + (2 + 4 * seen) / len(residuals), 0.0), 0.97)  # a fitted line hides some of it


def _whiten(values: Column, memory: float) -> Column:
    first = values[..., :1] * math.sqrt(1 - memory**2)
    return np.concatenate([first, values[..., 1:] - memory * values[..., :-1]], axis=-1)


def _as_normal(t: float, freedom: float) -> float:
    """The normal deviate that is as unlikely as this one of Student's."""
    return math.copysign(float(special.ndtri(max(special.stdtr(freedom, -abs(t)), 1e-300))), t)


def baseline(values: Column, quantile: float = 0.5) -> Column:
    """The level around each value."""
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
    fitted = trend(steps, seconds)
    if fitted is None:
        return None
    level = np.log(fitted.adjusted)
    above = level - baseline(level, 0.4)  # under the median, since every second step may be slow
    # One of these lags steps over a short period, or seldom meets a long one.
    noise = min(spread(level[lag:] - level[:-lag]) for lag in range(1, 7)) / math.sqrt(2)
    return Excess(fitted.rows, seconds[fitted.rows] * -np.expm1(-above), above / max(noise, LEAST_NOISE))


def line(x: Indices, y: Column) -> tuple[float, float]:
    """The least-squares line's value at the least x, and its slope."""
    slope, start = np.polyfit(x - x.min(), y, 1) if np.ptp(x) else (0.0, y.mean())
    return float(start), float(slope)


def chance_of(hits: int, draws: int, marked: int, among: int) -> float:
    """The logarithm of the chance that so many draws, or more, are marked ones."""
    counts = np.arange(hits, min(draws, marked) + 1)
    ways = _log_choose(marked, counts) + _log_choose(among - marked, draws - counts)
    return float(np.logaddexp.reduce(ways) - _log_choose(among, draws))


def _log_choose(n: int, k: Indices | int) -> Column:
    return np.asarray(special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1))
