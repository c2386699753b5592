"""Read SkyRL's config as a `Job`."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rlpatch.batching.objections import Objections
from rlpatch.config.engine import Engine
from rlpatch.config.lookup import known, live_config, version_of
from rlpatch.core import Cause, Decision, Incompatible, NotNeeded
from rlpatch.job import Job, Observed, Overlap
from rlpatch.trainers.megatron import settings

MEGATRON = "trainer.policy.megatron_config"
ALGORITHM = "trainer.algorithm"
ENGINE, SAMPLING = "generator.inference_engine", "generator.sampling_params"
ACROSS_SAMPLES = ("clip_cov", "kl_cov")  # the other policy losses are sums over tokens
ROLLOUT_LOSSES = ("rollout_is", "dppo", "reinforce")  # their ratio is to the rollout's log-probs
CORRECTIONS = (
    *("tis_ratio_type", "sequence_mask_metric", "token_mask_is_threshold_low"),
    *("outlier_token_is_threshold_low", "outlier_token_is_threshold_high"),
)


@functools.cache
def _installed_version() -> str:
    return str(version_of("skyrl", {}))


def live_job(config: object, observed: Observed) -> "SkyrlJob":
    """Return the job for the config object of the SkyRL that is running in this process."""
    return SkyrlJob(*live_config("skyrl", _installed_version(), config), observed=observed)


class SkyrlJob(Job):
    """The settings of a SkyRL job, on any supported release."""

    entry_point = re.compile(r"(^|\.)skyrl\.train\.entrypoints\.main_base$")
    own_keys = re.compile(
        r"generator\.|trainer\.(policy|placement|algorithm|strategy|train_batch_size|micro_|max_tokens_per_micro)"
    )
    gpu_keys = ("trainer.placement.policy_num_gpus_per_node", "trainer.placement.policy_num_nodes")
    batch_keys = ("trainer.train_batch_size", "generator.n_samples_per_prompt")
    step_keys = ("trainer.policy_mini_batch_size", "generator.n_samples_per_prompt")
    micro_key = "trainer.micro_train_batch_size_per_gpu"
    budget_key = "trainer.max_tokens_per_microbatch"
    model_key = "trainer.policy.model.path"
    estimator_key = f"{ALGORITHM}.advantage_estimator"
    ddp_key = f"{MEGATRON}.ddp_config"
    transformer_key = f"{MEGATRON}.transformer_config_kwargs"
    sets_token_budget = f"{budget_key}=TOKENS"
    packing_key = "trainer.remove_microbatch_padding"
    engine_split_key = f"{ENGINE}.tensor_parallel_size"
    eager_key = f"{ENGINE}.enforce_eager"
    mismatch_metric = "policy/rollout_train_logprobs_abs_diff_mean"

    @property
    def megatron(self) -> bool:
        """Return whether `trainer.strategy` is Megatron."""
        return bool(self.get("trainer.strategy") == "megatron")

    @property
    def has_known_workers(self) -> bool:
        """Return whether the job is on Megatron, the only backend of SkyRL's that rlpatch can patch."""
        return self.megatron

    @property
    def split_keys(self) -> tuple[str, ...]:
        """Return the keys for TP, PP and CP on Megatron, or the key for sequence parallelism on FSDP."""
        if self.megatron:
            return tuple(f"{MEGATRON}.{name}" for name in settings.SPLITS)
        return ("trainer.policy.sequence_parallel_size",)

    @property
    def overlap(self) -> Overlap:
        """Return the user's settings for overlap.

        False counts as not set: it is SkyRL's default, and a running job cannot tell that from a user's choice.
        """
        given = settings.overlap_of(self)
        return replace(given, grad_reduce=given.grad_reduce or None, param_gather=given.param_gather or None)

    @property
    def why_overlap_cannot_be_set(self) -> Incompatible | None:
        """Return an objection if `calculate_per_token_loss` is on, or may be."""
        # Megatron-Bridge turns it on by itself for vision models under CP.
        may_be_set = self.sequence_split > 1 and (self.model.has_tower or not self.model.config)
        if may_be_set or self.get(f"{self.transformer_key}.calculate_per_token_loss"):
            return Incompatible("SkyRL does not allow it with calculate_per_token_loss", cause=Cause.SETTINGS)
        return None

    @property
    def gathers_before_export(self) -> bool:
        """Return whether this release gathers the weights before an export, as 0.5 and later do."""
        return self.is_release(">=0.5")

    @property
    def by_tokens(self) -> bool:
        """Return whether `max_tokens_per_microbatch` is set."""
        return self.is_positive(self.budget_key)

    @property
    def packs_rows(self) -> bool:
        """Return whether `remove_microbatch_padding` is on."""
        return bool(self.get(self.packing_key, True))

    @property
    def longest(self) -> int:
        """Return the generator's longest input plus its longest response, in tokens."""
        prompt = self.size("generator.max_input_length", self.size("trainer.max_prompt_length"))
        return prompt + self.size("generator.sampling_params.max_generate_length")

    @property
    def tokens(self) -> int:
        """Return the most tokens that one GPU has in a micro-batch. SkyRL's budget is for all CP ranks together."""
        return super().tokens // self.sequence_split if self.by_tokens else super().tokens

    @property
    def recompute_granularity(self) -> str | None:
        """Return what Megatron gets. SkyRL's own switch overrules the setting, which is `full` by default."""
        granularity: str | None = self.get(f"{self.transformer_key}.recompute_granularity", "full")
        return granularity if self.get("trainer.gradient_checkpointing", True) else None

    @property
    def transformer(self) -> Mapping[str, Any]:
        """Return the loaded model's TransformerConfig fields, or else those that the config will lead to."""
        if self.observed.transformer is not None:
            return self.observed.transformer
        section = MEGATRON
        defaults = {name: self.get(f"{section}.{name}") for name in (*settings.ROUTER, "moe_enable_routing_replay")}
        if (has_bias := self.get(f"{section}.{settings.BIAS[0]}")) is not None:
            defaults[settings.BIAS[0]] = has_bias
        defaults["mtp_num_layers"] = self.get("trainer.mtp.enabled")
        return settings.expected_settings(self, f"{section}.transformer_config_kwargs", defaults)

    def model_objections(self, *, training: bool) -> Objections:
        """Return what Megatron's settings, LoRA dropout, images and the readers of the logits allow."""
        joins_samples = self.is_release("<0.4") and self.packs_rows
        objections = settings.objections(self.transformer, training=training, joins_samples=joins_samples)
        if self.get("trainer.policy.model.lora.rank") and self.get("trainer.policy.model.lora.dropout"):
            dropout = settings.DROPOUT
            objections |= Objections(rebalance=dropout, share_prefixes=dropout, equate_log_probs=dropout)
        if self.model.has_tower and not self.get("trainer.policy.language_model_only") and self.stages > 1:
            reason = "later pipeline stages do not get the images, so they cannot tell which samples are alike"
            objections |= Objections(share_prefixes=Incompatible(reason))
        for key, reader in (
            ("trainer.mtp.enabled", "the MTP loss"),
            (f"{ALGORITHM}.enable_sample_support_replay", "sample support replay"),
        ):
            if self.get(key):
                why = Incompatible(f"{reader} reads the logits, and not only the log-probs")
                objections |= Objections(trim_head=why, replay_loss=why if training else None)
        return objections

    def loss_forecast(self) -> Objections:
        """Return what SkyRL's own loss allows with these settings."""
        objections, policy = Objections(), self.get(f"{ALGORITHM}.policy_loss_type")
        for name, term in (("kl", "KL loss"), ("entropy", "entropy bonus")):
            if self.get(f"{ALGORITHM}.use_{name}_loss") and self.get(f"{ALGORITHM}.{name}_loss_coef"):
                objections |= Objections(drop_zero_advantage=Incompatible(f"the {term} acts on every sample"))
        if policy == "clip_cov":
            objections |= Objections(rebalance=Incompatible("the clip_cov policy loss draws random numbers"))
        if policy in ACROSS_SAMPLES:
            objections |= Objections(repack=Incompatible(f"the {policy} policy loss looks across a micro-batch"))
        return objections

    @property
    def old_log_probs_blocker(self) -> Decision | None:
        """Return which setting needs every old log-prob before the update, or computes none at all."""
        rewards_kl = self.get(f"{ALGORITHM}.use_kl_in_reward")
        # Only for a launch: in a running job, SkyRL itself does not make the call.
        policy, chosen = self.get(f"{ALGORITHM}.policy_loss_type"), self.launch.settings
        corrections = (f"{ALGORITHM}.off_policy_correction.{name}" for name in CORRECTIONS)
        corrects = any(key in chosen and self.get(key) is not None for key in corrections)
        by_rollout = policy in ROLLOUT_LOSSES or (
            policy == "cispo" and self.text(f"{ALGORITHM}.cispo.cispo_anchor") == "rollout"
        )
        if by_rollout and not (rewards_kl or corrects) and self.launch.live is None:
            return NotNeeded("SkyRL computes no old log-probs for this loss")
        for holds, reason in (
            (rewards_kl, "the KL reward reads them"),
            (self.get("trainer.dump_data_batch"), "dump_data_batch reads them"),
            (self.get("trainer.critic.model.path"), "the critic's update comes first"),
            (self.size("trainer.update_epochs_per_batch", 1) > 1, "a later epoch reads them"),
        ):
            if holds:
                return Incompatible(f"old log-probs are all computed, since {reason}")
        return None

    @property
    def uses_reference(self) -> bool:
        """Return whether the KL loss or the KL reward is on."""
        return bool(self.get(f"{ALGORITHM}.use_kl_loss") or self.get(f"{ALGORITHM}.use_kl_in_reward"))

    @property
    def has_kl_reward(self) -> bool:
        """Return whether `use_kl_in_reward` is on with a coefficient above zero."""
        return bool(self.get(f"{ALGORITHM}.use_kl_in_reward")) and not self.has_unread_reference

    @property
    def has_unread_reference(self) -> bool:
        """Return whether the KL loss or the KL reward is on while `kl_loss_coef` is zero."""
        return self.uses_reference and self.get(f"{ALGORITHM}.kl_loss_coef") == 0

    @property
    def stages(self) -> int:
        """Return the number of pipeline stages, on Megatron."""
        return self.size(self.split_keys[1], 1)

    @property
    def fused_head(self) -> bool:
        """Return whether `fused_lm_head_logprob` is on."""
        return bool(self.get("trainer.fused_lm_head_logprob"))

    @property
    def logits_copies(self) -> float | None:
        """Return how many 16-bit copies of the logits stock SkyRL holds at its peak. It is known for Megatron only."""
        if not self.megatron:
            return None
        return 10 if self.get(f"{ALGORITHM}.use_entropy_loss") else 4

    @property
    def engine(self) -> Engine | None:
        """Return SkyRL's vLLM, unless the job uses servers that are already running."""
        if self.get(f"{ENGINE}.external_proxy_url") or self.get(f"{ENGINE}.external_server_urls"):
            return None
        return Engine.read(self, "vllm", ENGINE, f"{ENGINE}.engine_init_kwargs")

    @property
    def rollout_replicas(self) -> int:
        """Return `num_engines`."""
        return self.size(f"{ENGINE}.num_engines")

    @property
    def generates_in_turn(self) -> bool:
        """Return whether the fully asynchronous trainer is off."""
        return not self.get("trainer.fully_async.enabled")

    @property
    def filters_groups(self) -> bool:
        """Return whether dynamic sampling filters or replaces groups."""
        return self.get(f"{ALGORITHM}.dynamic_sampling.type") in ("filter", "replace")

    @property
    def has_own_drafts(self) -> bool:
        """Return whether MTP or the engine's `speculative_config` is on."""
        own = f"{ENGINE}.speculative_config"
        return bool(self.get("trainer.mtp.enabled") or self.get(own) or self.get(f"{own}.method"))

    @property
    def drafts_blocker(self) -> str | None:
        """Return which sampling or engine setting rules out speculative decoding, or None."""

        def samples_with(*names: str) -> bool:
            sections = (SAMPLING, "generator.eval_sampling_params")
            keys = (
                f"{section}.{inner}{name}"
                for section in sections
                for inner in ("", "additional_kwargs.")
                for name in names
            )
            return any(known(functools.partial(self.get, key)) for key in keys)  # SkyRL derives evaluation's

        for holds, reason in (
            (samples_with("stop"), "accepted drafts would run past a stop string, and stay in the sample's tokens"),
            (samples_with("min_p", "logit_bias"), "vLLM refuses min_p and logit_bias under speculative decoding"),
            (self.get(f"{ENGINE}.enable_return_routed_experts"), "router replay has not been checked with drafts"),
            (self.get(f"{ENGINE}.enable_return_sample_support_set"), "support replay has not been checked with drafts"),
            (self.size(f"{ENGINE}.pipeline_parallel_size", 1) > 1, "the engine has pipeline stages"),
            (self.get(f"{ENGINE}.enable_pd"), "prefill and decode have engines and arguments of their own"),
        ):
            if holds:
                return reason
        return None

    @property
    def settings_for_trials(self) -> dict[str, object]:
        """Return the rollout's log-probs turned on. SkyRL's data always has a seed."""
        return {f"{SAMPLING}.logprobs": 1} if self.get(f"{SAMPLING}.logprobs") is None else {}

    @property
    def has_adapters(self) -> bool:
        """Return whether LoRA or MTP is on."""
        return bool(self.get("trainer.policy.model.lora.rank") or self.get("trainer.mtp.enabled"))

    @property
    def frees_checkpoints(self) -> str | None:
        """Return the override for fully reshardable optimizer state, if the job's checkpoints need it."""
        key, folder = f"{MEGATRON}.dist_ckpt_optim_fully_reshardable", self.text("trainer.ckpt_path")
        if self.get(key):
            return None
        mode = self.get("trainer.resume_mode")
        saved_before = "://" in folder or os.path.exists(os.path.join(folder, "latest_ckpt_global_step.txt"))
        uses_checkpoints = self.is_positive("trainer.ckpt_interval") or mode == "from_path"
        return f"{key}=true" if uses_checkpoints or (mode == "latest" and saved_before) else None
