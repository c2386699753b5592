"""What each kind of verl worker says about the pass that it begins."""

import functools
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rlpatch.config.model import read_model
from rlpatch.core import UpstreamCall
from rlpatch.job import Observed
from rlpatch.seams import BudgetSetting, Format, Packing, Padding
from rlpatch.trainers import padding
from rlpatch.trainers.megatron import sites as megatron
from rlpatch.trainers.megatron.sharing import MegatronModel
from rlpatch.trainers.torch import parameter_count
from rlpatch.trainers.verl.job import NORMED, REF, ROLLOUT, SEQUENCE_MEANS, WORKERS, VerlJob, live_job
from rlpatch.trainers.verl.micro_batches import Nested, Padded
from rlpatch.trainers.verl.planning import has_masked_rows

BUDGETS = {
    "train": (VerlJob.budget_key, VerlJob.sets_token_budget),
    "log_prob": (f"{ROLLOUT}.log_prob_max_token_len_per_gpu", f"{ROLLOUT}.log_prob_use_dynamic_bsz=True"),
    "ref": (f"{REF}.log_prob_max_token_len_per_gpu", f"{REF}.log_prob_use_dynamic_bsz=True"),
}


def _setting(training: bool, is_reference: bool, ranks: int, model: Any, by_tokens: bool = True) -> BudgetSetting:
    kind = "train" if training else "ref" if is_reference else "log_prob"
    (key, switch), parameters = BUDGETS[kind], functools.partial(parameter_count, megatron.chunks_of(model))
    return BudgetSetting(kind, key, ranks, parameters, switch="" if by_tokens else switch)


def _job(actor: object, added: Padding, form: Format | None, model: Any = None, **seen: Any) -> VerlJob:
    """A worker has only its own section of the config. `model` is the Hugging Face config."""
    seen |= {"model": read_model(getattr(model, "name_or_path", "")), "regroups": form is not None}
    seen["dp"] = megatron.dp_size() if form else None
    observed = replace(Observed(by_tokens=True, packs_rows=not added.rectangular, transformer={}), **seen)
    return live_job({WORKERS: {"actor": actor}}, observed)


def _transformer(config: Any, mtp: Any) -> Mapping[str, Any]:
    """Heads for multi-token prediction have a loss only if they are trained."""
    return {**vars(config), **({} if mtp is None or mtp.enable_train else {"mtp_num_layers": None})}


def _of_legacy_megatron(call: UpstreamCall, model: Any, is_reference: bool, is_critic: bool) -> Packing:
    worker, training, config = call.args[0], not call.argument("forward_only"), megatron.config_of(model)
    tokens = call.argument("max_token_len") if call.argument("use_dynamic_bsz") else None
    added = padding.of_verl_megatron(worker.config.megatron, config, call.argument("data").batch["input_ids"])
    modes = {worker.config.get("loss_agg_mode")}
    if (worker.config.get("policy_loss") or {}).get("loss_mode", "vanilla") != "vanilla":
        modes |= {"token-mean", NORMED, *SEQUENCE_MEANS}  # some losses choose their own
    replay = sys.modules.get("verl.utils.megatron.router_replay_utils")
    records = replay and not is_critic and replay.RouterReplayHelper.is_r2_record_action(worker.tf_config)
    form = None if records else Padded(training, tuple(modes), is_critic)  # routes are kept in micro-batch order
    seen = {"training": training, "uses_engines": False, "by_tokens": tokens is not None}
    transformer = _transformer(config, getattr(worker, "mtp_config", None))
    job = _job(worker.config, added, form, worker.hf_config, transformer=transformer, **seen)
    setting = _setting(training, is_reference, config.context_parallel_size, model, tokens is not None)
    return Packing(job, added, None if is_critic else setting, form, tokens, training, MegatronModel(model))


def of_megatron_actor(call: UpstreamCall) -> Packing:
    return _of_legacy_megatron(call, call.args[0].actor_module, call.args[0].actor_optimizer is None, False)


def of_megatron_critic(call: UpstreamCall) -> Packing:
    return _of_legacy_megatron(call, call.args[0].critic_module, False, True)


def of_fsdp_actor(call: UpstreamCall, training: bool) -> Packing:
    actor, batch = call.args[0], call.argument("data").batch
    setting = _setting(
        training, actor.actor_optimizer is None, actor.ulysses_sequence_parallel_size, actor.actor_module
    )
    added, masked = padding.of_verl_fsdp(actor, batch["input_ids"]), training and has_masked_rows(batch)
    job = _job(actor.config, added, None, training=training, uses_engines=False, masked_rows=masked)
    return Packing(job, added, setting, training=training)


def _of_engine(
    call: UpstreamCall, ranks: int, added: Padding, form: Format | None = None, tokens: int | None = None, **seen: Any
) -> Packing:
    engine, training, loss = call.args[0], not call.argument("forward_only"), call.argument("loss_function")
    name = getattr(getattr(loss, "func", loss), "__qualname__", repr(loss))
    # From 0.9, the critic's loss divides by the whole mini-batch's counts, as the policy's does.
    is_known = name == "ppo_loss" or (name == "value_loss" and "batch_num_tokens" in loss.func.__code__.co_varnames)
    actor, other = (loss.keywords["config"], None) if is_known else (None, name)
    job = _job(
        actor,
        added,
        form,
        engine.model_config.hf_config,
        training=training,
        uses_engines=True,
        other_loss=other,
        **seen,
    )
    setting = _setting(training, engine.engine_config.forward_only, ranks, engine.module, job.has_token_budget)
    return Packing(job, added, None if "ValueHead" in type(engine).__name__ else setting, form, tokens, training)


def of_fsdp_engine(call: UpstreamCall) -> Packing:
    added = padding.of_verl_fsdp(call.args[0], call.argument("data")["input_ids"])
    return _of_engine(call, call.args[0].ulysses_sequence_parallel_size, added)


def of_megatron_engine(call: UpstreamCall) -> Packing:
    engine, data, training = call.args[0], call.argument("data"), not call.argument("forward_only")
    settings, config = engine.engine_config, megatron.config_of(engine.module)
    ranks, added = settings.context_parallel_size, padding.of_verl_megatron(settings, config, data["input_ids"])

    def given(key: str, otherwise: object = None) -> Any:
        return getattr(data.get(key, None), "data", otherwise)

    tokens = given("max_token_len_per_gpu") * ranks if given("use_dynamic_bsz", True) else None
    records = not training and given("enable_routing_replay") and "routed_experts" not in data
    stays = (
        records  # routes are kept in micro-batch order
        or (not training and call.argument("loss_function") is not None)
        or settings.get("dynamic_context_parallel", False)
        or given("force_group_size", 1) > 1
        or not data["input_ids"].is_nested
    )
    transformer = _transformer(config, getattr(engine.model_config, "mtp", None))
    loss = getattr(call.argument("loss_function"), "keywords", {}).get("config")
    form = None if stays else Nested(training, ranks, getattr(loss, "loss_agg_mode", "") == "seq-mean-token-mean")
    packing = _of_engine(call, ranks, added, form, tokens, transformer=transformer, by_tokens=tokens is not None)
    return replace(packing, model=MegatronModel(engine.module))
