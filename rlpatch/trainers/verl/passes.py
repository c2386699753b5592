"""Build the `PassContext` for each kind of verl worker, from the call that begins a pass."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rlpatch.batching.interfaces import BudgetSetting, PassContext
from rlpatch.batching.objections import Objections, unknown_code
from rlpatch.config.model import read_model
from rlpatch.core import UpstreamCall, origins
from rlpatch.job import Observed
from rlpatch.trainers import known_code, padding
from rlpatch.trainers.megatron import sites as megatron
from rlpatch.trainers.megatron.model import MegatronModel
from rlpatch.trainers.torch import parameter_count
from rlpatch.trainers.verl.job import NORMED, REF, ROLLOUT, SEQUENCE_MEANS, WORKERS, VerlJob, live_job
from rlpatch.trainers.verl.micro_batches import Nested, Padded

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from torch.nn import Module
    from transformers import PretrainedConfig
    from verl.workers.config import MtpConfig

BUDGETS = {
    "train": (VerlJob.budget_key, VerlJob.sets_token_budget),
    "log_prob": (f"{ROLLOUT}.log_prob_max_token_len_per_gpu", f"{ROLLOUT}.log_prob_use_dynamic_bsz=True"),
    "ref": (f"{REF}.log_prob_max_token_len_per_gpu", f"{REF}.log_prob_use_dynamic_bsz=True"),
}
# A key in a request for log-probs. The engines return the prompts' too, and only the driver knows who reads them.
PROMPT_READER = "rlpatch_prompt_reader"  # the name of a function that may, or "" if none does


def _setting(
    model: Module | list[Module], ranks: int, *, training: bool, is_reference: bool, by_tokens: bool = True
) -> BudgetSetting:
    """Return the setting that this kind of pass takes its token budget from."""
    kind = "ref" if is_reference else "log_prob"
    if training:
        kind = "train"
    (key, switch), parameters = BUDGETS[kind], functools.partial(parameter_count, megatron.chunks_of(model))
    return BudgetSetting(kind, key, ranks, parameters, switch="" if by_tokens else switch)


def _model_objections(
    actor: object, config: TransformerConfig, mtp: MtpConfig | None, *, training: bool, packs_rows: bool
) -> Objections:
    """Return what the loaded model allows, given the actor's section of the config, which is all that a worker has."""
    transformer = dict(vars(config))
    if mtp is not None and not mtp.enable_train:  # an MTP head has a loss only if it is trained
        transformer["mtp_num_layers"] = None
    job = live_job({WORKERS: {"actor": actor}}, Observed(packs_rows=packs_rows, transformer=transformer))
    return job.model_objections(training=training)


def _hf_config(config: PretrainedConfig) -> Mapping[str, Any]:
    return read_model(getattr(config, "name_or_path", "")).config


def _of_legacy_megatron(call: UpstreamCall, model: list[Module], *, is_reference: bool, is_critic: bool) -> PassContext:
    worker, training, config = call.args[0], not call.argument("forward_only"), megatron.config_of(model)
    tokens = call.argument("max_token_len") if call.argument("use_dynamic_bsz") else None
    pads = padding.of_verl_megatron(worker.config.megatron, config, call.argument("data").batch["input_ids"])
    modes = {worker.config.get("loss_agg_mode")}
    loss_mode = (worker.config.get("policy_loss") or {}).get("loss_mode", "vanilla")
    if loss_mode != "vanilla":
        modes |= {"token-mean", NORMED, *SEQUENCE_MEANS}  # some losses choose their own
    replay = sys.modules.get("verl.utils.megatron.router_replay_utils")
    records_routes = replay and not is_critic and replay.RouterReplayHelper.is_r2_record_action(worker.tf_config)
    adapter = Padded(training, bool(call.argument("calculate_entropy")), tuple(modes), is_critic)
    mtp = getattr(worker, "mtp_config", None)
    setting = None
    if not is_critic:
        ranks, by_tokens = config.context_parallel_size, tokens is not None
        setting = _setting(model, ranks, training=training, is_reference=is_reference, by_tokens=by_tokens)
    return PassContext(
        training=training,
        objections=_model_objections(worker.config, config, mtp, training=training, packs_rows=not pads.rectangular),
        padding=pads,
        token_budget=tokens,
        budget_setting=setting,
        adapter=None if records_routes else adapter,  # routes are kept in micro-batch order
        model=MegatronModel(model),
        loss_key=loss_mode,
        hf_config=_hf_config(worker.hf_config),
        unknown_callers=known_code.unknown_callers,
    )


def of_megatron_actor(call: UpstreamCall) -> PassContext:
    """Describe a call of the legacy `MegatronPPOActor.forward_backward_batch`. A reference model has no optimizer."""
    actor = call.args[0]
    return _of_legacy_megatron(call, actor.actor_module, is_reference=actor.actor_optimizer is None, is_critic=False)


def of_megatron_critic(call: UpstreamCall) -> PassContext:
    """Describe a call of the legacy `MegatronPPOCritic.forward_backward_batch`."""
    return _of_legacy_megatron(call, call.args[0].critic_module, is_reference=False, is_critic=True)


def of_fsdp_actor(call: UpstreamCall, training: bool) -> PassContext:
    """Describe a pass of the legacy FSDP actor. It has no adapter, so the pipeline does not take it over."""
    actor, ids = call.args[0], call.argument("data").batch["input_ids"]
    ranks, is_reference = actor.ulysses_sequence_parallel_size, actor.actor_optimizer is None
    setting = _setting(actor.actor_module, ranks, training=training, is_reference=is_reference)
    return PassContext(training, padding=padding.of_verl_fsdp(actor, ids), budget_setting=setting)


def _engines_setting(call: UpstreamCall, ranks: int, *, by_tokens: bool = True) -> BudgetSetting | None:
    engine, training = call.args[0], not call.argument("forward_only")
    if "ValueHead" in type(engine).__name__:
        return None
    is_reference = engine.engine_config.forward_only
    return _setting(engine.module, ranks, training=training, is_reference=is_reference, by_tokens=by_tokens)


def of_fsdp_engine(call: UpstreamCall) -> PassContext:
    """Describe a call of `FSDPEngine.forward_backward_batch`. It has no adapter, so the pipeline leaves it alone."""
    engine = call.args[0]
    pads = padding.of_verl_fsdp(engine, call.argument("data")["input_ids"])
    setting = _engines_setting(call, engine.ulysses_sequence_parallel_size)
    return PassContext(training=not call.argument("forward_only"), padding=pads, budget_setting=setting)


def of_megatron_engine(call: UpstreamCall) -> PassContext:
    """Describe a call of `MegatronEngine.forward_backward_batch`, with an adapter if its samples may move."""
    engine, data, training = call.args[0], call.argument("data"), not call.argument("forward_only")
    settings, config, loss = engine.engine_config, megatron.config_of(engine.module), call.argument("loss_function")
    ranks, pads = settings.context_parallel_size, padding.of_verl_megatron(settings, config, data["input_ids"])

    def given(key: str, otherwise: object = None) -> Any:
        return getattr(data.get(key, None), "data", otherwise)

    tokens = given("max_token_len_per_gpu") * ranks if given("use_dynamic_bsz", True) else None
    records_routes = not training and given("enable_routing_replay") and "routed_experts" not in data
    keeps_micro_batches = (
        records_routes  # routes are kept in micro-batch order
        or (not training and loss is not None)
        or settings.get("dynamic_context_parallel", False)
        or given("force_group_size", 1) > 1
        or not data["input_ids"].is_nested
    )
    mtp = getattr(engine.model_config, "mtp", None)
    objections = _model_objections(
        {"megatron": settings}, config, mtp, training=training, packs_rows=not pads.rectangular
    )
    if not training and (reader := given(PROMPT_READER, "the driver")):
        objections |= Objections(trim_head=unknown_code(f"{reader} may read the log-probs of the prompts"))
    return PassContext(
        training=training,
        objections=objections,
        padding=pads,
        token_budget=tokens,
        budget_setting=_engines_setting(call, ranks, by_tokens=tokens is not None),
        adapter=None if keeps_micro_batches else Nested(training, bool(given("calculate_entropy")), ranks),
        model=MegatronModel(engine.module),
        loss_key=tuple(function.__code__ for function in origins.functions_behind(loss)),
        hf_config=_hf_config(engine.model_config.hf_config),
        unknown_callers=known_code.unknown_callers,
    )
