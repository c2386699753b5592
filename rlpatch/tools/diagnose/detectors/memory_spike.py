"""Steps whose device memory peaks far above the others', and the micro-batch that did it."""

from collections.abc import Iterator

import numpy as np

from rlpatch.tools.diagnose.finding import Finding, size, turn_on
from rlpatch.tools.diagnose.fitting import baseline, spread
from rlpatch.tools.diagnose.table import Ranks, Steps

FEWEST_STEPS = 6
SETTLED = 3  # steps; before that the optimizer's state and the caches are still being made
LEAST_RISE, HIGH_RISE = 0.15, 0.5
LEAST_BYTES, LEAST_OF_DEVICE = 1 << 30, 0.05  # the first is for a device of unknown size
NEARLY_FULL = 0.9
CAUSE = "the logits and activations of one large micro-batch"


def detect(steps: Steps) -> Iterator[Finding]:
    """Yield the highest spike of device memory, with its rank and micro-batch if a run record gives them."""
    passes = steps.ranks.fullest if steps.ranks else []
    # What the patches spent on purpose is no spike.
    peaks = np.array(
        [event.figures["peak"] - event.figures.get("spent", 0) if event else np.nan for event in passes], float
    )
    by_pass = np.sum(peaks > 0) >= FEWEST_STEPS
    if not by_pass:
        peaks = steps.memory.get("device_peak", np.full(len(steps), np.nan))
    rows = np.flatnonzero((peaks > 0) & (peaks < 1e15) & (steps.age >= (1 if by_pass else SETTLED - 1)))
    if len(rows) < FEWEST_STEPS:
        return
    peaks = peaks[rows]
    if by_pass or np.mean(np.diff(peaks) < 0) > 0.1:
        usual = baseline(peaks)
        noise = 6 * spread(peaks - usual)
    else:  # the highest so far, in which a spike is a stair
        usual, noise = np.append(peaks[0], peaks[:-1]), 0.0
    capacity = steps.limits.get("device", float(np.fmin.reduce(steps.memory.get("device_total", peaks * np.nan))))
    least = LEAST_BYTES if np.isnan(capacity) else LEAST_OF_DEVICE * capacity
    if peaks.max() > capacity:  # the figures count unmapped memory, such as a sleeping vLLM's
        capacity = np.nan
    spikes = np.flatnonzero(peaks - usual > np.maximum(LEAST_RISE * usual, max(least, noise)))
    if not len(spikes):
        return

    worst = spikes[peaks[spikes].argmax()]
    peak, before, row = float(peaks[worst]), float(usual[worst]), int(rows[worst])
    message = f"Device memory peaks at {size(peak)} in step {steps.number[row]:,}, up from {size(before)}"
    message += "." if np.isnan(capacity) else f": {peak / capacity:.0%} of the device."
    if len(spikes) > 1:
        message += f" It is the highest of {len(spikes):,} spikes."
    evidence: dict[str, float] = {"peak": peak, "usual": before}
    phase, rank = "device", None
    if steps.ranks and by_pass and (event := steps.ranks.fullest[row]):
        phase, rank = event.label, steps.ranks.rank_of.get(event.process)
        message += f" That was rank {rank}'s {event.label} pass"
        if {"largest", "tokens"} <= event.figures.keys():
            evidence |= {"micro_batch": int(event.figures["largest"]), "tokens": event.figures["tokens"]}
            message += (
                f", whose fullest micro-batch, number {evidence['micro_batch']}, had {evidence['tokens']:,.0f} tokens"
            )
            message += f" against a usual {_usual_tokens(steps.ranks):,.0f}"
        message += "."
    fix = " ".join(turn_on(steps, patch, "").strip() for patch in ("logits", "pack")) if steps.patches else ""
    fix = fix or "Run with rlpatch, whose `logits` patch shrinks that peak, and whose `pack` holds the token budget."
    fix += " Lower the budget (`ppo_max_token_len_per_gpu`, `max_tokens_per_microbatch`) or `autotune.target`."
    fault = peak > NEARLY_FULL * capacity or peak > (1 + HIGH_RISE) * before
    yield Finding(
        "memory_spike",
        fault,
        phase,
        message,
        fix,
        evidence,
        cause=CAUSE,
        rank=rank,
        at=steps.number[rows[spikes]].tolist(),
    )


def _usual_tokens(ranks: Ranks) -> float:
    return float(np.median([event.figures["tokens"] for event in ranks.fullest if event and "tokens" in event.figures]))
