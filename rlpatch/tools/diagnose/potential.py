"""What each patch would take off a run that had none, as a range of shares. docs/savings.md has the method."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rlpatch.batching.prefix_tree import SAVED_WORK
from rlpatch.planning.cost import TRAINING_PASSES
from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.dead_groups import least_dead, samples_per_prompt
from rlpatch.tools.diagnose.finding import Finding
from rlpatch.tools.diagnose.table import Steps, median

MOST_DEAD = 0.9  # assumed: a job with more would hardly learn
BACKWARD = 1 - 1 / TRAINING_PASSES  # of a training pass
FOR_MEGATRON = "it is for Megatron, and this job is not on it"
UNSEEN = {
    "pack": "a log does not show the micro-batches",
    "overlap": "a log does not time gradient reduction apart",
}


@dataclass(frozen=True)
class Range:
    low: float
    high: float | None  # None where the log cannot tell
    why: str


@dataclass
class _Passes:
    """Shares of the run that are still there, if each patch saves its least and if it saves its most."""

    update: np.ndarray[Any, Any]
    old: np.ndarray[Any, Any]
    reference: np.ndarray[Any, Any]

    def take(self, why: str, update: Any = 0.0, old: Any = 0.0, reference: Any = 0.0) -> Range:
        """Each argument is the least and the most of that pass that goes."""
        parts = [self.update * update, self.old * old, self.reference * reference]
        self.update, self.old, self.reference = self.update - parts[0], self.old - parts[1], self.reference - parts[2]
        low, high = np.sum(parts, axis=0).tolist()
        return Range(low, high, why)


def could_save(steps: Steps, findings: Sequence[Finding]) -> dict[str, Any] | None:
    """None for a patched run, and for one that is not a GRPO trainer's."""
    is_patched = any(each.state.value != "disabled" for name, each in steps.patches.items() if name != "timing")
    if is_patched or "patched" in steps.signed or not steps.phases.keys() & {*phases.POLICY_UPDATE}:
        return None
    shares = steps.breakdown
    parts = (phases.POLICY_UPDATE, phases.LOG_PROBS[:2], phases.LOG_PROBS[2:])
    passes = _Passes(*(np.full(2, sum(shares.get(name, 0.0) for name in names)) for names in parts))
    ranges = {"skip": _skip(steps, passes), "prefix": _prefix(steps, passes), "balance": _balance(steps, passes)}
    for patch, kind in (("autograd_leak", "creep"), ("gc", "periodic_stall")):
        lost = sum(each.lost_s or 0 for each in findings if each.kind == kind) / steps.run_s
        what = kind.replace("_", " ")
        ranges[patch] = Range(0.0, lost, f"if it is the cause of the {what}" if lost else f"no {what} was found")
    ranges |= {name: Range(0.0, None, why) for name, why in UNSEEN.items()}
    low, high = sum(each.low for each in ranges.values()), min(sum(each.high or 0 for each in ranges.values()), 0.99)
    whole = {"low": low, "high": high, "faster": [1 / (1 - low), 1 / (1 - high)]}
    return {"patches": {name: asdict(each) for name, each in ranges.items()}, "step": whole}


def _is_megatron(steps: Steps) -> bool | None:
    strategy = steps.settings.get("model_engine") or steps.settings.get("strategy")
    return None if strategy is None else strategy == "megatron"


def _mini_batches(steps: Steps) -> float | None:
    batch = steps.setting("train_batch_size")
    mini = steps.setting("ppo_mini_batch_size") or steps.setting("policy_mini_batch_size")
    return max(batch / mini, 1) if batch and mini else None


def _skip(steps: Steps, passes: _Passes) -> Range:
    if (megatron := _is_megatron(steps)) is False:
        return Range(0.0, 0.0, FOR_MEGATRON)
    found, count = least_dead(steps), _mini_batches(steps)
    least = 0.0 if found is None else float(np.nan_to_num(median(found)))
    dead = np.array([least, max(least, MOST_DEAD)])
    in_loss = steps.setting("use_kl_loss") or steps.setting("entropy_coeff") or "kl_loss" in steps.figures
    first = np.array([1 / count if count else 0, 1 / (count or 1)])
    old = first * (not steps.setting("use_kl_in_reward"))
    if "fwd_logprobs_values_reward" in steps.phases and steps.setting("use_kl_loss") != 0:
        old *= (0.5, 0.5 if in_loss else 1)  # SkyRL times the reference pass with it
    unknown = ["how many rows are dead"] * (found is None) + ["the number of mini-batches"] * (not count)
    unknown += ["the backend"] * (megatron is None)
    why = ["a KL loss or an entropy bonus keeps dead rows in training"] * bool(in_loss)
    why += [f"at least {least:.0%} of the rows are dead"] * (found is not None)
    why += [f"the log does not give {' or '.join(unknown)}"] * bool(unknown)
    sure = np.array([bool(megatron), 1])
    return passes.take("; ".join(why), BACKWARD * dead * sure * (not in_loss), old * sure)


def _prefix(steps: Steps, passes: _Passes) -> Range:
    if (megatron := _is_megatron(steps)) is False:
        return Range(0.0, 0.0, FOR_MEGATRON)
    if not {"prompt_length", "response_length"} <= steps.figures.keys():
        return Range(0.0, None, "the log has no prompt lengths")
    prompt = median(
        steps.figures["prompt_length"] / (steps.figures["prompt_length"] + steps.figures["response_length"])
    )
    count = samples_per_prompt(steps)
    has_room = megatron and steps.setting("use_dynamic_bsz") and _mini_batches(steps) == 1 and (count or 1) > 1
    share = np.nan_to_num(prompt) * SAVED_WORK * np.array([0.5 * bool(has_room), 1 - 1 / (count or np.inf)])
    why = f"prompts are {prompt:.0%} of the tokens; the log does not show how many rows meet in a micro-batch"
    return passes.take(why, share, share, share)


def _balance(steps: Steps, passes: _Passes) -> Range:
    if _is_megatron(steps) is False:
        return Range(0.0, 0.0, FOR_MEGATRON)
    if _mini_batches(steps) != 1 or not {"busiest_load", "mean_load"} <= steps.figures.keys():
        return Range(0.0, None, "a log does not show each optimizer step's imbalance")
    uneven = max(float(np.nan_to_num(1 - median(steps.figures["mean_load"] / steps.figures["busiest_load"]))), 0)
    return passes.take(f"with one mini-batch, the ranks' loads are within {uneven:.1%}", np.array([0, uneven]))
