"""A rank that the others wait for, and why. Ranks are compared by working time, since waiting evens out the rest."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.finding import COLLECTIONS, Doubt, Finding, duration, turn_on
from rlpatch.tools.diagnose.table import Column, Indices, Ranks, Steps

FEWEST_STEPS = 3
LEAST_SHARE = 0.02  # of a step
LEAST_TOKENS, LEAST_GC, LEAST_DEVICE, LEAST_STAGE = 0.10, 0.10, 0.15, 0.25  # of the other ranks' work
MOST_CELLS = 500_000  # steps times ranks; a longer run is sampled
TOKENS, DEVICE, LAST_STAGE = "more tokens", "a slow device", "the last pipeline stage"


@dataclass(frozen=True)
class Cohort:
    """Ranks that should take equally long, in the steady steps in which all of them reported."""

    ranks: Ranks
    rows: Indices
    places: Indices
    work: Column

    def figure(self, name: str) -> Column:
        """Return a figure as a matrix of the cohort's steps and ranks, with 0 where it was not logged."""
        matrix = self.ranks.figures.get(name)
        return np.zeros_like(self.work) if matrix is None else np.nan_to_num(matrix[np.ix_(self.rows, self.places)])

    def name(self, peer: int) -> str:
        """Return a rank's number and host, for a message."""
        process = self.ranks.processes[self.places[peer]]
        return f"Rank {process.rank}{f' on {process.host}' if process.host else ''}"


@dataclass(frozen=True)
class Lag:
    """How long the others wait for one rank of a cohort, and why."""

    peers: Cohort
    peer: int
    seconds: float  # in each step
    cause: str
    message: str
    fix: str
    likely: bool = False


def detect(steps: Steps) -> Iterator[Finding | Doubt]:
    """Yield the worst straggler for each cause: tokens, garbage collection, a slow device or an uneven pipeline."""
    ranks = steps.ranks
    if ranks is None or len(ranks.processes) < 2:
        return
    work = ranks.work(phases.COMPUTE)
    roles: dict[str, dict[int, list[int]]] = {}
    for place, process in enumerate(ranks.processes):
        if np.isfinite(work[:, place]).mean() > 0.5:
            role = process.role if process.position else ""
            roles.setdefault(role, {}).setdefault(process.position.get("pp", 0), []).append(place)
    lags: list[Lag] = []
    for stages in roles.values():
        groups = [_peers(steps, ranks, work, np.array(places)) for _, places in sorted(stages.items())]
        if any(len(peers.rows) < FEWEST_STEPS for peers in groups):
            yield Doubt("straggler", f"comparing ranks needs {FEWEST_STEPS} steps after warm-up from all of them")
            continue
        lags += _between_stages(groups)
        for peers in (peers for peers in groups if len(peers.places) > 1):
            lags += [*_tokens(steps, peers), *_collections(steps, peers), *_device(peers)]
    worst = {lag.cause: lag for lag in sorted(lags, key=lambda lag: lag.seconds)}
    yield from (_finding(steps, lag) for lag in worst.values() if lag.seconds >= LEAST_SHARE * steps.typical_s)


def _peers(steps: Steps, ranks: Ranks, work: Column, places: Indices) -> Cohort:
    rows = np.flatnonzero(steps.steady & np.isfinite(work[:, places]).all(axis=1))
    rows = rows[:: 1 + len(rows) * len(places) // MOST_CELLS]
    return Cohort(ranks, rows, places, work[np.ix_(rows, places)].astype(float))


def _others(matrix: Column, peer: int) -> Column:
    """Return each step's median over all ranks but this one."""
    return np.asarray(np.median(np.delete(matrix, peer, axis=1), axis=1))


def _tokens(steps: Steps, peers: Cohort) -> Iterator[Lag]:
    """Yield a lag if the rank with the most tokens works longer. That may be another rank in each step."""
    tokens, work = peers.figure("tokens"), peers.work - np.minimum(peers.figure("gc"), peers.work / 2)
    if not tokens.all():
        return
    fullest = tokens == tokens.max(axis=1, keepdims=True)  # with its tensor-parallel peers
    more = float(np.mean(tokens.max(axis=1) / tokens.mean(axis=1) - 1))
    behind = (work * fullest).sum(axis=1) / fullest.sum(axis=1) - work.mean(axis=1)
    sigmas = behind.mean() / max(behind.std(ddof=1), 1e-12) * len(behind) ** 0.5
    longer = float(np.median(behind / work.mean(axis=1)))
    if more < LEAST_TOKENS or longer < max(LEAST_TOKENS / 2, more / 5) or sigmas < 3:
        return
    peer = int((fullest * (tokens - tokens.mean(axis=1, keepdims=True))).sum(axis=0).argmax())
    message = (
        f"{peers.name(peer)} has the most tokens in {fullest[:, peer].mean():.0%} of steps. In a step the fullest rank "
        f"has {more:.0%} more than the mean, and works {longer:.0%} longer."
    )
    fix = turn_on(steps, "balance", "A few long samples outweigh the rest: use larger mini-batches or fewer DP ranks.")
    yield Lag(peers, peer, min(float(behind.mean()), more * float(work.mean())), TOKENS, message, fix)


def _collections(steps: Steps, peers: Cohort) -> Iterator[Lag]:
    """Yield a lag if ranks collect garbage unevenly in most steps. Occasional collections count as stalls instead."""
    collecting = peers.figure("gc")
    uneven = collecting.max(axis=1) - np.quantile(collecting, 0.5, axis=1, method="lower")
    if np.quantile(uneven / peers.work.mean(axis=1), 0.4) < LEAST_GC:
        return
    peer = int(collecting.sum(axis=0).argmax())
    often = float(np.mean(collecting.argmax(axis=1) == peer))
    message = (
        f"{peers.name(peer)} collects garbage the longest in {often:.0%} of steps. In a step the worst rank "
        f"collects for {duration(float(uneven.mean()))} more than the others."
    )
    fix = turn_on(steps, "gc", "Look for calls of `gc.collect()` in your own code, or lower `gc.every`.")
    yield Lag(peers, peer, float(uneven.mean()), COLLECTIONS, message, fix)


def _device(peers: Cohort) -> Iterator[Lag]:
    """Yield a lag if one rank is slower than tokens and collections explain, throughout or in the last third."""
    work, tokens = np.maximum(peers.work - peers.figure("gc"), peers.work / 100), np.maximum(peers.figure("tokens"), 1)
    more_tokens = tokens / np.median(tokens, axis=1, keepdims=True)
    for first in (0, len(work) * 2 // 3) if len(work) >= 30 else (0,):
        relative = (work / np.median(work, axis=1, keepdims=True) / np.maximum(more_tokens, 1))[first:]
        peer = int(np.median(relative, axis=0).argmax())
        expected = _others(work, peer) * np.maximum(tokens[:, peer] / _others(tokens, peer), 1) ** 1.3  # attention
        slower = work[:, peer] / expected - 1
        typical = float(np.median(slower[first:]))
        if typical < LEAST_DEVICE or np.quantile(slower[first:], 0.15) < typical / 3:
            continue
        since = f" in the last {len(work) - first:,} steps" if first else ""
        message = f"{peers.name(peer)} works {typical:.0%} longer than its peers at equal tokens{since}."
        fix = (
            "No flag fixes this. On that host, check `nvidia-smi -q -d PERFORMANCE,ECC` and what else uses its CPUs, "
            "or leave the node out."
        )
        yield Lag(peers, peer, float(np.mean(np.maximum(slower, 0) * expected)), DEVICE, message, fix, likely=True)
        return


def _between_stages(stages: list[Cohort]) -> Iterator[Lag]:
    """Yield a lag if one pipeline stage works much longer than the others."""
    if len(stages) < 2:
        return
    by_step = [np.quantile(peers.work - peers.figure("gc"), 0.5, axis=1, method="lower") for peers in stages]
    usual = [float(np.median(seconds)) for seconds in by_step]
    heaviest = int(np.argmax(usual))
    others = float(np.median(np.delete(usual, heaviest)))
    if others <= 0 or usual[heaviest] < (1 + LEAST_STAGE) * others or np.quantile(by_step[heaviest], 0.2) < others:
        return
    peers, last = stages[heaviest], heaviest == len(stages) - 1
    peer = int(peers.work.sum(axis=0).argmax())
    message = (
        f"{peers.name(peer)} is in {LAST_STAGE if last else f'pipeline stage {heaviest}'}, which works "
        f"{usual[heaviest] / others - 1:.0%} longer than the others."
    )
    if last:
        cause = LAST_STAGE
        message += " It also computes the logits and the loss."
        fix = "Give it fewer layers, with `num_layers_in_last_pipeline_stage` or `account_for_loss_in_pipeline_split`."
    else:
        cause = DEVICE if len(peers.places) == 1 else "an uneven pipeline"
        fix = "If the stages have equally many layers, check that host with `nvidia-smi -q -d PERFORMANCE`."
    yield Lag(peers, peer, usual[heaviest] - float(np.mean(usual)), cause, message, fix, likely=True)


def _finding(steps: Steps, lag: Lag) -> Finding:
    ranks, rows, place = lag.peers.ranks, lag.peers.rows, lag.peers.places[lag.peer]

    def behind(phase: str) -> float:
        seconds = np.nan_to_num(ranks.working[phase][rows]).mean(axis=0)
        return float(seconds[place] - np.median(np.delete(seconds, place)))

    phase = max([name for name in ranks.working if name in phases.COMPUTE] or ranks.working, key=behind)
    process = ranks.processes[place]
    evidence = {"seconds_per_step": lag.seconds, "steps": len(rows)}
    lost = lag.seconds * int(steps.steady.sum()) * steps.stride
    where = {"role": process.role, "host": process.host}
    return Finding(
        "straggler",
        fault=True,
        phase=phase,
        message=lag.message,
        fix=lag.fix,
        evidence={**evidence, **where},
        lost_s=lost,
        cause=lag.cause,
        likely=lag.likely,
        rank=process.rank,
    )
