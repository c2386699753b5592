"""Rules on SkyRL's batch sizes, placement and conflicting settings."""

from collections.abc import Iterator

from packaging.version import Version

from rlpatch.config.launch import Finding, Form
from rlpatch.config.lookup import version_of
from rlpatch.tools.check.size_findings import indivisible, uneven_gpus
from rlpatch.tools.check.wording import first_few
from rlpatch.trainers.skyrl.job import ENGINE, MEGATRON, SkyrlJob

_VALIDATE = "skyrl/train/utils/utils.py, validate_cfg"
_STOPS = "the job stops at start"


def mini_batch_fits(job: SkyrlJob) -> Iterator[Finding]:
    """Flag a training batch that is not a whole number of mini-batches."""
    keys = (job.step_keys[0], job.batch_keys[0])
    mini, batch = map(job.size, keys)
    if batch % mini:
        yield indivisible(keys, f"{batch} prompts are not a whole number of mini-batches of {mini}", _STOPS, _VALIDATE)


def mini_batch_divides(job: SkyrlJob) -> Iterator[Finding]:
    """Flag a mini-batch that does not divide into DP ranks, or on a rank into micro-batches."""
    samples, remainder = divmod(job.step, job.dp)
    uneven = f"An optimizer step's {job.step} samples cannot be split evenly across {job.dp} DP ranks"
    if not samples or (remainder and job.batch // job.dp % samples):
        yield indivisible(job.step_keys, uneven, _STOPS, _VALIDATE)
    elif samples % job.micro:  # it checks this even under a token budget
        what = f"A rank's {samples} samples in an optimizer step are not a whole number of micro-batches of {job.micro}"
        yield indivisible((job.micro_key, job.step_keys[0]), what, _STOPS, _VALIDATE)


def reference_divides(job: SkyrlJob) -> Iterator[Finding]:
    """Flag parallel sizes of the reference model whose product does not divide its GPUs."""
    if job.megatron and job.uses_reference:
        gpus = job.product(tuple(key.replace("policy", "ref") for key in job.gpu_keys))
        keys = tuple(key.replace("policy", "ref") for key in job.split_keys)
        yield from uneven_gpus(job, gpus, keys, _VALIDATE)


def colocation(job: SkyrlJob) -> Iterator[Finding]:
    """Flag inference engines that do not have exactly the policy's GPUs under `colocate_all`."""
    names = ("num_engines", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
    keys = tuple(f"{ENGINE}.{name}" for name in names)
    if job.launch.is_old_skyrl and not job.chosen(keys[0]):
        keys = ("generator.num_inference_engines", *(f"generator.inference_engine_{name}" for name in names[1:]))
    if (job.launch.form is Form.FRAGMENT or job.launch.is_old_skyrl) and not job.chosen(keys[0]):
        return
    if job.get("trainer.placement.colocate_all") and (rollout := job.product(keys, 1)) != job.gpus:
        message = f"Under colocate_all, the policy has {job.gpus} GPUs but the engines have {rollout}, so {_STOPS}."
        fix = f"Make num_engines times each engine's GPUs {job.gpus}, or set trainer.placement.colocate_all=false."
        yield Finding("parallel-sizes", "error", (keys[0], job.gpu_keys[0]), message, fix, _VALIDATE)


def colocated_models(job: SkyrlJob) -> Iterator[Finding]:
    """Flag a reference model or critic that shares the policy's GPUs but is given another number of them."""
    has_reference = job.uses_reference
    all_share = job.get("trainer.placement.colocate_all")
    beside_policy = {
        "ref": has_reference and (all_share or job.get("trainer.placement.colocate_policy_ref")),
        "critic": all_share and job.text("trainer.critic.model.path"),
    }
    for role in (role for role, shares in beside_policy.items() if shares):
        keys = tuple(key.replace("policy", role) for key in job.gpu_keys)
        if (gpus := job.product(keys)) != job.gpus:
            message = f"The {role} model shares the policy's {job.gpus} GPUs, but is given {gpus}, so {_STOPS}."
            fix = (
                "Set "
                + " ".join(f"{key}={job.size(policy_key)}" for key, policy_key in zip(keys, job.gpu_keys, strict=True))
                + "."
            )
            yield Finding("parallel-sizes", "error", keys, message, fix, "skyrl/train/trainer.py, build_models")


def conflicts(job: SkyrlJob) -> Iterator[Finding]:
    """Flag a KL loss together with a KL penalty in the reward."""
    keys = ("trainer.algorithm.use_kl_in_reward", "trainer.algorithm.use_kl_loss")
    if all(map(job.get, keys)):
        message = f"use_kl_in_reward excludes use_kl_loss, which is on by default, so {_STOPS}."
        yield Finding("conflicting-settings", "error", keys, message, "Turn one of them off.", _VALIDATE)


def unread(job: SkyrlJob) -> Iterator[Finding]:
    """Flag the other backend's settings, and a micro-batch size under a token budget."""
    unread_section, read_section = (
        ("fsdp_config", "megatron_config") if job.megatron else ("megatron_config", "fsdp_config")
    )
    keys = tuple(key for key in job.launch.settings if f".{unread_section}." in key and job.changed(key))
    if keys:
        verb = "have" if keys[1:] else "has"
        message = f"{first_few(keys, 1)} {verb} no effect: trainer.strategy is {job.get('trainer.strategy')}."
        fix = f"Use the keys under {read_section}, or change trainer.strategy."
        yield Finding("unread-setting", "warning", keys, message, fix, "skyrl/backends/skyrl_train/workers")
    if job.by_tokens and job.changed(job.micro_key):
        message = f"{job.micro_key} does not size micro-batches under a token budget."
        fix = f"Size them with {job.budget_key}."
        yield Finding("unread-setting", "note", (job.micro_key,), message, fix, "skyrl/train/config/config.py")


def overlap_gradients(job: SkyrlJob) -> Iterator[Finding]:
    """Flag `overlap_grad_reduce` with a token budget, which gives wrong gradients."""
    key = f"{MEGATRON}.ddp_config.overlap_grad_reduce"
    if job.megatron and job.get(key) and job.by_tokens:
        yield Finding(
            "overlap-gradients",
            "error",
            (key, job.budget_key),
            "A token budget varies the number of micro-batches. With overlap_grad_reduce, a step that has more than "
            "the first gets wrong gradients with no error, and one that has fewer crashes.",
            "Turn one of the two off.",
            "https://github.com/NovaSky-AI/SkyRL/issues/2146",
            fixed_by="overlap",
        )


def overlap_with_per_token_loss(job: SkyrlJob) -> Iterator[Finding]:
    """Flag `overlap_grad_reduce` with `calculate_per_token_loss`, which SkyRL 0.5 refuses."""
    keys = (
        f"{MEGATRON}.ddp_config.overlap_grad_reduce",
        f"{MEGATRON}.transformer_config_kwargs.calculate_per_token_loss",
    )
    if job.megatron and job.is_release(">=0.5") and all(map(job.get, keys)):
        message = "calculate_per_token_loss excludes overlap_grad_reduce, so the job stops as the model loads."
        source = "skyrl/backends/skyrl_train/workers/megatron/megatron_model_wrapper.py"
        yield Finding("conflicting-settings", "error", keys, message, "Turn one of them off.", source)


def expandable_segments(job: SkyrlJob) -> Iterator[Finding]:
    """Flag expandable segments with vLLM before 0.20.1. Every supported SkyRL requires a newer one."""
    name, key, vllm = "PYTORCH_CUDA_ALLOC_CONF", f"{ENGINE}.use_expandable_segments", version_of("vllm", job.pins)
    if vllm and vllm < Version("0.20.1") and job.get("trainer.placement.colocate_all"):
        is_on = {name: "expandable_segments:True" in (job.variable(name) or ""), key: job.get(key)}
        for cause in filter(is_on.get, is_on):
            message = f"Expandable segments break the sleep mode of vLLM {vllm}. The rollout engine refuses to start."
            source = "https://github.com/vllm-project/vllm/pull/40812"
            yield Finding("expandable-segments", "error", (cause,), message, "Remove it, or use vLLM 0.20.1.", source)


CHECKS = (
    *(reference_divides, colocation, colocated_models, mini_batch_fits, mini_batch_divides, conflicts, unread),
    *(overlap_gradients, overlap_with_per_token_loss, expandable_segments),
)
