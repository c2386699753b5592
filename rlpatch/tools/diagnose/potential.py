"""Estimate what each patch would save of an unpatched run. docs/savings.md has the method."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rlpatch.batching.prefix_tree import SAVED_WORK
from rlpatch.planning.cost import TRAINING_PASSES
from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.finding import Finding
from rlpatch.tools.diagnose.table import Column, Steps, median
from rlpatch.tools.diagnose.zero_advantage import min_zero_advantage_share, samples_per_prompt

MAX_ZERO_ADVANTAGE = 0.9  # assumed: a job with more would hardly learn
BACKWARD = 1 - 1 / TRAINING_PASSES  # of a training pass
FOR_MEGATRON = "it is for Megatron, and this job is not on it"
UNSEEN = {
    "pack": "a log does not show the micro-batches",
    "overlap": "a log does not time gradient reduction apart",
}


@dataclass(frozen=True)
class Range:
    """The least and the most that a patch would save, as shares of the run's time, and the reason."""

    low: float
    high: float | None  # None where the log cannot tell
    why: str


@dataclass
class _Passes:
    """The shares of the run that each pass still takes, after the patches counted so far.

    Each is a pair: one share if every patch saves its least, and one if every patch saves its most.
    """

    update: Column
    old: Column  # the old log-prob pass
    reference: Column

    def take(self, why: str, update: Column, old: Column | float = 0.0, reference: Column | float = 0.0) -> Range:
        """Subtract a patch's saving and return it. Each argument is the least and the most that it saves of a pass."""
        parts = [self.update * update, self.old * old, self.reference * reference]
        self.update, self.old, self.reference = self.update - parts[0], self.old - parts[1], self.reference - parts[2]
        low, high = np.sum(parts, axis=0).tolist()
        return Range(low, high, why)


def could_save(steps: Steps, findings: Sequence[Finding]) -> dict[str, Any] | None:
    """Return each patch's range and their sum, or None if the run is patched or is not a GRPO trainer's."""
    is_patched = any(outcome.state.value != "disabled" for name, outcome in steps.patches.items() if name != "timing")
    if is_patched or "patched" in steps.signed or not steps.phases.keys() & {*phases.POLICY_UPDATE}:
        return None
    shares = steps.breakdown
    parts = (phases.POLICY_UPDATE, phases.LOG_PROBS[:2], phases.LOG_PROBS[2:])
    passes = _Passes(*(np.full(2, sum(shares.get(name, 0.0) for name in names)) for names in parts))
    ranges = {"skip": _skip(steps, passes), "prefix": _prefix(steps, passes), "balance": _balance(steps, passes)}
    for patch, kind in (("autograd_leak", "creep"), ("gc", "periodic_stall")):
        lost = sum(finding.lost_s or 0 for finding in findings if finding.kind == kind) / steps.run_s
        what = kind.replace("_", " ")
        ranges[patch] = Range(0.0, lost, f"if it is the cause of the {what}" if lost else f"no {what} was found")
    ranges |= {name: Range(0.0, None, why) for name, why in UNSEEN.items()}
    low, high = (
        sum(saving.low for saving in ranges.values()),
        min(sum(saving.high or 0 for saving in ranges.values()), 0.99),
    )
    whole = {"low": low, "high": high, "faster": [1 / (1 - low), 1 / (1 - high)]}
    return {"patches": {name: asdict(saving) for name, saving in ranges.items()}, "step": whole}


def _is_megatron(steps: Steps) -> bool | None:
    """Return whether the job trains on Megatron, or None if the log does not say."""
    strategy = steps.settings.get("model_engine") or steps.settings.get("strategy")
    return None if strategy is None else strategy == "megatron"


def _mini_batches(steps: Steps) -> float | None:
    """Return the number of optimizer steps per batch, or None if the log does not say."""
    batch = steps.setting("train_batch_size")
    mini = steps.setting("ppo_mini_batch_size") or steps.setting("policy_mini_batch_size")
    return max(batch / mini, 1) if batch and mini else None


def _skip(steps: Steps, passes: _Passes) -> Range:
    if (megatron := _is_megatron(steps)) is False:
        return Range(0.0, 0.0, FOR_MEGATRON)
    zero_advantage, mini_batches = min_zero_advantage_share(steps), _mini_batches(steps)
    least = 0.0 if zero_advantage is None else float(np.nan_to_num(median(zero_advantage)))
    reasons, unknown = [], []

    has_regularizer = steps.has_regularizer or steps.has_kl_reward
    if has_regularizer:
        update = np.zeros(2)
        reasons.append("with a KL term or an entropy bonus, every sample has a gradient")
    else:
        update = BACKWARD * np.array([least, max(least, MAX_ZERO_ADVANTAGE)])
    if zero_advantage is not None:
        reasons.append(f"at least {least:.0%} of the samples have zero advantage")
    elif not steps.has_kl_reward:
        unknown.append("how many samples have zero advantage")

    # The first mini-batch's old log-probs come from its training pass.
    if mini_batches:
        old = np.full(2, 1 / mini_batches)
    else:
        old = np.array([0.0, 1.0])
        unknown.append("the number of mini-batches")
    if steps.has_kl_reward:
        old = np.zeros(2)
    elif mini_batches:
        reasons.insert(0, "the first mini-batch needs no old log-prob pass")
    if "fwd_logprobs_values_reward" in steps.phases and steps.setting("use_kl_loss") != 0:
        old *= (0.5, 0.5 if has_regularizer else 1)  # SkyRL times the reference pass with it

    if megatron is None:
        update[0] = old[0] = 0
        unknown.append("the backend")
    if unknown:
        reasons.append(f"the log does not give {' or '.join(unknown)}")
    return passes.take("; ".join(reasons), update, old)


def _prefix(steps: Steps, passes: _Passes) -> Range:
    if (megatron := _is_megatron(steps)) is False:
        return Range(0.0, 0.0, FOR_MEGATRON)
    if not {"prompt_length", "response_length"} <= steps.figures.keys():
        return Range(0.0, None, "the log has no prompt lengths")
    prompt = median(
        steps.figures["prompt_length"] / (steps.figures["prompt_length"] + steps.figures["response_length"])
    )
    count = samples_per_prompt(steps)
    pairs_meet = megatron and steps.setting("use_dynamic_bsz") and _mini_batches(steps) == 1 and (count or 1) > 1
    least_shared, most_shared = 0.5 if pairs_meet else 0.0, 1 - 1 / count if count else 1.0
    share = np.nan_to_num(prompt) * SAVED_WORK * np.array([least_shared, most_shared])
    why = f"prompts are {prompt:.0%} of the tokens; the log does not show which samples share a micro-batch"
    return passes.take(why, share, share, share)


def _balance(steps: Steps, passes: _Passes) -> Range:
    if _is_megatron(steps) is False:
        return Range(0.0, 0.0, FOR_MEGATRON)
    if _mini_batches(steps) != 1 or not {"busiest_load", "mean_load"} <= steps.figures.keys():
        return Range(0.0, None, "a log does not show each optimizer step's imbalance")
    uneven = max(float(np.nan_to_num(1 - median(steps.figures["mean_load"] / steps.figures["busiest_load"]))), 0)
    return passes.take(f"with one mini-batch, the ranks' loads are within {uneven:.1%}", np.array([0, uneven]))
