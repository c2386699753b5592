"""verl. Every site that exists is hooked: 0.6 and 0.7 ship both the legacy and the engine workers."""

from typing import Any

from rlpatch.core import Call, Seam, Site, Upstream
from rlpatch.core.seams import BudgetSetting, Packing, Pass, Position, Rank
from rlpatch.trainers import megatron, padding, verl_logits, verl_losses
from rlpatch.trainers.logged_step import TimerNames, step_reader
from rlpatch.trainers.torch import data_parallel_position, is_compiling, parameter_count
from rlpatch.trainers.verl_planning import PLANNING_SITES
from rlpatch.trainers.verl_rollout import ROLLOUT_SITES
from rlpatch.trainers.verl_setup import SETUP_SITES

LEGACY, ENGINES, ENGINE_WORKERS = "<0.8", ">=0.6", ">=0.7"
LEGACY_MEGATRON = "verl.workers.megatron_workers:ActorRolloutRefWorker"
LEGACY_FSDP = "verl.workers.fsdp_workers:ActorRolloutRefWorker"
LEGACY_WORKERS = (LEGACY_MEGATRON, LEGACY_FSDP)
MEGATRON_ACTOR = "verl.workers.actor.megatron_actor:MegatronPPOActor"
FSDP_ACTOR = "verl.workers.actor.dp_actor:DataParallelPPOActor"
HYBRID_WORKER = "verl.workers.engine_workers:ActorRolloutRefWorker"
TRAINING_WORKER = "verl.workers.engine_workers:TrainingWorker"
MEGATRON_ENGINE = "verl.workers.engine.megatron.transformer_impl:MegatronEngine"
FSDP_ENGINE = "verl.workers.engine.fsdp.transformer_impl:FSDPEngine"
ENGINE_PASS = "data loss_function forward_only"
BUDGETS = {
    "train": "actor_rollout_ref.actor.ppo_max_token_len_per_gpu",
    "log_prob": "actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu",
    "ref": "actor_rollout_ref.ref.log_prob_max_token_len_per_gpu",
}


def _legacy_megatron_rank(call: Call) -> Rank:
    return Rank(call.args[0].role, megatron.position)


def _legacy_fsdp_rank(call: Call) -> Rank:
    worker = call.args[0]
    return Rank(worker.role, lambda: data_parallel_position(worker.ulysses_sequence_parallel_size))


def _hybrid_rank(call: Call) -> Rank:
    worker = call.args[0]
    return Rank(worker.role, lambda: _engine_position(worker.actor or worker.ref))


def _training_rank(call: Call) -> Rank:
    worker = call.args[0]
    role = "critic" if worker.config.model_type == "value_model" else "actor"
    return Rank(role, lambda: _engine_position(worker))


def _engine_position(training_worker: Any) -> Position:
    if training_worker is None:  # a worker that only serves rollouts
        return Position()
    if training_worker.engine_config.strategy == "megatron":
        return megatron.position()
    return data_parallel_position(getattr(training_worker.engine, "ulysses_sequence_parallel_size", 1))


def _tokens(batch: Any) -> Any:
    ids = batch["input_ids"]
    if not ids.is_nested:
        return batch["attention_mask"].sum()
    # values() goes through a nested tensor's Python dispatch, which costs more than all our other timing.
    return (ids._values if "_values" in vars(ids) else ids.values()).numel()


def _engine_pass(call: Call) -> Pass:
    chunks = megatron.chunks_of(call.args[0].module)
    return Pass(not call.argument("forward_only"), _tokens(call.argument("data")), chunks)


def _megatron_actor_pass(call: Call) -> Pass:
    tokens = _tokens(call.argument("data").batch)
    return Pass(not call.argument("forward_only"), tokens, megatron.chunks_of(call.args[0].actor_module))


def _fsdp_actor_training(call: Call) -> Pass:
    actor = call.args[0]
    return Pass(True, _tokens(call.argument("data").batch) * actor.config.ppo_epochs, [actor.actor_module])


def _fsdp_actor_log_prob(call: Call) -> Pass:
    return Pass(False, _tokens(call.argument("data").batch), [call.args[0].actor_module])


def _setting(training: bool, is_reference: bool, ranks_per_sequence: int, model: Any) -> BudgetSetting:
    kind = "train" if training else "ref" if is_reference else "log_prob"
    return BudgetSetting(kind, BUDGETS[kind], ranks_per_sequence, lambda: parameter_count(megatron.chunks_of(model)))


def _megatron_actor_packing(call: Call) -> Packing:
    actor, training = call.args[0], not call.argument("forward_only")
    loss = verl_losses.on_legacy_workers(actor.config, fsdp=False) if training else None  # a reference has no loss
    cp = megatron.config_of(actor.actor_module).context_parallel_size
    setting = _setting(training, actor.actor_optimizer is None, cp, actor.actor_module)
    ids = call.argument("data").batch["input_ids"]
    added = padding.of_verl_megatron(actor.config.megatron, megatron.config_of(actor.actor_module), ids)
    return megatron.packing(actor.actor_module, training, loss, setting, added)


def _fsdp_actor_packing(call: Call, training: bool) -> Packing:
    actor = call.args[0]
    setting = _setting(
        training, actor.actor_optimizer is None, actor.ulysses_sequence_parallel_size, actor.actor_module
    )
    batch = call.argument("data").batch
    added = padding.of_verl_fsdp(actor, batch["input_ids"])
    if not training:
        return Packing(None, added, setting)
    loss = verl_losses.on_legacy_workers(actor.config, fsdp=True)
    return Packing(loss or verl_losses.of_legacy_batch(batch), added, setting)


def _engine_rules(call: Call, ranks_per_sequence: int) -> tuple[str | None, BudgetSetting | None]:
    engine, training = call.args[0], not call.argument("forward_only")
    loss = verl_losses.of_loss_function(call.argument("loss_function")) if training else None
    setting = _setting(training, engine.engine_config.forward_only, ranks_per_sequence, engine.module)
    return loss, None if "ValueHead" in type(engine).__name__ else setting


def _fsdp_engine_packing(call: Call) -> Packing:
    loss, setting = _engine_rules(call, call.args[0].ulysses_sequence_parallel_size)
    return Packing(loss, padding.of_verl_fsdp(call.args[0], call.argument("data")["input_ids"]), setting)


def _megatron_engine_packing(call: Call) -> Packing:
    engine = call.args[0]
    config, cp = megatron.config_of(engine.module), engine.engine_config.context_parallel_size
    loss, setting = _engine_rules(call, cp)
    if config.calculate_per_token_loss and cp > 1 and hasattr(engine, "_routed_num_tokens"):
        loss = loss or verl_losses.FLOORED_COUNTS
    added = padding.of_verl_megatron(engine.engine_config, config, call.argument("data")["input_ids"])
    return megatron.packing(engine.module, not call.argument("forward_only"), loss, setting, added)


def _worker(call: Call) -> int:
    return id(call.args[0])


SITES = {
    Seam.LOAD_MODEL: [
        Site(f"{LEGACY_MEGATRON}.init_model", LEGACY, read=_legacy_megatron_rank),
        Site(f"{LEGACY_FSDP}.init_model", LEGACY, read=_legacy_fsdp_rank),
        Site(f"{HYBRID_WORKER}.init_model", ENGINE_WORKERS, read=_hybrid_rank),
        Site(f"{TRAINING_WORKER}.reset", ENGINE_WORKERS, read=_training_rank),
    ],
    Seam.HOOK_UP: [
        Site("verl.utils.megatron_utils:register_megatron_training_hooks", ">=0.6.1", "model", megatron.replicas)
    ],
    Seam.UPDATE: [
        *(Site(f"{worker}.update_actor", LEGACY, "data") for worker in LEGACY_WORKERS),
        Site(f"{TRAINING_WORKER}.train_mini_batch", ENGINE_WORKERS, "data"),
        Site(f"{TRAINING_WORKER}.train_batch", ENGINE_WORKERS, "data"),
    ],
    Seam.LOG_PROB: [
        *(Site(f"{worker}.compute_log_prob", LEGACY, "data") for worker in LEGACY_WORKERS),
        *(Site(f"{worker}.compute_ref_log_prob", LEGACY, "data") for worker in LEGACY_WORKERS),
        Site(f"{TRAINING_WORKER}.infer_batch", ENGINE_WORKERS, "data"),
    ],
    Seam.PASS: [
        Site(f"{MEGATRON_ACTOR}.forward_backward_batch", LEGACY, "data forward_only", _megatron_actor_pass),
        Site(f"{FSDP_ACTOR}.update_policy", LEGACY, "data", _fsdp_actor_training),
        Site(f"{FSDP_ACTOR}.compute_log_prob", LEGACY, "data", _fsdp_actor_log_prob),
        Site(f"{MEGATRON_ENGINE}.forward_backward_batch", ENGINES, ENGINE_PASS, _engine_pass),
        Site(f"{FSDP_ENGINE}.forward_backward_batch", ENGINES, ENGINE_PASS, _engine_pass),
    ],
    Seam.PACKED_PASS: [
        Site(f"{MEGATRON_ACTOR}.forward_backward_batch", LEGACY, "forward_only", _megatron_actor_packing),
        Site(f"{FSDP_ACTOR}.update_policy", LEGACY, "data", lambda call: _fsdp_actor_packing(call, training=True)),
        Site(f"{FSDP_ACTOR}.compute_log_prob", LEGACY, read=lambda call: _fsdp_actor_packing(call, training=False)),
        Site(f"{MEGATRON_ENGINE}.forward_backward_batch", ENGINES, ENGINE_PASS, _megatron_engine_packing),
        Site(f"{FSDP_ENGINE}.forward_backward_batch", ENGINES, ENGINE_PASS, _fsdp_engine_packing),
    ],
    Seam.MICRO_BATCH: [
        Site(f"{FSDP_ACTOR}._forward_micro_batch", LEGACY, "micro_batch"),
        Site(f"{FSDP_ENGINE}WithLMHead.forward_step", ENGINES, "micro_batch"),
    ],
    Seam.LOGITS: [
        Site(f"{FSDP_ACTOR}._forward_micro_batch", LEGACY, read=verl_logits.from_fsdp_actor),
        Site(f"{FSDP_ENGINE}WithLMHead.forward_step", ENGINES, read=verl_logits.from_fsdp_engine),
    ],
    Seam.SCORE: verl_logits.READERS,
    Seam.END_STEP: [
        *(Site(f"{worker}.update_actor", LEGACY, read=_worker) for worker in LEGACY_WORKERS),
        Site(f"{TRAINING_WORKER}.train_mini_batch", ENGINE_WORKERS, read=_worker),
    ],
    Seam.GRAD_NORM: [Site("verl.utils.fsdp_utils:fsdp2_clip_grad_norm_", takes="parameters")],
    Seam.OPTIMIZER: [Site(f"{FSDP_ACTOR}._optimizer_step", LEGACY), Site(f"{FSDP_ENGINE}.optimizer_step", ENGINES)],
    Seam.WEIGHT_SYNC: [
        *(Site(f"{worker}.rollout_mode", ">=0.6,<0.8") for worker in LEGACY_WORKERS),
        Site(f"{HYBRID_WORKER}.update_weights", ">=0.7.1"),
        *ROLLOUT_SITES[Seam.WEIGHT_SYNC],
    ],
    Seam.OFFLOAD: [
        Site("verl.utils.megatron_utils:offload_megatron_model_to_cpu", takes="models"),
        Site("verl.utils.megatron_utils:load_megatron_model_to_gpu", takes="models"),
        Site("verl.utils.megatron_utils:offload_megatron_optimizer", takes="optimizers"),
        Site("verl.utils.megatron_utils:load_megatron_optimizer", takes="optimizers"),
        Site("verl.utils.fsdp_utils:offload_fsdp_model_to_cpu", takes="model"),
        Site("verl.utils.fsdp_utils:load_fsdp_model_to_gpu", takes="model"),
        Site("verl.utils.fsdp_utils:offload_fsdp_optimizer", takes="optimizer"),
        Site("verl.utils.fsdp_utils:load_fsdp_optimizer", takes="optimizer"),
    ],
    Seam.SWAP_WEIGHTS: [
        Site(f"{MEGATRON_ENGINE}.get_per_tensor_param", ">=0.7.1"),
        # The async trainers put older weights in for the log-prob pass.
        Site("verl.utils.megatron_utils:copy_megatron_model_to_cpu", ">=0.7.1", "models"),
        Site("verl.utils.megatron_utils:restore_megatron_model_from_cpu", ">=0.7.1", "models"),
        Site("verl.utils.checkpoint.megatron_checkpoint_manager:MegatronCheckpointManager.load_checkpoint"),
    ],
    Seam.CLEANUP: [Site("verl.utils.memory_utils:aggressive_empty_cache", ">=0.6")],
    Seam.CHECKPOINT: [
        Site("verl.utils.checkpoint.megatron_checkpoint_manager:MegatronCheckpointManager.save_checkpoint"),
        Site("verl.utils.checkpoint.fsdp_checkpoint_manager:FSDPCheckpointManager.save_checkpoint"),
    ],
    Seam.LOG_METRICS: [
        Site(
            "verl.utils.tracking:Tracking.log", "", "data step", step_reader(TimerNames("timing_s/", "gen", "testing"))
        )
    ],
}

VERL = Upstream(
    "verl",
    "verl",
    {**ROLLOUT_SITES, **PLANNING_SITES, **SETUP_SITES, **SITES},
    version_file="version/version",
    bypass=is_compiling,
)
