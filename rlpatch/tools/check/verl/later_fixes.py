"""Faults on verl's Megatron path that a later release fixes, and that a launch's settings would meet."""

from collections.abc import Iterator

from rlpatch.config.launch import Finding, Severity
from rlpatch.trainers.verl.job import ACTOR, MEGATRON, MODEL, ROLLOUT, TRANSFORMER, VerlJob


def _fixed_in(
    release: str, pull: int, severity: Severity, keys: tuple[str, ...], message: str, way_out: str, patch: str = ""
) -> Finding:
    """Return a finding whose fix is `way_out`, or the release that has the pull request."""
    fix, source = f"{way_out}, or use verl {release} or later.", f"https://github.com/verl-project/verl/pull/{pull}"
    return Finding("fixed-later", severity, keys, message, fix, source, patch or None)


def temperature(job: VerlJob) -> Iterator[Finding]:
    """Flag a sampling temperature on verl 0.5, whose Megatron workers ignore it."""
    key = f"{ROLLOUT}.temperature"
    if job.is_release("<0.6") and job.megatron and job.get(key, 1) not in (0, 1):
        message = f"{job.release} computes log-probs at temperature 1, so it trains another policy than it samples."
        yield _fixed_in("0.6", 3133, "warning", (key,), message, "Set it to 1")


def entropy_bonus(job: VerlJob) -> Iterator[Finding]:
    """Flag an entropy bonus on verl 0.5, which raises in backward."""
    key = f"{ACTOR}.entropy_coeff"
    if job.is_release("<0.6") and job.megatron and job.get(key) and not job.fused_head:
        message = f"{job.release} overwrites the logits that the entropy's gradient needs, so backward raises."
        yield _fixed_in("0.6", 2484, "warning", (key,), message, "Set it to 0", "logits")


def kl_estimator(job: VerlJob) -> Iterator[Finding]:
    """Flag a KL estimator whose name ends in `+` on verl 0.6 and 0.7."""
    uses = {f"{ACTOR}.kl_loss_type": f"{ACTOR}.use_kl_loss", "algorithm.kl_penalty": "algorithm.use_kl_in_reward"}
    for key, switch in uses.items():
        if job.is_release(">=0.6,<0.8") and job.get(switch) and job.text(key).endswith("+"):
            message = f"{job.release} cannot find {job.text(key)}, so the first step raises NotImplementedError."
            yield _fixed_in("0.8", 6058, "error", (key, switch), message, "Remove the +", "backports")


def vectorized_grpo(job: VerlJob) -> Iterator[Finding]:
    """Flag `grpo_vectorized` before verl 0.8, where it differs from `grpo` for groups with close rewards."""
    is_chosen = job.is_release(">=0.6.1,<0.8") and job.get(job.estimator_key) == "grpo_vectorized"
    if is_chosen and job.get("algorithm.norm_adv_by_std_in_grpo"):
        message = "It takes a group's standard deviation as at least 0.001, so close rewards get too small advantages."
        yield _fixed_in("0.8", 6348, "warning", (job.estimator_key,), message, "Write grpo")


def returns_across_turns(job: VerlJob) -> Iterator[Finding]:
    """Flag REINFORCE++ on several turns before verl 0.9."""
    keys = (job.estimator_key, f"{ROLLOUT}.multi_turn.enable")
    if job.is_release("<0.9") and job.get(keys[0]) == "reinforce_plus_plus" and job.get(keys[1]):
        message = f"{job.release} resets the return at each tool response, so only the last turn gets the reward."
        yield _fixed_in("0.9", 7300, "warning", keys, message, "Use another estimator")


def value_loss(job: VerlJob) -> Iterator[Finding]:
    """Flag a critic on the engine workers before verl 0.9."""
    if job.is_release("<0.9") and job.megatron and job.uses_engines and job.has_critic:
        message = "The value loss adds up each micro-batch's own mean, so its gradient grows with their number."
        yield _fixed_in("0.9", 6957, "warning", (job.estimator_key,), message, "Keep the critic's micro-batches fixed")


def mtp_with_context_ranks(job: VerlJob) -> Iterator[Finding]:
    """Flag MTP with CP on verl 0.7's engine workers."""
    keys = (f"{MODEL}.mtp.enable", f"{MEGATRON}.context_parallel_size")
    if job.is_release("<0.8") and job.megatron and job.uses_engines and job.get(keys[0]) and job.size(keys[1]) > 1:
        message = "Only the first CP rank joins the reduction of the MTP loss, so the job hangs."
        yield _fixed_in("0.8", 5895, "warning", keys, message, "Turn one of them off")


def plain_optimizer(job: VerlJob) -> Iterator[Finding]:
    """Flag `use_distributed_optimizer=False` before verl 0.8, which hands it to only a part of Megatron."""
    key = f"{MEGATRON}.use_distributed_optimizer"
    if not (job.is_release("<0.8") and job.megatron and job.get(key) is False):
        return
    if job.is_release("<0.7") or (job.get(f"{MEGATRON}.use_mbridge") and job.get(f"{MEGATRON}.vanilla_mbridge")):
        part, pull = ("optimizer", 4392) if job.is_release("<0.7") else ("gradients' reduction", 5775)
        message = f"{job.release} does not hand it to the {part}, which stays distributed."
        yield _fixed_in("0.8", pull, "warning", (key,), message, "Remove it")


def gradient_precision(job: VerlJob) -> Iterator[Finding]:
    """Note that gradients add up in 16 bits under Megatron-Bridge before verl 0.9.1."""
    key, switch = f"{MEGATRON}.vanilla_mbridge", f"{job.ddp_key}.grad_reduce_in_fp32"
    by_bridge = (
        job.is_release("<0.9.1") and job.megatron and job.get(f"{MEGATRON}.use_mbridge") and job.get(key) is False
    )
    if by_bridge and job.get(switch) is None:
        message = "Under Megatron-Bridge, gradients are added up and reduced in 16 bits, and not in fp32."
        yield _fixed_in("0.9.1", 7485, "note", (key,), message, f"Add +{switch}=True")


def fp8_weights(job: VerlJob) -> Iterator[Finding]:
    """Note that offload leaves FP8 copies of the weights on the device before verl 0.9."""
    keys = (f"{TRANSFORMER}.fp8", f"{MEGATRON}.param_offload")
    if job.is_release("<0.9") and job.megatron and all(map(job.get, keys)):
        message = "Offload leaves Transformer Engine's FP8 copies of the weights on the device, through the rollout."
        yield _fixed_in("0.9", 6952, "note", keys, message, "Leave the engine a byte less for each parameter")


def length_normalized_loss(job: VerlJob) -> Iterator[Finding]:
    """Flag Dr. GRPO's aggregation before verl 0.7.1, which takes no mean over the samples."""
    key = f"{ACTOR}.loss_agg_mode"
    if job.is_release("<0.7.1") and job.get(key) == "seq-mean-token-sum-norm":
        message = "It adds up a micro-batch's samples and takes no mean, so the gradient grows with their number."
        yield _fixed_in("0.7.1", 5417, "warning", (key,), message, "Keep the micro-batches' size fixed")


def latent_attention_with_context_ranks(job: VerlJob) -> Iterator[Finding]:
    """Flag MLA with CP before verl 0.7, where verl builds the model itself."""
    key = f"{MEGATRON}.context_parallel_size"
    has_verls_attention = job.is_release("<0.7") and job.megatron and not job.get(f"{MEGATRON}.use_mbridge")
    if has_verls_attention and job.size(key) > 1 and job.model.config.get("kv_lora_rank"):
        message = "verl's MLA cuts the rotary embedding to one CP rank's tokens, which is too short for a long sample."
        yield _fixed_in("0.7", 4611, "warning", (key,), message, "Set it to 1")


def plain_optimizer_save(job: VerlJob) -> Iterator[Finding]:
    """Flag saves without the distributed optimizer on verl 0.8."""
    keys = (f"{MEGATRON}.use_distributed_optimizer", "trainer.save_freq")
    if job.is_release(">=0.8,<0.9") and job.megatron and job.get(keys[0]) is False and job.is_positive(keys[1]):
        message = "The first save looks for the distributed optimizer's buffer, and raises AttributeError."
        yield _fixed_in("0.9", 5782, "error", keys, message, "Remove it")


def mtp_on_a_masked_context_rank(job: VerlJob) -> Iterator[Finding]:
    """Flag the training of MTP with CP on verl 0.8."""
    keys = (f"{MODEL}.mtp.enable", f"{MODEL}.mtp.enable_train", f"{MEGATRON}.context_parallel_size")
    if job.is_release(">=0.8,<0.9") and job.megatron and all(map(job.get, keys[:2])) and job.size(keys[2]) > 1:
        message = "The MTP loss is NaN where a CP rank holds only prompt tokens."
        yield _fixed_in("0.9", 6464, "warning", keys, message, "Turn one of them off")


def resume_with_mbridge(job: VerlJob) -> Iterator[Finding]:
    """Flag saves with mbridge on verl 0.5, which cannot be resumed."""
    keys, switch = (f"{MEGATRON}.use_mbridge", "trainer.save_freq"), f"{MEGATRON}.use_dist_checkpointing"
    if (
        job.is_release("<0.6")
        and job.megatron
        and job.get(keys[0])
        and job.is_positive(keys[1])
        and not job.get(switch)
    ):
        message = f"{job.release} then saves no optimizer state, and a resume raises as it looks for that."
        yield _fixed_in("0.6", 2519, "warning", keys, message, f"Set {switch}=True")


CHECKS = (
    *(temperature, entropy_bonus, kl_estimator, vectorized_grpo, returns_across_turns, value_loss),
    *(mtp_with_context_ranks, plain_optimizer, gradient_precision, fp8_weights),
    *(length_normalized_loss, latent_attention_with_context_ranks, plain_optimizer_save),
    *(mtp_on_a_masked_context_rank, resume_with_mbridge),
)
