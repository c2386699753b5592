"""What each kind of verl worker says about the pass that it begins."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from rlpatch.batching.constraints import Constraints, unknown_code
from rlpatch.batching.interfaces import BudgetSetting, PassContext
from rlpatch.config.model import read_model
from rlpatch.core import UpstreamCall, origins
from rlpatch.job import Observed
from rlpatch.trainers import known_code, padding
from rlpatch.trainers.megatron import sites as megatron
from rlpatch.trainers.megatron.model import MegatronModel
from rlpatch.trainers.torch import parameter_count
from rlpatch.trainers.verl.job import NORMED, REF, ROLLOUT, SEQUENCE_MEANS, WORKERS, VerlJob, live_job
from rlpatch.trainers.verl.micro_batches import Nested, Padded

BUDGETS = {
    "train": (VerlJob.budget_key, VerlJob.sets_token_budget),
    "log_prob": (f"{ROLLOUT}.log_prob_max_token_len_per_gpu", f"{ROLLOUT}.log_prob_use_dynamic_bsz=True"),
    "ref": (f"{REF}.log_prob_max_token_len_per_gpu", f"{REF}.log_prob_use_dynamic_bsz=True"),
}
# A key in a request for log-probs. The engines return the prompts' too, and only the driver knows who reads them.
PROMPT_READER = "rlpatch_prompt_reader"  # the name of a function that may, or "" if none does


def _setting(training: bool, is_reference: bool, ranks: int, model: Any, by_tokens: bool = True) -> BudgetSetting:
    kind = "train" if training else "ref" if is_reference else "log_prob"
    (key, switch), parameters = BUDGETS[kind], functools.partial(parameter_count, megatron.chunks_of(model))
    return BudgetSetting(kind, key, ranks, parameters, switch="" if by_tokens else switch)


def _model_constraints(actor: object, config: Any, mtp: Any, *, training: bool, packs_rows: bool) -> Constraints:
    """A worker has only its own section of the config. Heads for MTP have a loss only if they are trained."""
    transformer = {**vars(config), **({} if mtp is None or mtp.enable_train else {"mtp_num_layers": None})}
    job = live_job({WORKERS: {"actor": actor}}, Observed(packs_rows=packs_rows, transformer=transformer))
    return job.model_constraints(training=training)


def _hf_config(config: Any) -> Mapping[str, Any]:
    return read_model(getattr(config, "name_or_path", "")).config


def _of_legacy_megatron(call: UpstreamCall, model: Any, is_reference: bool, is_critic: bool) -> PassContext:
    worker, training, config = call.args[0], not call.argument("forward_only"), megatron.config_of(model)
    tokens = call.argument("max_token_len") if call.argument("use_dynamic_bsz") else None
    added = padding.of_verl_megatron(worker.config.megatron, config, call.argument("data").batch["input_ids"])
    modes, loss_mode = (
        {worker.config.get("loss_agg_mode")},
        (worker.config.get("policy_loss") or {}).get("loss_mode", "vanilla"),
    )
    if loss_mode != "vanilla":
        modes |= {"token-mean", NORMED, *SEQUENCE_MEANS}  # some losses choose their own
    replay = sys.modules.get("verl.utils.megatron.router_replay_utils")
    records = replay and not is_critic and replay.RouterReplayHelper.is_r2_record_action(worker.tf_config)
    adapter = Padded(training, bool(call.argument("calculate_entropy")), tuple(modes), is_critic)
    mtp = getattr(worker, "mtp_config", None)
    return PassContext(
        training,
        _model_constraints(worker.config, config, mtp, training=training, packs_rows=not added.rectangular),
        added,
        tokens,
        None
        if is_critic
        else _setting(training, is_reference, config.context_parallel_size, model, tokens is not None),
        None if records else adapter,  # routes are kept in micro-batch order
        MegatronModel(model),
        loss_mode,
        _hf_config(worker.hf_config),
        known_code.unknown_callers,
    )


def of_megatron_actor(call: UpstreamCall) -> PassContext:
    return _of_legacy_megatron(call, call.args[0].actor_module, call.args[0].actor_optimizer is None, False)


def of_megatron_critic(call: UpstreamCall) -> PassContext:
    return _of_legacy_megatron(call, call.args[0].critic_module, False, True)


def of_fsdp_actor(call: UpstreamCall, training: bool) -> PassContext:
    actor, ids = call.args[0], call.argument("data").batch["input_ids"]
    setting = _setting(
        training, actor.actor_optimizer is None, actor.ulysses_sequence_parallel_size, actor.actor_module
    )
    return PassContext(training, padding=padding.of_verl_fsdp(actor, ids), budget_setting=setting)


def _engines_setting(call: UpstreamCall, ranks: int, by_tokens: bool = True) -> BudgetSetting | None:
    engine, training = call.args[0], not call.argument("forward_only")
    if "ValueHead" in type(engine).__name__:
        return None
    return _setting(training, engine.engine_config.forward_only, ranks, engine.module, by_tokens)


def of_fsdp_engine(call: UpstreamCall) -> PassContext:
    engine = call.args[0]
    added = padding.of_verl_fsdp(engine, call.argument("data")["input_ids"])
    setting = _engines_setting(call, engine.ulysses_sequence_parallel_size)
    return PassContext(not call.argument("forward_only"), padding=added, budget_setting=setting)


def of_megatron_engine(call: UpstreamCall) -> PassContext:
    engine, data, training = call.args[0], call.argument("data"), not call.argument("forward_only")
    settings, config, loss = engine.engine_config, megatron.config_of(engine.module), call.argument("loss_function")
    ranks, added = settings.context_parallel_size, padding.of_verl_megatron(settings, config, data["input_ids"])

    def given(key: str, otherwise: object = None) -> Any:
        return getattr(data.get(key, None), "data", otherwise)

    tokens = given("max_token_len_per_gpu") * ranks if given("use_dynamic_bsz", True) else None
    records = not training and given("enable_routing_replay") and "routed_experts" not in data
    stays = (
        records  # routes are kept in micro-batch order
        or (not training and loss is not None)
        or settings.get("dynamic_context_parallel", False)
        or given("force_group_size", 1) > 1
        or not data["input_ids"].is_nested
    )
    mtp = getattr(engine.model_config, "mtp", None)
    constraints = _model_constraints(
        {"megatron": settings}, config, mtp, training=training, packs_rows=not added.rectangular
    )
    if not training and (reader := given(PROMPT_READER, "the driver")):
        constraints |= Constraints(trim_head=unknown_code(f"{reader} may read the log-probs of the prompts"))
    return PassContext(
        training,
        constraints,
        added,
        tokens,
        _engines_setting(call, ranks, tokens is not None),
        None if stays else Nested(training, bool(given("calculate_entropy")), ranks),
        MegatronModel(engine.module),
        tuple(function.__code__ for function in origins.functions_behind(loss)),
        _hf_config(engine.model_config.hf_config),
        known_code.unknown_callers,
    )
