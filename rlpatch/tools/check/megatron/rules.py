"""The rules for Megatron-LM's own training scripts, and for NeMo's."""

from collections.abc import Iterator

from rlpatch.config.launch import Finding
from rlpatch.config.lookup import known
from rlpatch.tools.check.size_findings import indivisible, interleaved
from rlpatch.trainers.megatron.job import MegatronLMJob, NemoJob

_ARGUMENTS = "megatron/training/arguments.py, validate_args"
_STOPS = "the job stops at start"
TORCH_FSDP = "--use-torch-fsdp2"
NO_FUSION = "--no-gradient-accumulation-fusion"


def _megatron_fsdp(job: MegatronLMJob) -> str | None:
    return next(filter(job.get, ("--use-megatron-fsdp", "--use-custom-fsdp")), None)


def fsdp_fusion(job: MegatronLMJob) -> Iterator[Finding]:
    """Flag gradient accumulation fusion with torch FSDP2, or with Megatron-FSDP's double buffering before 0.19."""
    if job.get(NO_FUSION) or job.get("--gradient-accumulation-fusion") is False:
        return
    fusion = "gradient accumulation fusion, which is on by default"
    if job.get(TORCH_FSDP):
        message = f"torch FSDP2 excludes {fusion}, so {_STOPS}."
        yield Finding("fsdp-fusion", "error", (TORCH_FSDP, NO_FUSION), message, f"Add {NO_FUSION}.", _ARGUMENTS)
    flag, version = _megatron_fsdp(job), job.release.version
    double = flag and next(filter(job.get, ("--fsdp-double-buffer", "--use-nccl-ub", "--nccl-ub")), None)
    if flag and double and not (version and job.is_release(">=0.19")):
        yield Finding(
            "fsdp-fusion",
            "error" if version else "warning",
            (flag, double, NO_FUSION),
            f"Before megatron-core 0.19, Megatron-FSDP with double buffering runs out of buffers under {fusion}. "
            'The job crashes with "No buffer found for bucket_id".',
            f"Add {NO_FUSION}, remove {double}, or use megatron-core 0.19.",
            "https://github.com/NVIDIA/Megatron-LM/pull/5222",
        )


def fsdp_conflicts(job: MegatronLMJob) -> Iterator[Finding]:
    """Flag the options that torch FSDP2 excludes."""
    if not job.get(TORCH_FSDP):
        return
    sizes = ("--pipeline-model-parallel-size", "--expert-model-parallel-size")
    for flag in (*sizes, "--use-distributed-optimizer", "--fp16"):
        if known(lambda: job.size(flag) > 1 if flag in sizes else job.get(flag)):  # noqa: B023 - called at once
            message = f"torch FSDP2 excludes {flag}, so {_STOPS}."
            yield Finding("conflicting-settings", "error", (flag, TORCH_FSDP), message, "Remove one.", _ARGUMENTS)


def max_connections(job: MegatronLMJob) -> Iterator[Finding]:
    """Flag `CUDA_DEVICE_MAX_CONNECTIONS=1` with either kind of FSDP."""
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    fsdp = TORCH_FSDP if job.get(TORCH_FSDP) else _megatron_fsdp(job)
    if fsdp and job.variable(name) == "1":
        message = f"FSDP needs more than one connection to overlap its communication, so {_STOPS}."
        yield Finding("max-connections", "error", (name, fsdp), message, f"Unset {name}.", _ARGUMENTS)


def batch_divides(job: MegatronLMJob) -> Iterator[Finding]:
    """Flag a global batch that does not divide into DP ranks and micro-batches."""
    if job.step % (job.dp * job.micro) and not job.get("--decrease-batch-size-if-needed"):
        what = f"{job.step} samples cannot be split evenly across {job.dp} DP ranks in micro-batches of {job.micro}"
        source = "megatron/core/num_microbatches_calculator.py"
        yield indivisible((*job.step_keys, job.micro_key), what, _STOPS, source)


def virtual_pipeline(job: MegatronLMJob) -> Iterator[Finding]:
    """Flag a virtual pipeline that the interleaved schedule cannot run."""
    flags = ("--num-layers-per-virtual-pipeline-stage", "--num-virtual-stages-per-pipeline-rank")
    flag = next(filter(job.get, flags), None)
    if flag and not job.get("--microbatch-group-size-per-virtual-pipeline-stage"):
        per_stage = job.size("--num-layers") // job.size(job.split_keys[1], 1) if flag == flags[0] else 0
        if (per_stage // job.size(flag) if per_stage else job.size(flag)) > 1:
            yield from interleaved(job, flag)


def overlap(job: MegatronLMJob) -> Iterator[Finding]:
    """Flag an overlap option without the option that it needs."""
    for rule, flag, needed in (
        ("param-gather", "--overlap-param-gather", "--overlap-grad-reduce"),
        ("tp-comm-overlap", "--tp-comm-overlap", "--sequence-parallel"),
    ):
        if known(lambda: job.get(flag) and not job.get(needed)):  # noqa: B023 - called at once
            yield Finding(rule, "error", (flag, needed), f"{flag} needs {needed}, so {_STOPS}.", "Add it.", _ARGUMENTS)


def nemo_batch(job: NemoJob) -> Iterator[Finding]:
    """Flag NeMo's `global_batch_size`, which does nothing for a Hugging Face model."""
    key, effective_key = "global_batch_size", "accumulate_grad_batches"
    if "model" not in job.launch.settings or not job.chosen(key):
        return
    step, wanted = known(lambda: job.step), known(lambda: job.size(key))
    count = known(lambda: job.size(key) // (job.micro * job.dp))
    actual = f" Each optimizer step has {step} samples." if step else ""
    yield Finding(
        "unread-setting",
        "note" if step and step == wanted else "warning",
        (key,),
        f"The data module's {key} does nothing for a Hugging Face model.{actual}",
        f"Pass {effective_key}{f'={count}' if count else ''} to the Trainer. micro_batch_size is each rank's batch.",
        "NVIDIA/NeMo's maintainers, on a report that it had no effect with HFAutoModel in NeMo 25.04",
    )


CHECKS = (fsdp_fusion, fsdp_conflicts, max_connections, batch_divides, virtual_pipeline, overlap)
