"""Rules that hold for more than one trainer."""

from collections.abc import Iterator

from rlpatch.check.job import Job, known
from rlpatch.check.launch import Finding, Severity
from rlpatch.check.logits import WITH_PATCH, logits_of
from rlpatch.check.sizes import Sizes, sizes_of

LARGE_PEAK_GB = 20  # a quarter of an 80 GB device
_PARALLEL_STATE = "megatron/core/parallel_state.py, initialize_model_parallel"
SCHEDULES = "megatron/core/pipeline_parallel/schedules.py, forward_backward_pipelining_with_interleaving"


def shown(job: Job, keys: tuple[str, ...]) -> str:
    """The product of those keys that matter, with their values."""
    factors = [f"{key.rpartition('.')[2]} {size}" for key in keys if (size := job.size(key, 1)) > 1]
    return " x ".join(factors) or "1"


def uneven_gpus(sizes: Sizes, gpus: int, keys: tuple[str, ...], source: str) -> Iterator[Finding]:
    if gpus % (group := sizes.product(keys, 1)):
        yield Finding(
            "parallel-sizes",
            "error",
            (*(key for key in keys if sizes.job.size(key, 1) > 1), *sizes.gpu_keys[:1]),
            f"{gpus} GPUs cannot be divided into groups of {group} ({shown(sizes.job, keys)}), so the job stops "
            "before it trains.",
            f"Make that product divide {gpus}, or use a multiple of {group} GPUs.",
            source,
        )


def gpus_divide(job: Job) -> Iterator[Finding]:
    sizes = sizes_of(job)
    source = _PARALLEL_STATE if sizes.megatron else "torch.distributed.device_mesh, init_device_mesh"
    yield from uneven_gpus(sizes, sizes.gpus, sizes.split_keys, source)


def experts_divide(job: Job) -> Iterator[Finding]:
    sizes = sizes_of(job)
    if sizes.megatron and sizes.dp:
        tp, pp, _ = sizes.split_keys
        ep, etp = (tp.replace("tensor", "expert"), tp.replace("tensor_model", "expert_tensor"))
        etp = etp.replace("tensor-model", "expert-tensor")
        if job.size(ep, 1) > 1:  # Megatron splits experts as it does other layers, unless told otherwise
            yield from uneven_gpus(sizes, sizes.gpus, (ep, etp if job.get(etp) else tp, pp), _PARALLEL_STATE)


def indivisible(keys: tuple[str, ...], what: str, outcome: str, source: str, severity: Severity = "error") -> Finding:
    fix = f"Change {' or '.join(key.rpartition('.')[2] for key in keys[:2])} so that it divides evenly."
    return Finding("batch-sizes", severity, keys, f"{what}, so {outcome}.", fix, source)


def interleaved(sizes: Sizes, key: str) -> Iterator[Finding]:
    """For a job that has a virtual pipeline, which `key` turned on."""
    pp_key = sizes.split_keys[1]
    if (pp := sizes.job.size(pp_key, 1)) == 1:
        message = "A virtual pipeline needs more than one pipeline stage, so the job stops at start."
        yield Finding("virtual-pipeline", "error", (key,), message, f"Remove {key}.", _PARALLEL_STATE)
        return
    rows = sizes.step // sizes.dp
    count = rows if sizes.by_tokens else -(-rows // sizes.micro)
    if count < pp or (count % pp and not sizes.by_tokens):
        yield Finding(
            "virtual-pipeline",
            "error",
            (key, pp_key, sizes.step_keys[0]),
            f"A virtual pipeline runs micro-batches in groups of {pp}, one for each stage, but a rank has "
            f"{'at most ' * sizes.by_tokens}{count} in an optimizer step, so the first update crashes.",
            f"Give each rank a multiple of {pp} micro-batches, or remove {key}.",
            SCHEDULES,
        )


def overlap(sizes: Sizes, ddp: str, transformer: str) -> Iterator[Finding]:
    """For verl and SkyRL, given the sections that they hand to Megatron."""
    job, gather, reduce = sizes.job, f"{ddp}.overlap_param_gather", f"{ddp}.overlap_grad_reduce"
    if job.get(tp_overlap := f"{transformer}.tp_comm_overlap"):
        yield Finding(
            "tp-comm-overlap",
            "error" if sizes.vocabulary_split > 1 or "overlap" in job.launch.patches else "warning",
            (tp_overlap,),
            "tp_comm_overlap needs one fixed sequence length, and buffers that the trainer does not set up. Rollouts "
            "vary in length, so with tensor parallelism the job crashes. rlpatch refuses to start with it.",
            "Remove it.",
            "https://github.com/NVIDIA/TransformerEngine/issues/1303",
        )
    if not job.get(gather):
        return
    if not job.get(reduce) and "overlap" not in job.launch.patches:
        message = "Megatron supports overlap_param_gather only with overlap_grad_reduce, and nothing checks that here."
        fix = f"Set {reduce} as well, or neither."
        yield Finding("param-gather", "warning", (gather, reduce), message, fix, "megatron/training/arguments.py")
    gathers_itself = job.launch.trainer == "skyrl" and job.is_release(">=0.5")
    if known(lambda: sizes.dp) != 1 and not gathers_itself:
        yield Finding(
            "stale-weights",
            "error",
            (gather,),
            "With overlap_param_gather, updated weights are gathered only in the next forward pass. With more than "
            "one DP rank, the rollout engine gets stale weights, while the loss looks normal.",
            "Turn it off.",
            "megatron/core/distributed/distributed_data_parallel.py, start_param_sync",
            fixed_by="overlap",
        )


def single_samples(sizes: Sizes, estimator: str, source: str) -> Iterator[Finding]:
    key = sizes.step_keys[1]
    if sizes.job.get(estimator) == "grpo" and sizes.job.size(key) == 1 and sizes.job.stock:
        message = (
            "GRPO compares the samples of one prompt. With one sample there is no baseline: it learns raw rewards."
        )
        yield Finding("group-size", "warning", (key, estimator), message, f"Set {key} to 2 or more.", source)


def logits_memory(job: Job) -> Iterator[Finding]:
    sizes, logits = sizes_of(job), logits_of(job)
    if logits.copies is None or (peak := logits.size * logits.copies) < LARGE_PEAK_GB:
        return
    key, patched = sizes.budget_key if sizes.by_tokens else sizes.micro_key, logits.size * WITH_PATCH
    yield Finding(
        "logits-memory",
        "warning",
        (key,),
        f"One micro-batch's logits take up to {logits}. Log-probs, entropy and their gradients raise that to about "
        f"{peak:.0f} GB{f', or {patched:.0f} GB with rlpatch' if logits.patchable else ''}. That shows as memory "
        "spikes in the update, and can run out of memory.",
        f"Lower {key}, or spread each sequence over more GPUs. The rollout's gpu_memory_utilization has no part in it.",
        "docs/check.md, Logits memory",
        fixed_by="logits" if logits.patchable and patched < LARGE_PEAK_GB else None,
    )
