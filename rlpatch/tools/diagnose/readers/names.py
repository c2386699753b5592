"""The column that each logged metric belongs in. The names are the same in a console, W&B and TensorBoard."""

import contextlib
import functools
import re

from rlpatch.telemetry.generation.figures import METRIC_PREFIX
from rlpatch.tools.diagnose import phases

GIB = 1 << 30
SECONDS = "seconds"
LEARNING = "learning/"
SIGNED = "signed/"  # figures that may be negative
STEP_AGAIN = "figure/step_again"
FIXED_STEP = "figure/fixed_step"  # the step time of a trainer whose config sets the size of every step
_COLUMNS: dict[str, tuple[str, float]] = {
    **dict.fromkeys(("timing_s/step", "timing/step", "train/time(s)"), (SECONDS, 1)),
    **dict.fromkeys(("iteration-time", "iteration-time/iteration-time"), (FIXED_STEP, 1)),
    **dict.fromkeys(("train_step_timing", "train_step_timing in s"), (FIXED_STEP, 1)),
    "perf/time_per_step": (STEP_AGAIN, 1),
    "perf/throughput": ("figure/tokens_per_gpu_second", 1),
    **dict.fromkeys(("perf/total_num_tokens", "total_num_tokens", "train/global_tokens"), ("figure/tokens", 1)),
    **dict.fromkeys(("response_length/mean", "generate/avg_num_tokens"), ("figure/response_length", 1)),
    "generate/batch_padded_seq_len": ("figure/longest_sample", 1),
    "prompt_length/mean": ("figure/prompt_length", 1),
    **dict.fromkeys(("generate/batch_num_seq", "batch-size", "global_batch_size"), ("figure/sequences", 1)),
    **{f"{role}perf/max_memory_allocated_gb": ("memory/device_peak", GIB) for role in ("", "actor/")},
    **{f"{role}perf/cpu_memory_used_gb": ("memory/node", GIB) for role in ("", "actor/")},
    **dict.fromkeys(("critic/score/mean", "reward/avg_raw_reward"), (f"{LEARNING}reward", 1)),
    **dict.fromkeys(("actor/pg_loss", "policy/policy_loss", "lm loss"), (f"{LEARNING}loss", 1)),
    **dict.fromkeys(
        ("actor/grad_norm", "policy/grad_norm", "policy/raw_grad_norm", "grad-norm"), (f"{LEARNING}grad_norm", 1)
    ),
    **dict.fromkeys(("actor/entropy", "policy/policy_entropy"), (f"{LEARNING}entropy", 1)),
    **{f"critic/score/{end}": (f"{SIGNED}score_{end}", 1) for end in ("min", "max")},
    **{f"critic/advantages/{end}": (f"{SIGNED}advantage_{end}", 1) for end in ("min", "max")},
    "loss/avg_raw_advantages_abs": ("figure/advantage_size", 1),
    "reward/mean_positive_reward": ("figure/positive_reward", 1),
    "response_length/clip_ratio": ("figure/at_length_limit", 1),
    **dict.fromkeys(("response_length/min", "generate/min_num_tokens"), ("figure/shortest_response", 1)),
    **dict.fromkeys(("response_length/max", "generate/max_num_tokens"), ("figure/longest_response", 1)),
    **dict.fromkeys(("actor/kl_loss", "policy/policy_kl"), ("figure/kl_loss", 1)),
    **dict.fromkeys(("actor/reward_kl_penalty", "loss/avg_kl"), (f"{SIGNED}kl_in_reward", 1)),
    "critic/rewards/mean": (f"{SIGNED}reward_after_kl", 1),
    "training/rollout_probs_diff_mean": ("figure/probability_gap", 1),
    "training/rollout_actor_probs_pearson_corr": (f"{SIGNED}rollout_correlation", 1),
    "rollout_corr/kl": (f"{SIGNED}rollout_kl", 1),
    "policy/rollout_train_logprobs_abs_diff_mean": ("figure/log_prob_gap", 1),
    "policy/minibatch_rollout_logprobs_abs_diff_mean": ("figure/mini_batch_log_prob_gap", 1),
    "training/off_policy/trajectory_staleness/mean": ("figure/staleness", 1),
    "perf/mfu/actor": ("figure/mfu", 1),
    **dict.fromkeys(("fully_async/trainer/idle_ratio", "fully_async/total_wait_time"), ("figure/is_async", 1)),
    "fully_async/rollouter/idle_ratio": ("figure/rollout_idle", 1),
    "rlpatch/skipped/rows": ("figure/skipped_rows", 1),
    "rlpatch/skipped/tokens": ("figure/skipped_tokens", 1),
    "rlpatch/shared/tokens": ("figure/shared_tokens", 1),
    "rlpatch/saved_s/rlpatch": (f"{SIGNED}patched", 1),
    "mem-allocated-bytes": ("memory/device_allocated", 1),
    "mem-max-allocated-bytes": ("memory/device_peak", 1),
}
_MEGATRON_TIMERS = {f"{name}-time": name for name in ("forward-backward", "forward-compute", "backward-compute")}
_MEGATRON_TIMERS["optimizer-time"] = "optimizer"
_TIMER = re.compile(r"(?:timing(?:_s)?/){1,2}(.+)")  # verl's asynchronous trainer doubles the prefix
_BY_LOWER_CASE = {name.lower(): name for name in _COLUMNS}


@functools.lru_cache(maxsize=4096)
def column_of(metric: str) -> tuple[str, float] | None:
    """Return a metric's column and the factor that converts it to the column's unit, or None if it is not used."""
    if known := _BY_LOWER_CASE.get(metric.lower()):
        return _COLUMNS[known]
    if metric.startswith("reward/avg_pass_at_"):
        return "figure/pass_at_n", 1
    if metric.startswith(METRIC_PREFIX):
        return f"figure/generation/{metric.removeprefix(METRIC_PREFIX)}", 1
    timer = _TIMER.fullmatch(metric)
    column = timer_column(timer[1] if timer else _MEGATRON_TIMERS.get(metric, ""))
    return (column, 1) if column else None


def timer_column(timer: str) -> str | None:
    """Return a timer's column, or None for a timer that would count some time twice."""
    if timer in phases.INSIDE_GENERATION:
        return f"figure/{phases.INSIDE_GENERATION[timer]}"
    if not timer or "/" in timer or timer in phases.LEFT_OUT or timer.startswith(phases.LEFT_OUT_PREFIXES):
        return None
    return f"phase/{timer}"


def row_of(metrics: dict[str, object]) -> dict[str, float]:
    """Return a step's metrics as a row, without nulls, words and the metrics that have no column."""
    row = {}
    for metric, value in metrics.items():
        if (column := column_of(metric)) and isinstance(value, (int, float, str)):
            with contextlib.suppress(ValueError, OverflowError):
                row[column[0]] = float(value) * column[1]
    return row
