"""Rules that hold for more than one trainer."""

from collections.abc import Iterator

from rlpatch.config.launch import Finding, Form
from rlpatch.config.lookup import known
from rlpatch.job import Job
from rlpatch.patches.overlap import sets_grad_reduce
from rlpatch.tools.check.forecast import settings_of
from rlpatch.tools.check.logits import WITH_PATCH, logits_of
from rlpatch.tools.check.size_findings import PARALLEL_STATE, uneven_gpus
from rlpatch.trainers.megatron.settings import DELAYED_WGRAD, has_router_loss

LARGE_PEAK_GB = 20  # a quarter of an 80 GB device
COUNTS_TOKENS_FROM = {"verl": "0.9", "skyrl": "0.5"}  # the first releases whose loss returns its token count
# The variables for debugging that slow every step: the value that turns each on, and what it then does.
DEBUG_VARIABLES = {
    **dict.fromkeys(("CUDA_LAUNCH_BLOCKING", "ASCEND_LAUNCH_BLOCKING"), ("1", "makes the host wait for every kernel")),
    "PYTORCH_NO_CUDA_MEMORY_CACHING": ("1", "makes every tensor's memory a call to the driver"),
    "TORCH_DISTRIBUTED_DEBUG": ("DETAIL", "makes the ranks compare their arguments before every collective"),
}


def gpus_divide(job: Job) -> Iterator[Finding]:
    """Flag parallel sizes whose product does not divide the number of GPUs."""
    source = PARALLEL_STATE if job.megatron else "torch.distributed.device_mesh, init_device_mesh"
    yield from uneven_gpus(job, job.gpus, job.split_keys, source)


def experts_divide(job: Job) -> Iterator[Finding]:
    """Flag EP, expert TP and PP sizes whose product does not divide the number of GPUs."""
    if job.megatron and job.dp:
        tp, pp, _ = job.split_keys
        ep, etp = (tp.replace("tensor", "expert"), tp.replace("tensor_model", "expert_tensor"))
        etp = etp.replace("tensor-model", "expert-tensor")
        if job.size(ep, 1) > 1:  # Megatron splits experts as it does other layers, unless told otherwise
            yield from uneven_gpus(job, job.gpus, (ep, etp if job.get(etp) else tp, pp), PARALLEL_STATE)


def overlap(job: Job) -> Iterator[Finding]:
    """Flag communication overlap that crashes, gives wrong gradients or sends stale weights to the rollout."""
    if not job.megatron:
        return
    gather, reduce = f"{job.ddp_key}.overlap_param_gather", f"{job.ddp_key}.overlap_grad_reduce"
    if job.overlap.tensor_parallel:
        yield Finding(
            "tp-comm-overlap",
            "error" if job.vocabulary_split > 1 or "overlap" in job.launch.patches else "warning",
            (f"{job.transformer_key}.tp_comm_overlap",),
            "tp_comm_overlap needs one fixed sequence length, and buffers that the trainer does not set up. Rollouts "
            "vary in length, so with tensor parallelism the job crashes. rlpatch refuses to start with it.",
            "Remove it.",
            "https://github.com/NVIDIA/TransformerEngine/issues/1303",
        )
    is_delayed = job.overlap.late_gradients in DELAYED_WGRAD and not job.get(f"{job.ddp_key}.delay_wgrad_compute")
    if job.overlap.grad_reduce and is_delayed and known(lambda: job.replicas) != 1:
        yield Finding(
            "overlap-gradients",
            "error",
            (reduce, f"{job.transformer_key}.{job.overlap.late_gradients}"),
            f"With {job.overlap.late_gradients}, a weight's gradient comes after overlap_grad_reduce has reduced its "
            "bucket. Under gradient_accumulation_fusion the gradient is then wrong, with no message.",
            "Turn one of the two off.",
            "megatron/core/distributed/distributed_data_parallel.py, skip_backward_post_hook",
            fixed_by="overlap",
        )
    if not job.overlap.param_gather:
        return
    patch_sets_it = "overlap" in job.launch.patches and sets_grad_reduce(job, settings_of(job).options("overlap"))
    if not (job.overlap.grad_reduce or patch_sets_it):
        message = "Megatron supports overlap_param_gather only with overlap_grad_reduce, and nothing checks that here."
        fix = f"Set {reduce} as well, or neither."
        yield Finding("param-gather", "warning", (gather, reduce), message, fix, "megatron/training/arguments.py")
    if known(lambda: job.replicas) != 1 and not job.gathers_before_export:
        yield Finding(
            "stale-weights",
            "error",
            (gather,),
            "With overlap_param_gather, updated weights are gathered only in the next forward pass. With more than "
            "one DP or CP rank, the rollout engine gets stale weights, while the loss looks normal.",
            "Turn it off.",
            "megatron/core/distributed/distributed_data_parallel.py, start_param_sync",
            fixed_by="overlap",
        )


def inflated_router_loss(job: Job) -> Iterator[Finding]:
    """Flag `calculate_per_token_loss` with a router loss, on a release that gives Megatron no token count."""
    fixed_in = COUNTS_TOKENS_FROM[job.release.trainer]
    if not job.megatron or job.is_release(f">={fixed_in}"):
        return
    key = f"{job.transformer_key}.calculate_per_token_loss"
    is_on = job.transformer.get("calculate_per_token_loss") and (job.get(key) or job.sequence_split > 1)
    if is_on and has_router_loss(job.transformer):  # Megatron-Bridge turns it on by itself only under CP
        # The patch counts only on verl, and its count is wrong with padding or dynamic CP.
        is_patchable = job.release.trainer == "verl" and job.packs_rows and job.has_batch_pipeline
        yield Finding(
            "per-token-loss",
            "warning",
            (key,),
            "Under calculate_per_token_loss, Megatron multiplies the MoE router's loss by the number of tokens, and "
            f"{job.release} gives it no count to divide by. That loss then swamps the policy's gradient.",
            f"Turn it off, set moe_aux_loss_coeff and moe_z_loss_coeff to 0, or use {job.release.trainer} {fixed_in}.",
            "https://github.com/verl-project/verl/pull/6836",
            fixed_by="backports" if is_patchable else None,
        )


def single_samples(job: Job) -> Iterator[Finding]:
    """Flag GRPO with one sample for each prompt."""
    key = job.step_keys[1]
    is_settled = job.stock and (job.launch.form is not Form.FRAGMENT or job.chosen(key))
    if is_settled and job.get(job.estimator_key) == "grpo" and job.size(key) == 1:
        message = "GRPO compares a prompt's samples. With one sample there is no baseline: it learns raw rewards."
        source = f"{job.launch.trainer}'s compute_grpo_outcome_advantage"
        yield Finding("group-size", "warning", (key, job.estimator_key), message, f"Set {key} to 2 or more.", source)


def logits_memory(job: Job) -> Iterator[Finding]:
    """Flag a micro-batch whose logits, with the trainer's copies of them, take a large part of a GPU."""
    logits = logits_of(job)
    if logits.copies is None or (peak := logits.size * logits.copies) < LARGE_PEAK_GB:
        return
    key, patched = job.budget_key if job.by_tokens else job.micro_key, logits.size * WITH_PATCH
    yield Finding(
        "logits-memory",
        "warning",
        (key,),
        f"One micro-batch's logits take up to {logits.size:.1f} GB ({logits.formula}). Log-probs, entropy and their "
        f"gradients raise that to about {peak:.0f} GB"
        f"{f', or {patched:.0f} GB with rlpatch' if logits.patchable else ''}. "
        "That shows as memory spikes in the update, and can run out of memory.",
        f"Lower {key}, or spread each sequence over more GPUs. The rollout's gpu_memory_utilization has no part in it.",
        "docs/check.md, Logits memory",
        fixed_by="logits" if logits.patchable and patched < LARGE_PEAK_GB else None,
    )


def debug_variables(job: Job) -> Iterator[Finding]:
    """Flag a variable that is meant for debugging, and slows every step."""
    for name, (value, effect) in DEBUG_VARIABLES.items():
        if (job.variable(name) or "").upper() == value:
            message = f"{name}={value} is for debugging. It {effect}, which slows every step."
            fix, source = "Unset it, unless you are looking for a fault.", "the variable's documentation"
            yield Finding("debug-variable", "warning", (name,), message, fix, source)


LAYOUT_CHECKS = (gpus_divide, experts_divide)
CHECKS = (*LAYOUT_CHECKS, overlap, inflated_router_loss, single_samples, logits_memory, debug_variables)
