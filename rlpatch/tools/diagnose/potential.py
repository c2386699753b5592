"""Say what each patch would save of an unpatched run, from the few settings that its log shows.

`rlpatch check --log` makes the same forecast from the whole launch.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlpatch.tools.diagnose.finding import Finding
from rlpatch.tools.diagnose.table import Steps
from rlpatch.tools.diagnose.usual_step import is_patched, usual_step
from rlpatch.tools.diagnose.zero_advantage import samples_per_prompt
from rlpatch.tools.forecast.inputs import Logged, Training
from rlpatch.tools.forecast.speedup import Forecast

USUAL_GROUP, USUAL_SAMPLES_PER_RANK = 8, 128  # assumed where the log does not say
FOR_MEGATRON = "it is for Megatron, and this job is not on it"


def could_save(steps: Steps, findings: Sequence[Finding]) -> dict[str, Any] | None:
    """Return each patch's least and most share of the run, and that of all, or None if the run has no forecast."""
    has_reference = steps.has_kl_loss or steps.has_kl_reward
    logged = None if is_patched(steps) else usual_step(steps, samples_per_prompt(steps), has_reference=has_reference)
    if logged is None:
        return None
    strategy = steps.settings.get("model_engine") or steps.settings.get("strategy")
    training = _training(steps, is_megatron=strategy in ("megatron", None))
    if logged.assumptions:  # without lengths, the log says nothing about prompts or micro-batches
        training = replace(training, shares_prefixes=False, grows=False)
    forecast = Forecast.of(training, logged)
    # Without the backend and the batch sizes, a log cannot show that anything would be saved.
    is_known = strategy is not None and _mini_batches(steps) is not None
    in_steps = 1 - sum(steps.breakdown.get(name, 0) for name in steps.pauses)
    low, high = (max(1 - 1 / speedup, 0) * in_steps if training.repacks else 0.0 for speedup in forecast.step())
    low *= is_known
    likely = forecast.saved[1]
    patches: dict[str, dict[str, Any]] = {}
    for name, why in _reasons(training, logged).items():
        part = likely[name] / likely.total() if likely.total() > 0 else 0
        patches[name] = {"low": part * low, "high": part * high, "why": why if training.repacks else FOR_MEGATRON}
    for patch, kind in (("autograd_leak", "creep"), ("gc", "periodic_stall")):
        lost = sum(finding.lost_s or 0 for finding in findings if finding.kind == kind) / steps.run_s
        what = kind.replace("_", " ")
        why = f"if it is the cause of the {what}; the sum leaves this out" if lost else f"no {what} was found"
        patches[patch] = {"low": 0.0, "high": lost, "why": why}
    patches["overlap"] = {"low": 0.0, "high": None, "why": "a log does not time gradient reduction apart"}
    return {"patches": patches, "step": {"low": low, "high": high, "faster": [1 / (1 - low), 1 / (1 - high)]}}


def _mini_batches(steps: Steps) -> int | None:
    """Return the number of optimizer steps per batch, or None if the log does not say."""
    batch = steps.setting("train_batch_size")
    mini = steps.setting("ppo_mini_batch_size") or steps.setting("policy_mini_batch_size")
    return max(round(batch / mini), 1) if batch and mini else None


def _training(steps: Steps, *, is_megatron: bool) -> Training:
    """Return how the job trains, by its printed settings. Every shortcut that they do not rule out is taken."""
    is_skyrl, group = "fwd_logprobs_values_reward" in steps.phases, samples_per_prompt(steps) or USUAL_GROUP
    mini = steps.setting("ppo_mini_batch_size") or steps.setting("policy_mini_batch_size")
    split = (steps.setting("tensor_model_parallel_size") or 1) * (steps.setting("pipeline_model_parallel_size") or 1)
    dp = max(round((steps.gpus or 1) / split), 1)
    budget = steps.setting("ppo_max_token_len_per_gpu") if steps.setting("use_dynamic_bsz") else None
    micro = steps.setting("ppo_micro_batch_size_per_gpu") or steps.setting("micro_train_batch_size_per_gpu")
    recomputes = steps.settings.get("recompute_granularity", "full" if is_skyrl else None) == "full"
    is_filtered = "filters_groups" in steps.settings
    return Training(
        samples_per_prompt=group,
        samples_per_rank=max(mini * group / dp, 1) if mini and steps.gpus else USUAL_SAMPLES_PER_RANK,
        mini_batches=_mini_batches(steps) or 1,
        dp=dp,
        micro_batch_samples=int(micro or group),
        token_budget=int(budget or steps.setting("max_tokens_per_microbatch") or 0) or None,
        is_balanced=not is_skyrl,
        scatters_groups=not is_skyrl,
        recomputes=recomputes,
        drops_zero_advantage=is_megatron and not (steps.has_regularizer or steps.has_kl_reward or is_filtered),
        reuses_forward=is_megatron and not steps.has_kl_reward,
        keeps_layers=is_megatron and recomputes,
        shares_prefixes=is_megatron,
        repacks=is_megatron,
        rebalances=is_megatron,
        grows=is_megatron,
    )


def _reasons(training: Training, logged: Logged) -> dict[str, str]:
    skips = ["the first mini-batch needs no old log-prob pass"] if training.reuses_forward else []
    if training.drops_zero_advantage and not logged.zero_advantage[1]:
        skips.append("the logged rewards show no samples with zero advantage")
    elif training.drops_zero_advantage:
        skips.append(f"about {logged.zero_advantage[1]:.0%} of the samples have zero advantage")
    else:
        skips.append("with a KL term, an entropy bonus or a filter, every sample has a gradient")
    return {
        "skip": "; ".join(skips),
        "prefix": f"prompts are {logged.prompt / (logged.prompt + logged.response):.0%} of the tokens",
        "recompute": "if memory is free" if training.recomputes else "the log shows no full recomputation",
        "pack": "fewer and larger micro-batches, if memory is free",
        "balance": "the trainer evens out its ranks" if training.is_balanced else "ranks get groups as they come",
    }
