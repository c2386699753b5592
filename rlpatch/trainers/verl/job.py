"""verl's config as a job."""

import functools
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from rlpatch.config.launch import UNKNOWN, Form
from rlpatch.config.lookup import UnknownError, live_config
from rlpatch.core import Cause, Decision, NotNeeded, StandDown
from rlpatch.job import Job, Observed, Overlap
from rlpatch.trainers.megatron import settings

WORKERS = "actor_rollout_ref"
ACTOR, ROLLOUT, REF, MODEL = (f"{WORKERS}.{part}" for part in ("actor", "rollout", "ref", "model"))
MEGATRON = f"{ACTOR}.megatron"
TRANSFORMER = f"{MEGATRON}.override_transformer_config"
WORKER_KIND = "trainer.use_legacy_worker_impl"

SEQUENCE_MEANS = ("seq-mean-token-sum", "seq-mean-token-mean")
NORMED = "seq-mean-token-sum-norm"
# Each scores a token or a sequence alone, then leaves the reduction to agg_loss.
PLAIN_LOSSES = ("vanilla", "gspo", "sapo", "gpg", "cispo", "dppo_tv", "dppo_kl", "dro")
# verl and its bridges switch the balancing loss off for these, and leave it on for some others.
ROUTED_WITHOUT_LOSS = ("qwen2_moe", "qwen3_moe", "mixtral")
MASKED_ROWS = "the legacy workers leave fully masked rows out of each micro-batch's mean"
KNOWN_ENTRIES = re.compile(r"main_dapo|verl\.experimental\.one_step_off")


def live_job(config: object, observed: Observed) -> "VerlJob":
    return VerlJob(*live_config("verl", sys.modules["verl"].__version__, config), observed=observed)


class VerlJob(Job):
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

    @functools.cached_property
    def model_engine(self) -> str:
        launch, setting = self.launch, self.launch.settings.get("model_engine")
        if setting and isinstance(setting.value, str):
            return setting.value
        if "megatron" in launch.config_name:
            return "megatron"
        if self.stock and launch.form is Form.COMMAND and not launch.incomplete and not self.model_engine_unknown:
            return "dp"
        strategy = launch.settings.get(f"{ACTOR}.strategy")
        by_keys = any(".actor.megatron." in key or ".ref.megatron." in key for key in launch.settings)
        return "megatron" if (strategy.value == "megatron" if strategy else by_keys) else "dp"

    @property
    def model_engine_unknown(self) -> bool:
        return "model_engine" in self.launch.settings and self.launch.settings["model_engine"].value is UNKNOWN

    @property
    def megatron_switch(self) -> str:
        by_option = "model_engine" in (self.release.defaults("megatron") or {})
        return "model_engine=megatron" if by_option else "--config-name=ppo_megatron_trainer"

    @functools.cached_property
    def stock(self) -> bool:
        """In a resolved config, only the sections that another loop adds show that it is not verl's own."""
        if self.launch.form is Form.RESOLVED:
            return not any(key.startswith(("rollout.", "async_training.", "env.")) for key in self.launch.settings)
        return not self.launch.own_entry

    @property
    def megatron(self) -> bool:
        if self.model_engine_unknown:
            raise UnknownError("model_engine")
        return bool(self.get(f"{ACTOR}.strategy") == "megatron")

    @property
    def fsdp(self) -> bool:
        return not self.megatron and self.get(f"{ACTOR}.strategy") in ("fsdp", "fsdp2")

    @property
    def has_known_workers(self) -> bool:
        return self.observed.transformer is not None or self.megatron or self.fsdp

    @property
    def uses_engines(self) -> bool:
        """Whether it runs the engine workers, which came in 0.7 and replaced the legacy ones in 0.8."""
        if self.observed.uses_engines is not None:
            return self.observed.uses_engines
        return self.is_release(">=0.7") and self.get(WORKER_KIND, "disable") == "disable"

    @property
    def pads_batches(self) -> bool:
        """The newer trainer does. It also deals every batch, whatever balance_batch says."""
        return (self.stock and bool(self.get("trainer.use_v1"))) or self.launch.entry.endswith("_sync")

    @property
    def uses_reference(self) -> bool:
        return bool(self.get(f"{ACTOR}.use_kl_loss") or self.get("algorithm.use_kl_in_reward"))

    @property
    def has_critic(self) -> bool:
        given = self.get("critic.enable") if self.observed.has_critic is None else self.observed.has_critic
        return bool(self.get(self.estimator_key) == "gae" if given is None else given)

    @property
    def split_keys(self) -> tuple[str, ...]:
        if self.megatron:
            return tuple(f"{MEGATRON}.{name}" for name in settings.SPLITS)
        if not self.fsdp:
            raise UnknownError(f"how {self.get(f'{ACTOR}.strategy')} divides its GPUs")
        outer, inner = (f"{ACTOR}{section}.ulysses_sequence_parallel_size" for section in ("", ".fsdp_config"))
        return (inner if self.uses_engines and self.size(outer, 1) == 1 and self.chosen(inner) else outer,)

    @property
    def ignores_ddp_settings(self) -> bool:
        return self.is_release("<0.6") and bool(self.get(f"{MEGATRON}.use_mbridge"))

    @property
    def overlap(self) -> Overlap:
        given = settings.overlap_of(self)
        return Overlap(tensor_parallel=given.tensor_parallel) if self.ignores_ddp_settings else given

    @property
    def shards_weights(self) -> bool:
        return bool(self.get(f"{MEGATRON}.use_megatron_fsdp")) or super().shards_weights

    @property
    def why_overlap_cannot_be_set(self) -> Decision | None:
        if self.ignores_ddp_settings:
            return StandDown("verl 0.5 ignores its DDP settings under mbridge", "verl 0.6", cause=Cause.SETTINGS)
        return None

    @property
    def by_tokens(self) -> bool:
        return bool(self.get(f"{ACTOR}.use_dynamic_bsz"))

    @property
    def packs_rows(self) -> bool:
        key = f"{MODEL if self.uses_engines else MEGATRON}.use_remove_padding"
        return bool(self.get(key, True)) if self.observed.packs_rows is None else self.observed.packs_rows

    @property
    def regroups(self) -> bool:
        return super().regroups and not self.get(f"{MEGATRON}.dynamic_context_parallel")

    @property
    def has_token_budget(self) -> bool:
        if self.observed.by_tokens is not None:
            return self.observed.by_tokens
        roles = (role for role in (ROLLOUT, REF) if self.get(f"{role}.log_prob_use_dynamic_bsz"))
        return super().has_token_budget or any(role == ROLLOUT or self.uses_reference for role in roles)

    @property
    def longest(self) -> int:
        return self.size("data.max_prompt_length") + self.size("data.max_response_length")

    @property
    def why_rows_cannot_move(self) -> StandDown | None:
        unseeded = self.get(f"{ACTOR}.shuffle") and self.megatron and self.get(f"{ACTOR}.data_loader_seed") is None
        undealt = not (self.observed.dp or self.pads_batches or self.get("trainer.balance_batch", True))
        for holds, reason, unless in (
            (undealt, "verl deals the rows as they come", "trainer.balance_batch=True"),
            (self.has_critic, "the critic draws its own mini-batches from the same order", ""),
            (self.get(f"{ACTOR}.use_prefix_grouper"), "the prefix grouper keeps each prompt's rows on one rank", ""),
            (unseeded, "the workers shuffle their mini-batches without a seed", f"{ACTOR}.data_loader_seed=1"),
            (self.get(f"{MEGATRON}.dynamic_context_parallel"), "dynamic context parallelism deals the rows itself", ""),
        ):
            if holds:
                return StandDown(reason, unless, cause=Cause.SETTINGS)
        return None

    @property
    def why_ranks_matter(self) -> StandDown | None:
        return self._training_grouping or self._masked_rows

    @property
    def why_micro_batches_matter(self) -> StandDown | None:
        if not self._is_about_training:
            return settings.model_grouping(self._transformer, False, self.packs_rows)
        masked = self._masked_rows if self.observed.masked_rows else None
        return self._critics_loss or self._training_grouping or masked

    @property
    def why_weights_fall_short(self) -> StandDown | None:
        if not (self.regroups and self._is_about_training):
            return self.why_micro_batches_matter
        return self._critics_loss or self._beyond_weights

    @property
    def _beyond_weights(self) -> StandDown | None:
        if in_model := settings.model_grouping(self._transformer, True, self.packs_rows):
            return in_model
        mode = self.get(f"{ACTOR}.loss_agg_mode")
        by_mode = self._engines_reduction(mode) if self.uses_engines or mode != NORMED else None
        return self._unknown_loss or by_mode or self._policy_grouping

    @property
    def why_micro_batches_cannot_move(self) -> StandDown | None:
        return settings.why_micro_batches_cannot_move(self._transformer)

    @property
    def _is_about_training(self) -> bool:
        """Of a whole launch: whether rlpatch would choose training's micro-batches, and not only the others."""
        if self.observed.training is not None:
            return self.observed.training
        return self.by_tokens or (self.regroups and self.packs_rows)

    @property
    def _critics_loss(self) -> StandDown | None:
        if self.uses_engines and self.is_release("<0.9") and self.has_critic:
            return StandDown("the loss value_loss is unknown", cause=Cause.UNKNOWN_CODE)
        return None

    @property
    def _transformer(self) -> Mapping[str, Any]:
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
        return settings.foreseen_model(self, TRANSFORMER, defaults)

    @property
    def _training_grouping(self) -> StandDown | None:
        model = self._transformer
        if model.get("calculate_per_token_loss") and model["context_parallel_size"] > 1 and self.is_release(">=0.9"):
            return StandDown("with calculate_per_token_loss and CP, verl rounds each micro-batch's token count down")
        return settings.model_grouping(model, True, self.packs_rows) or self.loss_grouping

    @property
    def loss_grouping(self) -> StandDown | None:
        mode = self.get(f"{ACTOR}.loss_agg_mode")
        reduction = self._engines_reduction if self.uses_engines else self._legacy_reduction
        return self._unknown_loss or reduction(mode) or self._policy_grouping

    @property
    def _unknown_loss(self) -> StandDown | None:
        other = self.observed.other_loss or (self.get("distillation.enabled") and "of distillation")
        return StandDown(f"the loss {other} is unknown", cause=Cause.UNKNOWN_CODE) if other else None

    @property
    def policy_loss(self) -> str:
        return str(self.get(f"{ACTOR}.policy_loss.loss_mode", "vanilla"))

    @property
    def _policy_grouping(self) -> StandDown | None:
        is_plain = self.policy_loss in PLAIN_LOSSES
        if self.policy_loss == "bypass_mode":
            normalises, rejects = (
                self.get(f"{ACTOR}.policy_loss.rollout_correction.rollout_{name}")
                for name in ("is_batch_normalize", "rs")
            )
            is_plain = not normalises and (self.uses_engines or not rejects)
        return None if is_plain else StandDown(f"the {self.policy_loss} policy loss looks across a micro-batch")

    def _engines_reduction(self, mode: str) -> StandDown | None:
        """The engines divide by the whole mini-batch's token or row count."""
        if mode == NORMED and self.get(f"{ACTOR}.loss_scale_factor") is None:
            reason = f"{mode} divides by the micro-batch's width unless loss_scale_factor is set"
            return StandDown(reason, f"{ACTOR}.loss_scale_factor=LONGEST_RESPONSE")
        if mode not in ("token-mean", "token-sum", NORMED, *SEQUENCE_MEANS):
            return StandDown(f"loss_agg_mode {mode} is unknown", cause=Cause.UNKNOWN_CODE)
        return None

    def _legacy_reduction(self, mode: str) -> StandDown | None:
        """The legacy workers reduce each micro-batch alone. Only FSDP then weights it by its rows."""
        engines = "verl 0.8"  # those of 0.7.1 crash after a weight sync unless they offload
        if mode not in SEQUENCE_MEANS and (mode != NORMED or self.by_tokens):
            return StandDown(f"the legacy workers take {mode} over each micro-batch", engines)
        if self.by_tokens and self.megatron:
            return StandDown("the legacy Megatron workers give micro-batches of any size the same weight", engines)
        return None

    @property
    def _masked_rows(self) -> StandDown | None:
        """Such a row gives the others in its micro-batch more weight."""
        rejects, vetoes = (
            self.get(f"algorithm.rollout_correction.rollout_{name}") for name in ("rs", "token_veto_threshold")
        )
        if self.uses_engines:
            return None
        if rejects or vetoes is not None:
            return StandDown(f"{MASKED_ROWS}, and rollout correction masks rows after they are dealt")
        return StandDown(f"{MASKED_ROWS}, and a batch had some") if self.observed.masked_rows else None

    @property
    def why_masked_rows_matter(self) -> StandDown | None:
        return self._beyond_weights or settings.every_token_counts(self._transformer)

    @property
    def why_dead_rows_matter(self) -> StandDown | None:
        for holds, reason in (
            (self.get(f"{ACTOR}.use_kl_loss") and self.get(f"{ACTOR}.kl_loss_coef"), "the KL loss acts on every row"),
            (self.get(f"{ACTOR}.entropy_coeff"), "the entropy bonus acts on every row"),
            (self.policy_loss == "dro", "the dro policy loss has a term without the advantage"),
        ):
            if holds:
                return StandDown(reason)
        return self.why_masked_rows_matter

    @property
    def why_old_log_probs_matter(self) -> Decision | None:
        correction = "algorithm.rollout_correction"
        if self.get(f"{correction}.bypass_mode"):
            return NotNeeded("bypass mode computes no old log-probs")
        if self.is_release("<0.6") or not self.has_known_loop:
            return StandDown("this training loop may read the old log-probs", cause=Cause.UNKNOWN_CODE)
        corrects = any(self.get(f"{correction}.rollout_{name}") for name in ("is", "rs", "token_veto_threshold"))
        replay = {self.get(f"{section}.router_replay.mode") for section in (ACTOR, MEGATRON)}
        unseeded = self.get(f"{ACTOR}.shuffle") and self.get(f"{ACTOR}.data_loader_seed") is None
        for holds, reason in (
            (self.get("algorithm.use_kl_in_reward") and not self._has_unread_reward, "the KL reward reads them"),
            (corrects, "rollout correction reads them"),
            (self.get(f"{ACTOR}.calculate_sum_pi_squared"), "the variance proxy reads them"),
            ("R2" in replay, "their pass records the router's routes"),
            (unseeded, "the workers shuffle their mini-batches without a seed"),
            (not self.shows_each_batch, "rlpatch needs balance_batch here"),
            (self.policy_loss == "dro", "the dro policy loss reads them for dead rows"),
        ):
            if holds:
                return StandDown(f"old log-probs are all computed, since {reason}")
        in_model = settings.model_grouping(self._transformer, False, self.packs_rows)
        return self._unknown_loss or self._policy_grouping or in_model

    @property
    def has_known_loop(self) -> bool:
        if self.observed.has_known_loop is not None:
            return self.observed.has_known_loop
        return self.stock or bool(KNOWN_ENTRIES.search(self.launch.entry))

    @property
    def shows_each_batch(self) -> bool:
        return self.is_release(">=0.7") or bool(self.get("trainer.balance_batch"))

    @property
    def loss_reads_old_log_probs(self) -> bool:
        return self.policy_loss != "gpg"

    @property
    def logs_entropy_in_training(self) -> bool:
        return self.trains_entropy

    @property
    def _has_unread_reward(self) -> bool:
        is_zero = self.get("algorithm.kl_ctrl.kl_coef") == 0  # the adaptive controller only multiplies it
        return bool(self.get("algorithm.use_kl_in_reward") and is_zero)

    @property
    def unread_kl_switches(self) -> list[str]:
        in_loss = bool(self.get(f"{ACTOR}.use_kl_loss")) and self.get(f"{ACTOR}.kl_loss_coef") == 0
        return [f"{ACTOR}.use_kl_loss"] * in_loss + ["algorithm.use_kl_in_reward"] * self._has_unread_reward

    @property
    def has_unread_reference(self) -> bool:
        return bool(self.unread_kl_switches)

    @property
    def why_prefixes_differ(self) -> StandDown | None:
        if self.get(f"{MODEL}.lora.rank") and self.get(f"{MODEL}.lora.dropout"):
            return StandDown(settings.UNSHARED["hidden_dropout"])
        if {self.get(f"{section}.router_replay.mode") for section in (ACTOR, MEGATRON)} & {"R2", "R3"}:
            return StandDown(settings.UNSHARED["enable_routing_replay"])
        return settings.why_prefixes_differ(self._transformer, self.observed.training is not False, True)

    @property
    def fused_head(self) -> bool:
        if not self.get(f"{MODEL}.use_fused_kernels"):
            return False
        may_refuse = self.megatron and self.uses_engines
        return not may_refuse or (self.packs_rows and not self.get(f"{MODEL}.mtp.enable"))

    @property
    def reference_lacks_fused_head(self) -> bool:
        has_own_worker = self.megatron and not self.uses_engines and not self.get(f"{MODEL}.lora.rank")
        return has_own_worker and self.uses_reference and not self.get(f"{REF}.use_fused_kernels")

    @property
    def trains_entropy(self) -> bool:
        return bool(self.get(f"{ACTOR}.entropy_coeff") or self.get(f"{ACTOR}.calculate_entropy"))

    @property
    def logits_copies(self) -> float:
        if self.megatron:
            return 8 if self.trains_entropy else 4
        return 2 if not self.trains_entropy else 3 if self.get(f"{ACTOR}.use_torch_compile") else 7

    @property
    def has_adapters(self) -> bool:
        return bool(self.get(f"{MODEL}.lora.rank") or self.get(f"{MODEL}.mtp.enable"))

    @property
    def frees_checkpoints(self) -> str | None:
        key = f"{MEGATRON}.dist_ckpt_optim_fully_reshardable"
        if self.get(key, True) or not self.get(f"{MEGATRON}.use_distributed_optimizer"):
            return None
        mode = self.get("trainer.resume_mode")
        uses_them = self.is_positive("trainer.save_freq") or mode == "resume_path"
        marker = os.path.join(self.text("trainer.default_local_dir"), "latest_checkpointed_iteration.txt")
        return f"{key}=True" if uses_them or (mode == "auto" and os.path.exists(marker)) else None
