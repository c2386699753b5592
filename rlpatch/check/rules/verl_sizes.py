"""verl's batch sizes and token budgets, most of which it checks only once the first rollouts are done."""

from collections.abc import Iterator

from rlpatch.check.job import Job, known
from rlpatch.check.launch import Finding, Form
from rlpatch.check.rules import common
from rlpatch.check.rules.common import indivisible
from rlpatch.check.sizes import ACTOR, REF, ROLLOUT, Verl

_VALIDATE = "verl/utils/config.py, validate_config"
_LATE = "the job crashes after its first rollouts"
_EARLY = "the job stops at start"


def uses_reference(job: Job) -> bool:
    return bool(job.get(f"{ACTOR}.use_kl_loss") or job.get("algorithm.use_kl_in_reward"))


def _trains(job: Job) -> bool:
    return not job.get("trainer.val_only")


def required(job: Job) -> Iterator[Finding]:
    sizes, launch = Verl(job), job.launch
    # Where more settings may follow, or the entry point is another, these may well be among them.
    closed = launch.form is not Form.FRAGMENT and not launch.takes_more and job.stock
    if not closed and (launch.form is Form.FRAGMENT or launch.incomplete or not job.stock):
        return
    wanted = {f"{ROLLOUT}.name": "vllm or sglang"} if job.get(f"{ROLLOUT}.name") == "???" else {}
    stems = [f"{ACTOR}.ppo", f"{ROLLOUT}.log_prob", *[f"{REF}.log_prob"] * uses_reference(job)]
    for old in (f"{stem}_micro_batch_size" for stem in stems if not sizes.by_tokens):
        given = [key for key in (old, f"{old}_per_gpu") if job.get(key) is not None]
        if not given:
            wanted[f"{old}_per_gpu"] = f"a number, or set {ACTOR}.use_dynamic_bsz=True"
        elif len(given) == 2:
            message = f"Both {old} and its successor are set, so {_EARLY}."
            yield Finding("conflicting-settings", "error", tuple(given), message, f"Remove {old}.", _VALIDATE)
    if sizes.by_tokens and sizes.megatron and job.is_release("<0.6") and job.get(sizes.micro_key) is None:
        wanted[sizes.micro_key] = "1: this release's check uses it even under use_dynamic_bsz"
    for key, choice in wanted.items():
        message = f"{key} has no default, so {_EARLY}{'' if closed else ' unless an argument of the script sets it'}."
        yield Finding(
            "missing-setting", "error" if closed else "warning", (key,), message, f"Set it to {choice}.", _VALIDATE
        )


def rollout_divides(job: Job) -> Iterator[Finding]:
    sizes = Verl(job)
    if job.stock and not job.get(f"{ROLLOUT}.disaggregation.enabled"):
        names = ("tensor_model_parallel_size", "data_parallel_size", "pipeline_model_parallel_size")
        keys = tuple(f"{ROLLOUT}.{name}" for name in names)
        yield from common.uneven_gpus(sizes, sizes.gpus, keys, "verl/workers, the rollout's device mesh")


def mini_batch_fits(job: Job) -> Iterator[Finding]:
    sizes = Verl(job)
    keys = (sizes.step_keys[0], sizes.batch_keys[0])
    mini, batch = map(job.size, keys)
    what = f"{batch} prompts are not a whole number of mini-batches of {mini}"
    if batch < mini and not sizes.by_tokens:
        yield indivisible(keys, what, _EARLY, _VALIDATE)
    elif batch % mini == 0 or not _trains(job):
        return
    elif sizes.pads_batches:
        outcome = "each batch is padded, and one optimizer step's share of it is empty"
        yield indivisible(keys, what, outcome, "verl/trainer/ppo/v1/trainer_base.py, _balance_batch", "warning")
    elif sizes.engines or sizes.megatron:
        yield indivisible(keys, what, _LATE, "verl, make_iterator")
    else:
        outcome = "the last optimizer step of each batch is smaller, and its gradient is scaled down"
        yield indivisible(keys, what, outcome, "verl/workers/actor/dp_actor.py, update_policy", "warning")


def batch_divides(job: Job) -> Iterator[Finding]:
    sizes = Verl(job)
    checked_early = not sizes.by_tokens or job.is_release("<0.6")
    if checked_early and sizes.batch % (least := sizes.dp * sizes.micro if sizes.megatron else sizes.gpus):
        unit = f"{sizes.dp} DP ranks in micro-batches of {sizes.micro}" if sizes.megatron else f"{least} GPUs"
        yield indivisible(sizes.batch_keys, f"{sizes.batch} samples cannot be dealt to {unit}", _EARLY, _VALIDATE)
    elif sizes.batch % sizes.dp and not sizes.engines and _trains(job):  # the engines' mini-batches say the same
        what = f"{sizes.batch} samples cannot be dealt evenly to {sizes.dp} DP ranks"
        yield indivisible(sizes.batch_keys, what, _LATE, "verl/trainer/ppo/ray_trainer.py, _balance_batch")


def mini_batch_divides(job: Job) -> Iterator[Finding]:
    sizes = Verl(job)
    (rows, left), source = divmod(sizes.step, sizes.dp), "verl/workers/engine_workers.py, train_mini_batch"
    if not sizes.engines:
        source = f"verl/workers/{'megatron' if sizes.megatron else 'fsdp'}_workers.py, ActorRolloutRefWorker"
    if not _trains(job):
        return
    if left:
        what = f"An optimizer step's {sizes.step} samples cannot be dealt evenly to {sizes.dp} DP ranks"
        if sizes.engines or not rows or (sizes.megatron and sizes.batch // sizes.dp % rows):
            yield indivisible(sizes.step_keys, what, "the job crashes by its first update", source)
            return
        yield indivisible(sizes.step_keys, what, f"each step takes only {rows * sizes.dp}", source, "warning")
    # The legacy FSDP worker checks a micro-batch size even when it will not use it.
    checked = not sizes.by_tokens if sizes.engines else sizes.fsdp
    if checked and not job.get(f"{ACTOR}.ppo_micro_batch_size") and rows % sizes.micro:
        what = f"A rank's {rows} samples in an optimizer step are not a whole number of micro-batches of {sizes.micro}"
        yield indivisible((sizes.micro_key, sizes.step_keys[0]), what, "the job crashes by its first update", source)


def log_prob_divides(job: Job) -> Iterator[Finding]:
    sizes = Verl(job)
    if not sizes.engines or not _trains(job) or job.get("algorithm.rollout_correction.bypass_mode"):
        return
    if job.get(f"{ROLLOUT}.log_prob_use_dynamic_bsz") != sizes.by_tokens:
        keys = (f"{ROLLOUT}.log_prob_use_dynamic_bsz", f"{ACTOR}.use_dynamic_bsz")
        message = f"The actor's two passes must both use dynamic batching or both not, so {_EARLY}."
        source = "verl/workers/engine_workers.py, init_model"
        yield Finding("conflicting-settings", "error", keys, message, f"Remove {keys[0]}.", source)
    elif not sizes.by_tokens and sizes.batch % sizes.step == 0 == sizes.batch % sizes.dp:
        key, rows = f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu", sizes.batch // sizes.dp
        if rows % job.size(key):
            what = f"A rank's {rows} samples are not a whole number of log-prob micro-batches of {job.size(key)}"
            source = "verl/workers/engine/utils.py, prepare_micro_batches"
            yield indivisible((key, sizes.batch_keys[0]), what, _LATE, source)


def token_budgets(job: Job) -> Iterator[Finding]:
    sizes = Verl(job)
    if not (sizes.by_tokens and _trains(job)) or job.get(f"{ACTOR}.megatron.dynamic_context_parallel"):
        return
    splits = dict.fromkeys((sizes.budget_key, f"{ROLLOUT}.log_prob_max_token_len_per_gpu"), sizes.sequence_split)
    if known(lambda: uses_reference(job) and job.get(f"{REF}.log_prob_use_dynamic_bsz")):
        own = known(lambda: job.size(sizes.split_keys[-1].replace(ACTOR, REF), 1))
        splits |= {f"{REF}.log_prob_max_token_len_per_gpu": max(own, sizes.sequence_split)} if own else {}
    for key, split in splits.items():
        budget = known(lambda: job.size(key))  # noqa: B023 - called at once
        if budget is None or budget * split >= sizes.longest:
            continue
        spread = f" on each of {split} GPUs" if split > 1 else ""
        when = "as soon as a sample is longer than that" if sizes.engines else "after its first rollouts"
        yield Finding(
            "token-budget",
            "error",
            (key, "data.max_response_length", "data.max_prompt_length"),
            f"A prompt and response can have {sizes.longest:,} tokens, but a micro-batch holds {budget:,}{spread}, "
            f"so the job crashes {when}.",
            f"Raise {key} to {-(-sizes.longest // split):,}, or raise {sizes.split_keys[-1].rpartition('.')[2]}.",
            "verl/utils/seqlen_balancing.py, rearrange_micro_batches",
        )
        return  # the other budgets follow this one by default


def virtual_pipeline(job: Job) -> Iterator[Finding]:
    sizes, key = Verl(job), f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size"
    if sizes.megatron and job.size(key, 1) > 1 and _trains(job):
        yield from common.interleaved(sizes, key)


CHECKS = (
    *(required, common.gpus_divide, common.experts_divide, rollout_divides),
    *(mini_batch_fits, batch_divides, mini_batch_divides, log_prob_divides, token_budgets, virtual_pipeline),
)
