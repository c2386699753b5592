"""Rules on verl's batch sizes and token budgets, most of which verl checks only after its first rollouts."""

from collections.abc import Iterator

from rlpatch.config.launch import Finding, Form
from rlpatch.config.lookup import known
from rlpatch.tools.check.size_findings import indivisible, interleaved, uneven_gpus
from rlpatch.trainers.verl.job import ACTOR, REF, ROLLOUT, VerlJob

_VALIDATE = "verl/utils/config.py, validate_config"
_LATE = "the job crashes after its first rollouts"
_EARLY = "the job stops at start"


def _trains(job: VerlJob) -> bool:
    return not job.get("trainer.val_only")


def required(job: VerlJob) -> Iterator[Finding]:
    """Flag a missing rollout engine or micro-batch size, and a size that is set under both of its names."""
    launch = job.launch
    # Where more settings may follow, or the entry point is another, these may well be among them.
    is_complete = launch.form is not Form.FRAGMENT and not launch.takes_more and job.stock
    if not is_complete and (launch.form is Form.FRAGMENT or launch.incomplete or not job.stock):
        return
    wanted = {f"{ROLLOUT}.name": "vllm or sglang"} if job.get(f"{ROLLOUT}.name") == "???" else {}
    stems = [f"{ACTOR}.ppo", f"{ROLLOUT}.log_prob"]
    if job.uses_reference:
        stems.append(f"{REF}.log_prob")
    for old in (f"{stem}_micro_batch_size" for stem in stems if not job.by_tokens):
        given = [key for key in (old, f"{old}_per_gpu") if job.get(key) is not None]
        if not given:
            wanted[f"{old}_per_gpu"] = f"a number, or set {ACTOR}.use_dynamic_bsz=True"
        elif len(given) == 2:
            message = f"Both {old} and its successor are set, so {_EARLY}."
            yield Finding("conflicting-settings", "error", tuple(given), message, f"Remove {old}.", _VALIDATE)
    if job.by_tokens and job.megatron and job.is_release("<0.6") and job.get(job.micro_key) is None:
        wanted[job.micro_key] = "1: this release's check uses it even under use_dynamic_bsz"
    for key, choice in wanted.items():
        message = (
            f"{key} has no default, so {_EARLY}{'' if is_complete else ' unless an argument of the script sets it'}."
        )
        yield Finding(
            "missing-setting", "error" if is_complete else "warning", (key,), message, f"Set it to {choice}.", _VALIDATE
        )


def rollout_divides(job: VerlJob) -> Iterator[Finding]:
    """Flag rollout parallel sizes whose product does not divide the number of GPUs."""
    if job.stock and not job.get(f"{ROLLOUT}.disaggregation.enabled"):
        names = ("tensor_model_parallel_size", "data_parallel_size", "pipeline_model_parallel_size")
        keys = tuple(f"{ROLLOUT}.{name}" for name in names)
        yield from uneven_gpus(job, job.gpus, keys, "verl/workers, the rollout's device mesh")


def mini_batch_fits(job: VerlJob) -> Iterator[Finding]:
    """Flag a training batch that is not a whole number of mini-batches."""
    keys = (job.step_keys[0], job.batch_keys[0])
    mini, batch = map(job.size, keys)
    what = f"{batch} prompts are not a whole number of mini-batches of {mini}"
    if batch < mini and not job.by_tokens:
        yield indivisible(keys, what, _EARLY, _VALIDATE)
    elif batch % mini == 0 or not _trains(job):
        return
    elif job.pads_batches:
        outcome = "each batch is padded, and part of one optimizer step is empty"
        yield indivisible(keys, what, outcome, "verl/trainer/ppo/v1/trainer_base.py, _balance_batch", "warning")
    elif job.uses_engines or job.megatron:
        yield indivisible(keys, what, _LATE, "verl, make_iterator")
    else:
        outcome = "the last optimizer step of each batch is smaller, and its gradient is scaled down"
        yield indivisible(keys, what, outcome, "verl/workers/actor/dp_actor.py, update_policy", "warning")


def batch_divides(job: VerlJob) -> Iterator[Finding]:
    """Flag a training batch that cannot be split evenly across the DP ranks."""
    checked_early = not job.by_tokens or job.is_release("<0.6")
    if checked_early and job.batch % (least := job.dp * job.micro if job.megatron else job.gpus):
        unit = f"{job.dp} DP ranks in micro-batches of {job.micro}" if job.megatron else f"{least} GPUs"
        yield indivisible(
            job.batch_keys, f"{job.batch} samples cannot be split evenly across {unit}", _EARLY, _VALIDATE
        )
    elif job.batch % job.dp and not job.uses_engines and _trains(job):  # the engines' mini-batches say the same
        what = f"{job.batch} samples cannot be split evenly across {job.dp} DP ranks"
        yield indivisible(job.batch_keys, what, _LATE, "verl/trainer/ppo/ray_trainer.py, _balance_batch")


def mini_batch_divides(job: VerlJob) -> Iterator[Finding]:
    """Flag a mini-batch that does not divide into DP ranks, or on a rank into micro-batches."""
    (samples, remainder), source = divmod(job.step, job.dp), "verl/workers/engine_workers.py, train_mini_batch"
    if not job.uses_engines:
        source = f"verl/workers/{'megatron' if job.megatron else 'fsdp'}_workers.py, ActorRolloutRefWorker"
    if not _trains(job):
        return
    if remainder:
        what = f"An optimizer step's {job.step} samples cannot be split evenly across {job.dp} DP ranks"
        if job.uses_engines or not samples or (job.megatron and job.batch // job.dp % samples):
            yield indivisible(job.step_keys, what, "the job crashes by its first update", source)
            return
        yield indivisible(job.step_keys, what, f"each step takes only {samples * job.dp} of them", source, "warning")
    # The legacy FSDP worker checks a micro-batch size even when it will not use it.
    checked = not job.by_tokens if job.uses_engines else job.fsdp
    if checked and not job.get(f"{ACTOR}.ppo_micro_batch_size") and samples % job.micro:
        what = f"A rank's {samples} samples in an optimizer step are not a whole number of micro-batches of {job.micro}"
        yield indivisible((job.micro_key, job.step_keys[0]), what, "the job crashes by its first update", source)


def log_prob_divides(job: VerlJob) -> Iterator[Finding]:
    """Flag a log-prob pass whose batching differs from training's, or whose micro-batches do not divide."""
    if not job.uses_engines or not _trains(job) or job.get("algorithm.rollout_correction.bypass_mode"):
        return
    if job.get(f"{ROLLOUT}.log_prob_use_dynamic_bsz") != job.by_tokens:
        keys = (f"{ROLLOUT}.log_prob_use_dynamic_bsz", f"{ACTOR}.use_dynamic_bsz")
        message = f"The actor's two passes must both use dynamic batching or both not, so {_EARLY}."
        source = "verl/workers/engine_workers.py, init_model"
        yield Finding("conflicting-settings", "error", keys, message, f"Remove {keys[0]}.", source)
    elif not job.by_tokens and job.batch % job.step == 0 == job.batch % job.dp:
        key, samples = f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu", job.batch // job.dp
        if samples % job.size(key):
            what = f"A rank's {samples} samples are not a whole number of log-prob micro-batches of {job.size(key)}"
            source = "verl/workers/engine/utils.py, prepare_micro_batches"
            yield indivisible((key, job.batch_keys[0]), what, _LATE, source)


def token_budgets(job: VerlJob) -> Iterator[Finding]:
    """Flag a token budget that cannot hold one sample of the maximum length."""
    if not (job.by_tokens and _trains(job)) or job.get(f"{ACTOR}.megatron.dynamic_context_parallel"):
        return
    splits = dict.fromkeys((job.budget_key, f"{ROLLOUT}.log_prob_max_token_len_per_gpu"), job.sequence_split)
    if known(lambda: job.uses_reference and job.get(f"{REF}.log_prob_use_dynamic_bsz")):
        reference_split = known(lambda: job.size(job.split_keys[-1].replace(ACTOR, REF), 1))
        if reference_split:
            splits[f"{REF}.log_prob_max_token_len_per_gpu"] = max(reference_split, job.sequence_split)
    for key, split in splits.items():
        budget = known(lambda: job.size(key))  # noqa: B023 - called at once
        if budget is None or budget * split >= job.longest:
            continue
        spread = f" on each of {split} GPUs" if split > 1 else ""
        when = "as soon as a sample is longer than that" if job.uses_engines else "after its first rollouts"
        yield Finding(
            "token-budget",
            "error",
            (key, "data.max_response_length", "data.max_prompt_length"),
            f"A prompt and response can have {job.longest:,} tokens, but a micro-batch holds {budget:,}{spread}, "
            f"so the job crashes {when}.",
            f"Raise {key} to {-(-job.longest // split)}, or raise {job.split_keys[-1].rpartition('.')[2]}.",
            "verl/utils/seqlen_balancing.py, rearrange_micro_batches",
        )
        return  # the other budgets follow this one by default


def prefill_budget(job: VerlJob) -> Iterator[Finding]:
    """Flag vLLM's `max_num_batched_tokens` below the maximum length, which verl refuses before 0.7."""
    is_sync = job.get(f"{ROLLOUT}.name") == "vllm" and job.get(f"{ROLLOUT}.mode", "sync") == "sync"
    if job.is_release("<0.7") and is_sync and job.get(f"{ROLLOUT}.enable_chunked_prefill"):
        key = f"{ROLLOUT}.max_num_batched_tokens"
        if job.size(key) < (longest := job.size(f"{ROLLOUT}.max_model_len", job.longest)):
            message = (
                f"With chunked prefill, {job.release} wants {key} to hold a sequence of {longest:,} tokens, "
                f"so {_EARLY}."
            )
            source = "verl/workers/rollout/vllm_rollout/vllm_rollout_spmd.py"
            yield Finding(
                "token-budget", "error", (key, "data.max_response_length"), message, f"Set {key}={longest}.", source
            )


def virtual_pipeline(job: VerlJob) -> Iterator[Finding]:
    """Flag a virtual pipeline that Megatron's interleaved schedule cannot run."""
    key = f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size"
    if job.megatron and job.size(key, 1) > 1 and _trains(job):
        yield from interleaved(job, key)


CHECKS = (
    *(required, rollout_divides, prefill_budget),
    *(mini_batch_fits, batch_divides, mini_batch_divides, log_prob_divides, token_budgets, virtual_pipeline),
)
