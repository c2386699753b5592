"""Log-prob passes that take about as long as the update, though they have no backward pass."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlpatch.planning.cost import TRAINING_PASSES
from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.detectors.shares import LEAST_S, if_large
from rlpatch.tools.diagnose.finding import Finding, duration
from rlpatch.tools.diagnose.table import Column, Steps, median

SLOW = 0.75  # of the update's time. Healthy public runs reach 0.5
FEWEST_STEPS = 2
LOW_MFU = 0.1
FIX = (
    "Raise the log-prob passes' micro-batch size or token budget, and turn `param_offload` off if memory allows. "
    "If that changes nothing, sample a worker with `py-spy`: the time is likely spent on the host."
)


def detect(steps: Steps) -> Iterator[Finding]:
    """Yield a finding if a forward-only pass takes three quarters of the update's time or more.

    Only the policy's own pass can be a fault, since the reference may be another model.
    """
    update = _unpatched_update(steps)
    if update is None or steps.steady.sum() < FEWEST_STEPS:
        return
    timers = {name: steps.phases[name] for name in phases.LOG_PROBS if name in steps.phases}
    ratios = {name: median((seconds / _passes(steps, name) / update)[steps.steady]) for name, seconds in timers.items()}
    slow = sorted((name for name in ratios if ratios[name] >= SLOW), key=lambda name: -ratios[name])
    is_policy = any(name in phases.LOG_PROBS[:2] and _passes(steps, name) == 1 for name in slow)
    if not (is_policy or steps.has_kl_loss or "fwd_logprobs_values_reward" in slow):
        return  # without a KL loss, the reference is often a larger teacher
    extra = sum((timers[name] - _passes(steps, name) * update / TRAINING_PASSES for name in slow), np.zeros(len(steps)))
    if not median(extra[steps.steady]) >= LEAST_S:
        return
    name = slow[0]
    message = (
        f"{name} takes {duration(median(timers[name][steps.steady]))}. That is {ratios[name]:.0%} of the update's time "
        "for one forward pass, where about a third is usual. The excess takes SHARE."
    )
    if (mfu := median(steps.figure("mfu"))) < LOW_MFU:
        message += f" The update's MFU is only {mfu:.1%}, so it likely has the same overhead."
    for finding in if_large(steps, "slow_log_probs", name, extra, message, FIX):
        evidence = {**finding.evidence, "of_update": {timer: ratios[timer] for timer in slow}}
        yield replace(finding, fault=finding.fault and is_policy, evidence=evidence)


def _unpatched_update(steps: Steps) -> Column | None:
    """Return the most that the update would take without `skip` and `prefix`, or None if that is not known."""
    update = next((steps.phases[name] for name in phases.POLICY_UPDATE if name in steps.phases), None)
    left_out = [steps.figures[name] for name in ("skipped_tokens", "shared_tokens") if name in steps.figures]
    if update is None or (not left_out and (steps.may_skip or "skipped_rows" in steps.figures)):
        return None
    for share in left_out:
        update = update / (1 - np.nan_to_num(share))
    return update


def _passes(steps: Steps, timer: str) -> int:
    """Return how many models' forward passes a timer may hold. SkyRL times the policy, reference and critic as one."""
    if timer != "fwd_logprobs_values_reward":
        return 1
    would_show_kl = steps.setting("use_kl_loss") is not None or "loss" in steps.learning
    has_reference = steps.has_kl_loss or steps.has_kl_reward or not would_show_kl
    return 1 + has_reference + ("critic_train" in steps.phases)
