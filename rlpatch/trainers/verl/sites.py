"""verl's functions at each seam. All that exist are wrapped: 0.6 and 0.7 ship both legacy and engine workers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rlpatch import seams
from rlpatch.core import Site, Upstream, UpstreamCall
from rlpatch.seams import Pass, Position, Rank
from rlpatch.trainers import known_code
from rlpatch.trainers.logged_step import TimerNames, step_reader
from rlpatch.trainers.megatron import sites as megatron
from rlpatch.trainers.megatron.logits import hook_logits
from rlpatch.trainers.torch import data_parallel_position, is_compiling
from rlpatch.trainers.verl import logits, passes
from rlpatch.trainers.verl.checkpoints import CHECKPOINT_SITES, MANAGER
from rlpatch.trainers.verl.old_log_probs import OLD_LOG_PROB_SITES
from rlpatch.trainers.verl.presplit import PLANNING_SITES
from rlpatch.trainers.verl.rollout import ROLLOUT_SITES
from rlpatch.trainers.verl.setup import NOTES, SETUP_SITES

if TYPE_CHECKING:
    from tensordict import TensorDict
    from torch import Tensor
    from verl.single_controller.base import Worker

LEGACY, ENGINES, ENGINE_WORKERS = "<0.8", ">=0.6", ">=0.7"
LEGACY_MEGATRON = "verl.workers.megatron_workers:ActorRolloutRefWorker"
LEGACY_FSDP = "verl.workers.fsdp_workers:ActorRolloutRefWorker"
LEGACY_WORKERS = (LEGACY_MEGATRON, LEGACY_FSDP)
MEGATRON_ACTOR = "verl.workers.actor.megatron_actor:MegatronPPOActor"
MEGATRON_CRITIC = "verl.workers.critic.megatron_critic:MegatronPPOCritic"
FSDP_ACTOR = "verl.workers.actor.dp_actor:DataParallelPPOActor"
HYBRID_WORKER = "verl.workers.engine_workers:ActorRolloutRefWorker"
TRAINING_WORKER = "verl.workers.engine_workers:TrainingWorker"
MEGATRON_ENGINE = "verl.workers.engine.megatron.transformer_impl:MegatronEngine"
FSDP_ENGINE = "verl.workers.engine.fsdp.transformer_impl:FSDPEngine"
ENGINE_PASS = "data loss_function forward_only"
TIMERS = TimerNames("timing_s/", "gen", "testing", ("save_checkpoint", "stop_profile"))


def _rank(worker: Worker, position: Callable[[], Position], policy: Callable[[], Any]) -> Rank:
    return megatron.rank_of(worker.role, position, dict(worker.config.get(NOTES) or {}), policy)


def _legacy_megatron_rank(call: UpstreamCall) -> Rank:
    return _rank(call.args[0], megatron.position, lambda: vars(call.args[0]).get("actor_module"))


def _legacy_fsdp_rank(call: UpstreamCall) -> Rank:
    worker = call.args[0]
    return Rank(worker.role, lambda: data_parallel_position(worker.ulysses_sequence_parallel_size))


def _hybrid_rank(call: UpstreamCall) -> Rank:
    worker = call.args[0]
    return _rank(
        worker,
        lambda: _engine_position(worker.actor or worker.ref),
        lambda: worker.actor and worker.actor.engine.module,
    )


def _training_rank(call: UpstreamCall) -> Rank:
    worker = call.args[0]
    role = "critic" if worker.config.model_type == "value_model" else "actor"
    return Rank(role, lambda: _engine_position(worker))


def _engine_position(training_worker: Worker | None) -> Position:
    if training_worker is None:  # a worker that only serves rollouts
        return Position()
    if training_worker.engine_config.strategy == "megatron":
        return megatron.position()
    return data_parallel_position(getattr(training_worker.engine, "ulysses_sequence_parallel_size", 1))


def _tokens(batch: TensorDict) -> int | Tensor:
    ids = batch["input_ids"]
    if not ids.is_nested:
        return batch["attention_mask"].sum()
    # values() goes through a nested tensor's Python dispatch, which costs more than all our other timing.
    return (ids._values if "_values" in vars(ids) else ids.values()).numel()


def _engine_pass(call: UpstreamCall) -> Pass:
    engine, training = call.args[0], not call.argument("forward_only")
    is_whole_step = not getattr(engine.engine_config, "dynamic_context_parallel", False)
    tokens, chunks = _tokens(call.argument("data")), megatron.chunks_of(engine.module)
    scales_loss = getattr(engine, "postprocess_micro_batch_func", None)  # only Megatron's engine has it
    edited_loss = functools.partial(_edited_loss, scales_loss, call.argument("loss_function"))
    return Pass(training, tokens, chunks, hook_logits, is_whole_step, edited_loss)


def _megatron_actor_pass(call: UpstreamCall) -> Pass:
    tokens, chunks = _tokens(call.argument("data").batch), megatron.chunks_of(call.args[0].actor_module)
    edited_loss = functools.partial(_edited_loss, call.args[0].forward_backward_batch)
    return Pass(not call.argument("forward_only"), tokens, chunks, hook_logits, True, edited_loss)


def _edited_loss(*functions: object) -> str | None:
    return known_code.edited_loss_among([*functions, sys.modules["verl.trainer.ppo.core_algos"].agg_loss])


def _fsdp_actor_training(call: UpstreamCall) -> Pass:
    actor = call.args[0]
    return Pass(
        training=True,
        tokens=_tokens(call.argument("data").batch) * actor.config.ppo_epochs,
        modules=[actor.actor_module],
    )


def _fsdp_actor_log_prob(call: UpstreamCall) -> Pass:
    return Pass(training=False, tokens=_tokens(call.argument("data").batch), modules=[call.args[0].actor_module])


def _worker(call: UpstreamCall) -> int:
    return id(call.args[0])


SITES = {
    **seams.LOAD_MODEL.at(
        Site(f"{LEGACY_MEGATRON}.init_model", LEGACY, read=_legacy_megatron_rank),
        Site(f"{LEGACY_FSDP}.init_model", LEGACY, read=_legacy_fsdp_rank),
        Site(f"{HYBRID_WORKER}.init_model", ENGINE_WORKERS, read=_hybrid_rank),
        Site(f"{TRAINING_WORKER}.reset", ENGINE_WORKERS, read=_training_rank),
    ),
    **seams.UPDATE.at(
        *(Site(f"{worker}.update_actor", LEGACY, "data") for worker in LEGACY_WORKERS),
        Site(f"{TRAINING_WORKER}.train_mini_batch", ENGINE_WORKERS, "data"),
        Site(f"{TRAINING_WORKER}.train_batch", ENGINE_WORKERS, "data"),
    ),
    **seams.LOG_PROB.at(
        *(Site(f"{worker}.compute_log_prob", LEGACY, "data") for worker in LEGACY_WORKERS),
        *(Site(f"{worker}.compute_ref_log_prob", LEGACY, "data") for worker in LEGACY_WORKERS),
        Site(f"{TRAINING_WORKER}.infer_batch", ENGINE_WORKERS, "data"),
    ),
    **seams.PASS.at(
        Site(f"{MEGATRON_ACTOR}.forward_backward_batch", LEGACY, "data forward_only", _megatron_actor_pass),
        Site(f"{FSDP_ACTOR}.update_policy", LEGACY, "data", _fsdp_actor_training),
        Site(f"{FSDP_ACTOR}.compute_log_prob", LEGACY, "data", _fsdp_actor_log_prob),
        Site(f"{MEGATRON_ENGINE}.forward_backward_batch", ENGINES, ENGINE_PASS, _engine_pass),
        Site(f"{FSDP_ENGINE}.forward_backward_batch", ENGINES, ENGINE_PASS, _engine_pass),
    ),
    **seams.BATCH_PASS.at(
        Site(f"{MEGATRON_ACTOR}.forward_backward_batch", LEGACY, "forward_only", passes.of_megatron_actor),
        Site(f"{MEGATRON_CRITIC}.forward_backward_batch", LEGACY, "forward_only", passes.of_megatron_critic),
        Site(f"{FSDP_ACTOR}.update_policy", LEGACY, "data", lambda call: passes.of_fsdp_actor(call, training=True)),
        Site(f"{FSDP_ACTOR}.compute_log_prob", LEGACY, read=lambda call: passes.of_fsdp_actor(call, training=False)),
        Site(f"{MEGATRON_ENGINE}.forward_backward_batch", ENGINES, ENGINE_PASS, passes.of_megatron_engine),
        Site(f"{FSDP_ENGINE}.forward_backward_batch", ENGINES, ENGINE_PASS, passes.of_fsdp_engine),
    ),
    **seams.MICRO_BATCH.at(
        Site(f"{FSDP_ACTOR}._forward_micro_batch", LEGACY, "micro_batch"),
        Site(f"{FSDP_ENGINE}WithLMHead.forward_step", ENGINES, "micro_batch"),
    ),
    **seams.LOGITS.at(
        Site(f"{FSDP_ACTOR}._forward_micro_batch", LEGACY, read=logits.from_fsdp_actor),
        Site(f"{FSDP_ENGINE}WithLMHead.forward_step", ENGINES, read=logits.from_fsdp_engine),
    ),
    **seams.SOFTMAX.at(*logits.READERS),
    **seams.END_STEP.at(
        *(Site(f"{worker}.update_actor", LEGACY, read=_worker) for worker in LEGACY_WORKERS),
        Site(f"{TRAINING_WORKER}.train_mini_batch", ENGINE_WORKERS, read=_worker),
    ),
    **seams.OPTIMIZER.at(Site(f"{FSDP_ACTOR}._optimizer_step", LEGACY), Site(f"{FSDP_ENGINE}.optimizer_step", ENGINES)),
    **seams.WEIGHT_SYNC.at(
        *(Site(f"{worker}.rollout_mode", ">=0.6,<0.8") for worker in LEGACY_WORKERS),
        Site(f"{HYBRID_WORKER}.update_weights", ">=0.7.1"),
        *ROLLOUT_SITES[seams.WEIGHT_SYNC],
    ),
    **seams.OFFLOAD.at(
        Site("verl.utils.megatron_utils:offload_megatron_model_to_cpu", takes="models"),
        Site("verl.utils.megatron_utils:load_megatron_model_to_gpu", takes="models"),
        Site("verl.utils.megatron_utils:offload_megatron_optimizer", takes="optimizers"),
        Site("verl.utils.megatron_utils:load_megatron_optimizer", takes="optimizers"),
        Site("verl.utils.fsdp_utils:offload_fsdp_model_to_cpu", takes="model"),
        Site("verl.utils.fsdp_utils:load_fsdp_model_to_gpu", takes="model"),
        Site("verl.utils.fsdp_utils:offload_fsdp_optimizer", takes="optimizer"),
        Site("verl.utils.fsdp_utils:load_fsdp_optimizer", takes="optimizer"),
    ),
    **seams.SWAP_WEIGHTS.at(
        Site(f"{MEGATRON_ENGINE}.get_per_tensor_param", ">=0.7.1"),
        # The async trainers put older weights in for the log-prob pass.
        Site("verl.utils.megatron_utils:copy_megatron_model_to_cpu", ">=0.7.1", "models"),
        Site("verl.utils.megatron_utils:restore_megatron_model_from_cpu", ">=0.7.1", "models"),
        Site(f"{MANAGER}.load_checkpoint"),
    ),
    **seams.CHECKPOINT.at(
        Site(f"{MANAGER}.save_checkpoint"),
        Site("verl.utils.checkpoint.fsdp_checkpoint_manager:FSDPCheckpointManager.save_checkpoint"),
    ),
    **seams.LOG_METRICS.at(Site("verl.utils.tracking:Tracking.log", "", "data step", step_reader(TIMERS))),
}

VERL = Upstream(
    "verl",
    "verl",
    CHECKPOINT_SITES | ROLLOUT_SITES | PLANNING_SITES | OLD_LOG_PROB_SITES | SETUP_SITES | SITES,
    version_file="version/version",
    bypass=is_compiling,
)
# verl's `marked_timer` is a generator, which cannot be wrapped. It starts one of this package's timers for each block.
CODETIMING = Upstream(
    "codetiming",
    "codetiming",
    seams.TRAINER_TIMER.at(
        Site("codetiming._timer:Timer.start", read=lambda call: TIMERS.starting(call.args[0].name, call.args[0]))
    ),
)
