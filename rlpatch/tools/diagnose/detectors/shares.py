"""Parts of a run that are large, and the setting that changes each. A few steps are enough for these."""

import math
from collections.abc import Iterator

import numpy as np

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.finding import Finding
from rlpatch.tools.diagnose.table import Column, Steps, median, total
from rlpatch.tools.diagnose.zero_advantage import all_wrong_share, min_zero_advantage_share

# The shares of the run from which each kind is named, and from which it is a fault.
LIMITS = {
    "idle_trainer": (0.2, 0.4),
    "slow_weight_sync": (0.15, 0.3),
    "validation": (0.15, 0.3),
    "slow_checkpoint": (0.15, 0.3),
    "slow_log_probs": (0.1, 0.3),
    "rollout_tail": (0.25, 0.5),
    "tool_time": (0.15, math.inf),
    "reward_time": (0.15, 0.3),
    "dead_rows": (0.05, math.inf),
}
LEAST_S = 1.0  # in a step. Less is the fixed cost of a toy job
LONG_TAIL = 3  # the slowest request's time over the mean one's
MANY_ZERO_ADVANTAGE = 0.3  # of the groups
IDLE_ROLLOUT = 0.2  # of its time


def detect(steps: Steps) -> Iterator[Finding]:
    """Yield a finding for each part of the run whose share reaches its entry in `LIMITS`."""
    if not steps.run_s:
        return
    for detector in (_idle_trainer, _weight_sync, _rollout_tail, _tools, _reward, _zero_advantage):
        yield from detector(steps)


def if_large(
    steps: Steps, kind: str, phase: str, seconds: Column, message: str, fix: str, *, without_s: float = 0.0
) -> Iterator[Finding]:
    """Yield a finding if `seconds` is a large enough share of the run. That share replaces SHARE in the message.

    It is also named if it would be large in a run that is shorter by `without_s`.
    """
    seconds = np.where(np.isfinite(steps.whole), np.clip(np.nan_to_num(seconds), 0, steps.whole), 0)
    lost, (least, fault_from) = float(seconds.sum()) * steps.stride, LIMITS[kind]
    if lost >= least * (steps.run_s - without_s) and seconds.max() >= LEAST_S:
        share = lost / steps.run_s
        text = message.replace("SHARE", f"{share:.0%} of the run")
        yield Finding(kind, share >= fault_from, phase, text, fix, {"seconds": lost}, lost, share=share)


def _sum(steps: Steps, names: tuple[str, ...]) -> Column:
    return total([steps.phases[name] for name in names if name in steps.phases], steps.seconds)


def _generation(steps: Steps) -> str | None:
    """Return the name of generation's timer, or None if that only waits for an asynchronous rollout."""
    return None if steps.is_async else next((name for name in phases.ROLLOUT[:3] if name in steps.phases), None)


def _idle_trainer(steps: Steps) -> Iterator[Finding]:
    waits = phases.ROLLOUT if steps.is_async else phases.WAITS
    if name := next((timer for timer in waits if timer in steps.phases), None):
        fix = "Move GPUs from the trainer to the rollout: verl's `rollout.nnodes`, or SkyRL's `num_engines`."
        message = "The trainer's GPUs wait for samples for SHARE."
        if (rollout_idle := median(steps.figures.get("rollout_idle", steps.seconds * np.nan))) >= 0:
            message += f" The rollout is idle for {rollout_idle:.0%} of its time."
        if rollout_idle > IDLE_ROLLOUT:
            fix = "Both sides wait, so let the rollout run further ahead: raise `async_training.staleness_threshold`."
        yield from if_large(steps, "idle_trainer", name, _sum(steps, waits), message, fix)


def _weight_sync(steps: Steps) -> Iterator[Finding]:
    seconds, name = _sum(steps, phases.WEIGHT_SYNC), steps.first_of(phases.WEIGHT_SYNC)
    message, inner = "Weight syncs take SHARE.", steps.figures.get("generating_max", steps.figures.get("generating"))
    # The mean over the ranks would count their waiting for one another, so a timer of the switch itself comes first.
    if (generation := _generation(steps)) and inner is not None and "request_mean" not in steps.figures:
        has_reshard_timer = "reshard" in steps.figures and "generating_max" not in steps.figures
        switch = steps.figures["reshard"] if has_reshard_timer else steps.phases[generation] - inner
        seconds, name = seconds + np.maximum(np.nan_to_num(switch), 0), generation
        message = (
            f"Only {median(inner / steps.phases[generation]):.0%} of {generation} is generation. "
            "The switch to and from the rollout engine (weight sync, wake-up and offload) takes SHARE."
        )
    fix = (
        "If memory allows, turn `param_offload` and `free_cache_engine` off. Otherwise raise "
        "`update_weights_bucket_megabytes`, or sync less often with a larger `train_batch_size`."
    )
    yield from if_large(steps, "slow_weight_sync", name or "step", seconds, message, fix)


def _rollout_tail(steps: Steps) -> Iterator[Finding]:
    figures, name = steps.figures, _generation(steps)
    if not (name and {"request_mean", "request_max"} <= figures.keys()):
        return
    if (times := median(figures["request_max"] / figures["request_mean"])) >= LONG_TAIL:
        message = f"The slowest request takes {times:.1f} times as long as the mean one"
        if {"slowest_length", "response_length"} <= figures.keys():
            lengths = (f"{median(figures[figure]):,.0f}" for figure in ("slowest_length", "response_length"))
            message += f", with {' tokens against '.join(lengths)}"
        fix = "Lower `max_response_length`, raise `train_batch_size` to hide the tail, or train asynchronously."
        waiting = np.fmin(figures["request_max"], steps.phases[name]) - figures["request_mean"]
        yield from if_large(
            steps, "rollout_tail", name, waiting, f"{message}. Waiting for the last few takes SHARE.", fix
        )


def _inside_requests(steps: Steps, part: str) -> Column:
    """Return the time that tools or rewards add to generation, which ends with its slowest request."""
    name, seconds = _generation(steps), steps.figures.get(f"slowest_{part}", steps.figures.get(f"mean_{part}"))
    return (
        steps.seconds * 0 if name is None or seconds is None else np.minimum(np.nan_to_num(seconds), steps.phases[name])
    )


def _tools(steps: Steps) -> Iterator[Finding]:
    fix = "Give the tools more workers or a shorter timeout, or lower `multi_turn.max_assistant_turns`."
    seconds = _inside_requests(steps, "tools")
    yield from if_large(steps, "tool_time", _generation(steps) or "step", seconds, "Tool calls take SHARE.", fix)


def _reward(steps: Steps) -> Iterator[Finding]:
    fix = "Score in parallel: raise `reward.num_workers`, or before verl 0.7 set `reward_model.launch_reward_fn_async`."
    seconds = _sum(steps, ("reward",)) + _inside_requests(steps, "reward")
    yield from if_large(steps, "reward_time", "reward", seconds, "Computing rewards takes SHARE.", fix)


def _zero_advantage(steps: Steps) -> Iterator[Finding]:
    """Yield a finding on groups that give no gradient, unless `skip` already leaves them out."""
    name = next((timer for timer in phases.POLICY_UPDATE if timer in steps.phases), None)
    at_least, all_wrong = min_zero_advantage_share(steps), all_wrong_share(steps)
    share = all_wrong if at_least is None else at_least
    is_skipped = any(np.any(steps.figure(skipped) > 0) for skipped in ("skipped_rows", "skipped_tokens"))
    if name is None or is_skipped or share is None or not median(share) >= MANY_ZERO_ADVANTAGE:
        return
    if all_wrong is not None and median(all_wrong) >= MANY_ZERO_ADVANTAGE:
        evidence = f"pass@k shows that every answer is wrong in {median(all_wrong):.0%} of the groups."
    else:
        evidence = f"The mean reward shows that about {median(share):.0%} of the groups, or more, have equal rewards."
    message = f"{evidence} Training on samples with zero advantage takes SHARE."
    if at_least is None:
        message += " It is less if wrong answers differ in reward, which the log does not show."
    fix = (
        "Train on prompts that the model gets right only sometimes, or raise the samples per prompt. "
        "On Megatron without a KL loss, rlpatch's `skip` leaves out their backward pass."
    )
    yield from if_large(steps, "dead_rows", name, share * _sum(steps, (name, *phases.LOG_PROBS)), message, fix)
