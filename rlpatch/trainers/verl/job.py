"""Read verl's config as a `Job`."""

import functools
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from rlpatch.batching.objections import Objections, unknown_code
from rlpatch.config.engine import ENGINES_OWN, Engine
from rlpatch.config.launch import UNKNOWN, Form
from rlpatch.config.lookup import UnknownError, live_config
from rlpatch.core import Cause, Decision, Incompatible, NotNeeded
from rlpatch.job import Job, Observed, Overlap
from rlpatch.trainers.megatron import settings

WORKERS = "actor_rollout_ref"
ACTOR, ROLLOUT, REF, MODEL = (f"{WORKERS}.{part}" for part in ("actor", "rollout", "ref", "model"))
MEGATRON = f"{ACTOR}.megatron"
TRANSFORMER = f"{MEGATRON}.override_transformer_config"
WORKER_KIND = "trainer.use_legacy_worker_impl"

SEQUENCE_MEANS = ("seq-mean-token-sum", "seq-mean-token-mean")
NORMED = "seq-mean-token-sum-norm"
ACROSS_SAMPLES = ("clip_cov", "kl_cov", "geo_mean")  # these policy losses do not leave the reduction to agg_loss
# verl and its bridges switch the balancing loss off for these, and leave it on for some others.
ROUTED_WITHOUT_LOSS = ("qwen2_moe", "qwen3_moe", "mixtral")


def live_job(config: object, observed: Observed) -> "VerlJob":
    """Return the job for the config object of the verl that is running in this process."""
    return VerlJob(*live_config("verl", sys.modules["verl"].__version__, config), observed=observed)


class VerlJob(Job):
    """The settings of a verl job, on any supported release and backend."""

    entry_point = re.compile(r"(^|\.)verl\.trainer\.main_ppo(_sync)?$")
    own_keys = re.compile(rf"{WORKERS}\.|algorithm\.adv_e|data\.max_response_length|trainer\.n_gpus_per_node")
    key_prefix = f"{WORKERS}."
    gpu_keys = ("trainer.n_gpus_per_node", "trainer.nnodes")
    batch_keys = ("data.train_batch_size", f"{ROLLOUT}.n")
    step_keys = (f"{ACTOR}.ppo_mini_batch_size", f"{ROLLOUT}.n")
    micro_key = f"{ACTOR}.ppo_micro_batch_size_per_gpu"
    budget_key = f"{ACTOR}.ppo_max_token_len_per_gpu"
    model_key = f"{MODEL}.path"
    estimator_key = "algorithm.adv_estimator"
    ddp_key = f"{MEGATRON}.override_ddp_config"
    transformer_key = TRANSFORMER
    sets_token_budget = f"{ACTOR}.use_dynamic_bsz=True"
    packing_key = f"{MODEL}.use_remove_padding"
    engine_split_key = f"{ROLLOUT}.tensor_model_parallel_size"
    eager_key = f"{ROLLOUT}.enforce_eager"
    mismatch_metric = "training/rollout_probs_diff_mean"

    @functools.cached_property
    def model_engine(self) -> str:
        """Return the `model_engine` that the launch sets, or else the one that its config name or keys imply."""
        launch, setting = self.launch, self.launch.settings.get("model_engine")
        if setting and isinstance(setting.value, str):
            return setting.value
        if "megatron" in launch.config_name:
            return "megatron"
        if self.stock and launch.form is Form.COMMAND and not launch.incomplete and not self.model_engine_unknown:
            return "dp"
        if strategy := launch.settings.get(f"{ACTOR}.strategy"):
            return "megatron" if strategy.value == "megatron" else "dp"
        has_megatron_keys = any(".actor.megatron." in key or ".ref.megatron." in key for key in launch.settings)
        return "megatron" if has_megatron_keys else "dp"

    @property
    def model_engine_unknown(self) -> bool:
        """Return whether the launch sets `model_engine` to a value that cannot be known."""
        return "model_engine" in self.launch.settings and self.launch.settings["model_engine"].value is UNKNOWN

    @property
    def megatron_switch(self) -> str:
        """Return the argument that selects Megatron on this release."""
        by_option = "model_engine" in (self.release.defaults("megatron") or {})
        return "model_engine=megatron" if by_option else "--config-name=ppo_megatron_trainer"

    @functools.cached_property
    def stock(self) -> bool:
        """Return whether the launch runs verl's own loop.

        In a resolved config, another loop shows only by the sections that it adds.
        """
        if self.launch.form is Form.RESOLVED:
            return not any(key.startswith(("rollout.", "async_training.", "env.")) for key in self.launch.settings)
        return not self.launch.own_entry

    @property
    def megatron(self) -> bool:
        """Return whether the actor's strategy is Megatron."""
        if self.model_engine_unknown:
            raise UnknownError("model_engine")
        return bool(self.get(f"{ACTOR}.strategy") == "megatron")

    @property
    def fsdp(self) -> bool:
        """Return whether the actor's strategy is FSDP or FSDP2."""
        return not self.megatron and self.get(f"{ACTOR}.strategy") in ("fsdp", "fsdp2")

    @property
    def has_known_workers(self) -> bool:
        """Return whether the actor runs on Megatron or FSDP, the two backends that rlpatch can patch."""
        return self.observed.transformer is not None or self.megatron or self.fsdp

    @property
    def uses_engines(self) -> bool:
        """Return whether the job runs the engine workers, which came in 0.7 and replaced the legacy ones in 0.8."""
        if self.observed.uses_engines is not None:
            return self.observed.uses_engines
        return self.is_release(">=0.7") and self.get(WORKER_KIND, "disable") == "disable"

    @property
    def pads_batches(self) -> bool:
        """Return whether this is verl's newer trainer, which pads every batch and always balances it."""
        return (self.stock and bool(self.get("trainer.use_v1"))) or self.launch.entry.endswith("_sync")

    @property
    def uses_reference(self) -> bool:
        """Return whether a KL loss or a KL reward needs the reference model."""
        return bool(self.get(f"{ACTOR}.use_kl_loss") or self.get("algorithm.use_kl_in_reward"))

    @property
    def has_critic(self) -> bool:
        """Return whether a critic is trained. Unless `critic.enable` is set, GAE has one."""
        given = self.get("critic.enable") if self.observed.has_critic is None else self.observed.has_critic
        return bool(self.get(self.estimator_key) == "gae" if given is None else given)

    @property
    def split_keys(self) -> tuple[str, ...]:
        """Return the keys for TP, PP and CP on Megatron, or the key for Ulysses on FSDP."""
        if self.megatron:
            return tuple(f"{MEGATRON}.{name}" for name in settings.SPLITS)
        if not self.fsdp:
            raise UnknownError(f"how {self.get(f'{ACTOR}.strategy')} divides its GPUs")
        outer, inner = (f"{ACTOR}{section}.ulysses_sequence_parallel_size" for section in ("", ".fsdp_config"))
        return (inner if self.uses_engines and self.size(outer, 1) == 1 and self.chosen(inner) else outer,)

    @property
    def ignores_ddp_settings(self) -> bool:
        """Return whether `override_ddp_config` has no effect, as in verl 0.5 under mbridge."""
        return self.is_release("<0.6") and bool(self.get(f"{MEGATRON}.use_mbridge"))

    @property
    def overlap(self) -> Overlap:
        """Return the user's settings for overlap, without those that this release ignores."""
        given = settings.overlap_of(self)
        return Overlap(tensor_parallel=given.tensor_parallel) if self.ignores_ddp_settings else given

    @property
    def shards_weights(self) -> bool:
        """Return whether Megatron-FSDP is on, by verl's own key or by Megatron's."""
        return bool(self.get(f"{MEGATRON}.use_megatron_fsdp")) or super().shards_weights

    @property
    def why_overlap_cannot_be_set(self) -> Decision | None:
        """Return an objection if this release ignores the DDP settings."""
        if self.ignores_ddp_settings:
            return Incompatible("verl 0.5 ignores its DDP settings under mbridge", "verl 0.6", cause=Cause.SETTINGS)
        return None

    @property
    def by_tokens(self) -> bool:
        """Return whether the actor has `use_dynamic_bsz` on."""
        return bool(self.get(f"{ACTOR}.use_dynamic_bsz"))

    @property
    def packs_rows(self) -> bool:
        """Return whether `use_remove_padding` is on, in the section that these workers read."""
        key = f"{MODEL if self.uses_engines else MEGATRON}.use_remove_padding"
        return bool(self.get(key, True)) if self.observed.packs_rows is None else self.observed.packs_rows

    @property
    def has_batch_pipeline(self) -> bool:
        """Return whether the job is on Megatron without dynamic CP, which has a schedule of its own."""
        return self.megatron and not self.get(f"{MEGATRON}.dynamic_context_parallel")

    @property
    def has_token_budget(self) -> bool:
        """Return whether training, or a log-prob pass that the job runs, has a token budget."""
        if self.observed.by_tokens is not None:
            return self.observed.by_tokens
        roles = (role for role in (ROLLOUT, REF) if self.get(f"{role}.log_prob_use_dynamic_bsz"))
        return super().has_token_budget or any(role == ROLLOUT or self.uses_reference for role in roles)

    @property
    def longest(self) -> int:
        """Return the longest prompt plus the longest response, in tokens."""
        return self.size("data.max_prompt_length") + self.size("data.max_response_length")

    @property
    def balances_batch(self) -> bool:
        """Return whether `balance_batch` is on, as it always is in the newer trainer."""
        return self.pads_batches or bool(self.get("trainer.balance_batch", True))

    @property
    def scatters_groups(self) -> bool:
        """Return whether samples are shuffled, or sorted by length as balancing does from 0.6."""
        return bool(self.get(f"{ACTOR}.shuffle")) or (self.balances_batch and self.is_release(">=0.6"))

    @property
    def dispatch_blocker(self) -> Incompatible | None:
        """Return why the driver must keep verl's own partition of the batch, or None."""
        is_unbalanced = not (self.observed.dp or self.balances_batch)
        for holds, reason, unless in (
            (
                is_unbalanced,
                "verl dispatches the samples in the order in which they come",
                "trainer.balance_batch=True",
            ),
            (self.has_critic, "the critic draws its own mini-batches from the same order", ""),
            (self.get(f"{ACTOR}.use_prefix_grouper"), "the prefix grouper keeps each prompt's samples on one rank", ""),
            (self.megatron, "dynamic context parallelism partitions the samples itself", ""),
        ):
            if holds:
                return Incompatible(reason, unless, cause=Cause.SETTINGS)
        return None

    def model_objections(self, *, training: bool) -> Objections:
        """Return what Megatron's settings, LoRA dropout and router replay allow."""
        objections = settings.objections(self.transformer, training=training, joins_samples=self.packs_rows)
        if self.get(f"{MODEL}.lora.rank") and self.get(f"{MODEL}.lora.dropout"):
            dropout = settings.DROPOUT
            objections |= Objections(rebalance=dropout, share_prefixes=dropout, equate_log_probs=dropout)
        if self._replay_modes & {"R2", "R3"}:
            objections |= Objections(share_prefixes=settings.ROUTER_REPLAY)
        return objections

    @property
    def _replay_modes(self) -> set[str]:
        return {self.get(f"{section}.router_replay.mode") for section in (ACTOR, MEGATRON)}

    @property
    def transformer(self) -> Mapping[str, Any]:
        """Return the loaded model's TransformerConfig fields, or else those that the config will lead to."""
        if self.observed.transformer is not None or not self.megatron:
            return self.observed.transformer or {}
        by_bridge = self.get(f"{MEGATRON}.vanilla_mbridge") is False
        defaults = {
            "mtp_num_layers": self.get(f"{MODEL}.mtp.enable") and self.get(f"{MODEL}.mtp.enable_train"),
            "sequence_parallel": not (by_bridge and self.uses_engines) or self.get(f"{MEGATRON}.sequence_parallel"),
            # Megatron-Bridge turns this on by itself for Qwen's vision models under CP.
            "calculate_per_token_loss": by_bridge and "vision_config" in self.model.config,
        }
        if by_bridge or self.model.config.get("model_type") in ROUTED_WITHOUT_LOSS:
            defaults["moe_router_load_balancing_type"] = "none"
        elif self.model.config.get("model_type") == "glm4_moe":  # mbridge leaves its balancing on, with no weight
            defaults |= {"moe_aux_loss_coeff": 0, "moe_router_bias_update_rate": 0}
        return settings.expected_settings(self, TRANSFORMER, defaults)

    @property
    def policy_loss(self) -> str:
        """Return the name of the policy loss in verl's registry."""
        return str(self.get(f"{ACTOR}.policy_loss.loss_mode", "vanilla"))

    def loss_forecast(self) -> Objections:
        """Return what verl's own loss allows with these settings."""
        objections = Objections()
        for holds, reason in (
            (self.get(f"{ACTOR}.use_kl_loss") and self.get(f"{ACTOR}.kl_loss_coef"), "the KL loss"),
            (self.get(f"{ACTOR}.entropy_coeff"), "the entropy bonus"),
            (self.policy_loss == "dro", "a term of the dro policy loss"),
            (self.get("distillation.enabled"), "the loss of distillation"),
        ):
            if holds:
                objections |= Objections(drop_zero_advantage=Incompatible(f"{reason} acts on every sample"))
        if self.policy_loss == "clip_cov":
            objections |= Objections(rebalance=Incompatible("the clip_cov policy loss draws random numbers"))
        return objections | Objections(repack=self._reduction_blocker)

    @property
    def _reduction_blocker(self) -> Incompatible | None:
        """Return why a sample's loss depends on the others in its micro-batch, or None."""
        mode, is_plain = self.get(f"{ACTOR}.loss_agg_mode"), self.policy_loss not in ACROSS_SAMPLES
        if self.uses_engines and mode == NORMED and self.get(f"{ACTOR}.loss_scale_factor") is None:
            reason = f"{mode} divides by the micro-batch's width unless loss_scale_factor is set"
            return Incompatible(reason, f"{ACTOR}.loss_scale_factor=LONGEST_RESPONSE")
        if self.policy_loss == "bypass_mode":
            correction = f"{ACTOR}.policy_loss.rollout_correction"
            rejects = self.get(f"{correction}.rollout_rs") and not self.uses_engines
            is_plain = not (rejects or self.get(f"{correction}.rollout_is_batch_normalize"))
        return None if is_plain else Incompatible(f"the {self.policy_loss} policy loss looks across a micro-batch")

    @property
    def old_log_probs_blocker(self) -> Decision | None:
        """Return which setting needs every old log-prob before the update, or computes none at all."""
        correction = "algorithm.rollout_correction"
        if self.get(f"{correction}.bypass_mode"):
            return NotNeeded("bypass mode computes no old log-probs")
        if self.is_release("<0.6") or not (self.stock or self.launch.live is not None):
            return unknown_code("this training loop may read the old log-probs")
        corrects = any(self.get(f"{correction}.rollout_{name}") for name in ("is", "rs", "token_veto_threshold"))
        unseeded = self.get(f"{ACTOR}.shuffle") and self.get(f"{ACTOR}.data_loader_seed") is None
        for holds, reason in (
            (self.get("algorithm.use_kl_in_reward"), "the KL reward reads them"),
            (corrects, "rollout correction reads them"),
            (self.get(f"{ACTOR}.calculate_sum_pi_squared"), "the variance proxy reads them"),
            ("R2" in self._replay_modes, "their pass records the router's routes"),
            (self.has_critic or self.get("trainer.critic_warmup"), "the critic's update comes first"),
            (self.size(f"{ACTOR}.ppo_epochs", 1) > 1, "a later epoch reads them"),
            (unseeded, "the workers shuffle their mini-batches without a seed"),
            (self.is_release("<0.7") and not self.get("trainer.balance_batch"), "rlpatch needs balance_batch here"),
        ):
            if holds:
                return Incompatible(f"old log-probs are all computed, since {reason}")
        return None

    @property
    def has_kl_reward(self) -> bool:
        """Return whether `use_kl_in_reward` is on with a coefficient above zero."""
        return bool(self.get("algorithm.use_kl_in_reward")) and not self._has_unread_reward

    @property
    def _has_unread_reward(self) -> bool:
        is_zero = self.get("algorithm.kl_ctrl.kl_coef") == 0  # the adaptive controller only multiplies it
        return bool(self.get("algorithm.use_kl_in_reward") and is_zero)

    @property
    def unread_kl_switches(self) -> list[str]:
        """Return the keys that turn on a KL term whose coefficient is zero."""
        switches = []
        if self.get(f"{ACTOR}.use_kl_loss") and self.get(f"{ACTOR}.kl_loss_coef") == 0:
            switches.append(f"{ACTOR}.use_kl_loss")
        if self._has_unread_reward:
            switches.append("algorithm.use_kl_in_reward")
        return switches

    @property
    def has_unread_reference(self) -> bool:
        """Return whether the KL loss or the KL reward is on with a coefficient of zero."""
        return bool(self.unread_kl_switches)

    @property
    def fused_head(self) -> bool:
        """Return whether `use_fused_kernels` takes effect. The Megatron engine refuses it with padding or MTP."""
        if not self.get(f"{MODEL}.use_fused_kernels"):
            return False
        may_refuse = self.megatron and self.uses_engines
        return not may_refuse or (self.packs_rows and not self.get(f"{MODEL}.mtp.enable"))

    @property
    def reference_lacks_fused_head(self) -> bool:
        """Return whether a legacy Megatron reference worker runs without fused kernels."""
        has_own_worker = self.megatron and not self.uses_engines and not self.get(f"{MODEL}.lora.rank")
        return has_own_worker and self.uses_reference and not self.get(f"{REF}.use_fused_kernels")

    @property
    def trains_entropy(self) -> bool:
        """Return whether the training pass computes the entropy, for a bonus or only for the metric."""
        return bool(self.get(f"{ACTOR}.entropy_coeff") or self.get(f"{ACTOR}.calculate_entropy"))

    @property
    def logits_copies(self) -> float:
        """Return how many 16-bit copies of the logits stock verl holds at its peak."""
        if self.megatron:
            return 8 if self.trains_entropy else 4
        if not self.trains_entropy:
            return 2
        return 3 if self.get(f"{ACTOR}.use_torch_compile") else 7

    @property
    def engine(self) -> Engine | None:
        """Return the engine that `rollout.name` chooses."""
        if (name := self.text(f"{ROLLOUT}.name")) not in ENGINES_OWN:
            return None
        sleeps = bool(self.get(f"{ROLLOUT}.free_cache_engine", True))
        return Engine.read(self, name, ROLLOUT, f"{ROLLOUT}.engine_kwargs.{name}", "++", sleeps=sleeps)

    @property
    def rollout_replicas(self) -> int:
        """Return how many engines the trainer's GPUs hold."""
        splits = (f"{ROLLOUT}.{name}_parallel_size" for name in ("tensor_model", "data", "pipeline_model"))
        return max(self.gpus // self.product(tuple(splits), 1), 1)

    @property
    def generates_in_turn(self) -> bool:
        """Return whether this is none of verl's asynchronous trainers."""
        is_sync = self.get("trainer.v1.trainer_mode", "sync") == "sync"
        return is_sync and self.get(f"{WORKERS}.hybrid_engine", True) is not False

    @property
    def filters_groups(self) -> bool:
        """Return whether `filter_groups` is on."""
        return bool(self.get("algorithm.filter_groups.enable"))

    @property
    def has_own_drafts(self) -> bool:
        """Return whether the model's MTP layers draft for the engine."""
        return bool(self.get(f"{MODEL}.mtp.enable") and self.get(f"{MODEL}.mtp.enable_rollout"))

    @property
    def drafts_blocker(self) -> str | None:
        """Return which rollout setting rules out speculative decoding, or None."""
        for holds, reason in (
            (self.get(f"{ROLLOUT}.full_determinism"), "drafts use up other random numbers than full_determinism's"),
            (self.get(f"{ROLLOUT}.enable_rollout_routing_replay"), "router replay has not been checked with drafts"),
            (self.size(f"{ROLLOUT}.pipeline_model_parallel_size", 1) > 1, "the engine has pipeline stages"),
        ):
            if holds:
                return reason
        return None

    @property
    def settings_for_trials(self) -> dict[str, object]:
        """Return the rollout's log-probs turned on, and a seed for the data if it has none."""
        return {f"{ROLLOUT}.calculate_log_probs": True, "data.seed": self.get("data.seed") or 0}

    @property
    def has_adapters(self) -> bool:
        """Return whether LoRA or MTP is on."""
        return bool(self.get(f"{MODEL}.lora.rank") or self.get(f"{MODEL}.mtp.enable"))

    @property
    def frees_checkpoints(self) -> str | None:
        """Return the override for fully reshardable optimizer state, if the job's checkpoints need it."""
        key = f"{MEGATRON}.dist_ckpt_optim_fully_reshardable"
        if self.get(key, True) or not self.get(f"{MEGATRON}.use_distributed_optimizer"):
            return None
        mode = self.get("trainer.resume_mode")
        uses_checkpoints = self.is_positive("trainer.save_freq") or mode == "resume_path"
        marker = os.path.join(self.text("trainer.default_local_dir"), "latest_checkpointed_iteration.txt")
        return f"{key}=True" if uses_checkpoints or (mode == "auto" and os.path.exists(marker)) else None
