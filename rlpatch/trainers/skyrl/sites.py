"""The functions of SkyRL's Megatron backend at each seam. Its only rollout engine is vLLM, behind an HTTP client."""

import sys
from dataclasses import replace

from rlpatch import seams
from rlpatch.batching.interfaces import BudgetSetting, PassContext
from rlpatch.batching.objections import Objections, unknown_code
from rlpatch.config.model import read_model
from rlpatch.core import Incompatible, Site, Upstream, UpstreamCall, origins
from rlpatch.job import Observed
from rlpatch.seams import Pass, Rank
from rlpatch.trainers import known_code, padding
from rlpatch.trainers.logged_step import TimerNames, step_reader
from rlpatch.trainers.megatron import sites as megatron
from rlpatch.trainers.megatron.logits import hook_logits
from rlpatch.trainers.megatron.model import MegatronModel
from rlpatch.trainers.skyrl import logits
from rlpatch.trainers.skyrl.checkpoints import CHECKPOINT_SITES
from rlpatch.trainers.skyrl.job import SkyrlJob, live_job
from rlpatch.trainers.skyrl.micro_batches import Dicts
from rlpatch.trainers.skyrl.old_log_probs import OLD_LOG_PROB_SITES, WHOLE_WINDOW
from rlpatch.trainers.skyrl.setup import SETUP_SITES, notes_of
from rlpatch.trainers.torch import is_compiling, parameter_count

BACKEND = "skyrl.backends.skyrl_train"
POLICY = f"{BACKEND}.workers.megatron.megatron_worker:MegatronPolicyWorkerBase"
REFERENCE = f"{BACKEND}.workers.megatron.megatron_worker:MegatronRefWorkerBase"
MODEL = f"{BACKEND}.workers.megatron.megatron_model_wrapper:MegatronModelWrapper"
STRATEGY = f"{BACKEND}.distributed.megatron.megatron_strategy:MegatronStrategy"
CLIENT = f"{BACKEND}.inference_servers.remote_inference_client:RemoteInferenceClient"
SENDERS = ("broadcast_strategy:BroadcastWeightTransferSender", "cuda_ipc_strategy:CudaIpcWeightTransferSender")
TIMERS = TimerNames(
    "timing/", "generate", "eval", ("save_checkpoints", "save_checkpoint", "save_hf_model", "update_ref_with_policy")
)


def _policy(call: UpstreamCall) -> Rank:
    guarded = getattr(sys.modules["torch.distributed"], "_skyrl_broadcast_no_grad_patched", False)
    guard, worker = "SkyRL runs dist.broadcast under no_grad itself" if guarded else None, call.args[0]
    rank = megatron.rank_of("policy", megatron.position, notes_of(worker.cfg), lambda: worker.actor_module)
    return replace(rank, leak_guard=guard)


def _reference(_: UpstreamCall) -> Rank:
    return Rank("ref", megatron.position, "SkyRL's reference workers export no weights")


def _pass(call: UpstreamCall, *, training: bool) -> Pass:
    tokens = sum(batch["attention_mask"].sum() for batch in call.argument("micro_batches"))
    return Pass(training, tokens, call.args[0].actor_module, hook_logits)


def _training_pass(call: UpstreamCall) -> Pass:
    return _pass(call, training=not call.argument("forward_only"))


def _log_prob_pass(call: UpstreamCall) -> Pass:
    return _pass(call, training=False)


def _context(call: UpstreamCall, *, training: bool) -> PassContext:
    """Describe one request to a worker for the batch pipeline."""
    worker, config = call.args[0], megatron.config_of(call.args[0].actor_module)
    if training:
        kind = "train"
    elif getattr(worker, "optimizer", None) is not None:
        kind = "log_prob"
    else:
        kind = "ref"
    loss, data, tokens = call.argument("loss_fn"), call.argument("data"), worker.cfg.max_tokens_per_microbatch
    hf_model = read_model(worker.cfg.policy.model.path)
    job = live_job({"trainer": worker.cfg}, Observed(transformer=vars(config), model=hf_model))
    objections = job.model_objections(training=training)
    if loss and training:
        objections |= Objections(replay_loss=unknown_code("the loss was chosen by the caller"))
    if training and config.context_parallel_size > 1 and worker.cfg.algorithm.use_entropy_loss:
        objections |= Objections(replay_loss=Incompatible("under CP, each rank logs its own part of the entropy loss"))
    adapter = Dicts(training, worker.cfg, objections.replay_loss, bool((data.metadata or {}).get(WHOLE_WINDOW)))
    # Such samples hold several sequences each, and a forward pass with a loss returns what training does.
    keeps_batches = data.get("sub_seq_lengths") is not None or (loss and not training)
    return PassContext(
        training,
        objections,
        padding.of_skyrl(worker.model, config, data),
        tokens if tokens > 0 else None,
        BudgetSetting(kind, SkyrlJob.budget_key, 1, lambda: parameter_count(worker.actor_module)),
        None if keeps_batches else adapter,
        MegatronModel(worker.actor_module),
        (loss, *(function.__code__ for function in origins.functions_behind(worker.model.policy_loss_fn))),
        hf_model.config,
        known_code.unknown_callers,
    )


def _rollout(target: str, phase: str, releases: str = "", takes: str = "") -> Site[str]:
    return Site(target, releases, takes, lambda _: phase)


SKYRL = Upstream(
    "skyrl",
    "skyrl",
    {
        **seams.LOAD_MODEL.at(
            Site(f"{POLICY}.init_model", takes="model_path", read=_policy),
            Site(f"{REFERENCE}.init_model", takes="model_path", read=_reference),
        ),
        **seams.UPDATE.at(Site(f"{POLICY}.forward_backward", takes="data"), Site(f"{POLICY}.optim_step")),
        **seams.LOG_PROB.at(*(Site(f"{worker}.forward", takes="data") for worker in (POLICY, REFERENCE))),
        **seams.PASS.at(
            Site(f"{MODEL}.forward_backward_mini_batch", takes="micro_batches forward_only", read=_training_pass),
            Site(f"{MODEL}.forward", takes="micro_batches", read=_log_prob_pass),
        ),
        **seams.BATCH_PASS.at(
            Site(f"{POLICY}.forward_backward", takes="data loss_fn", read=lambda call: _context(call, training=True)),
            *(
                Site(f"{worker}.forward", takes="data", read=lambda call: _context(call, training=False))
                for worker in (POLICY, REFERENCE)
            ),
        ),
        **seams.LOGITS.at(logits.PADDER),
        **seams.SOFTMAX.at(*logits.READERS),
        **seams.END_STEP.at(Site(f"{POLICY}.broadcast_to_inference_engines"), Site(f"{REFERENCE}.forward")),
        **seams.WEIGHT_SYNC.at(Site(f"{POLICY}.broadcast_to_inference_engines")),
        **seams.OFFLOAD.at(
            *(Site(f"{STRATEGY}.{move}", takes="model") for move in ("offload_to_cpu", "backload_to_gpu"))
        ),
        **seams.CHECKPOINT.at(Site(f"{STRATEGY}.save_checkpoint", takes="model")),
        **seams.ROLLOUT.at(
            _rollout(f"{CLIENT}.wake_up", "rollout_wake"),
            _rollout(f"{CLIENT}.wake_for_weight_sync", "rollout_wake", ">=0.4"),
            _rollout(f"{CLIENT}.sleep", "rollout_sleep"),
            _rollout(f"{CLIENT}.sleep_for_weight_sync", "rollout_sleep", ">=0.4"),
            *(_rollout(f"{BACKEND}.weight_sync.{sender}.send_chunks", "weight_transfer", "<0.4") for sender in SENDERS),
            _rollout(f"{BACKEND}.workers.worker:Worker._sync_weights_to_inference_engines", "weight_transfer", ">=0.4"),
            _rollout(f"{CLIENT}.generate", "generate", takes="input_batch"),
        ),
        **seams.SWAP_WEIGHTS.at(
            Site(f"{STRATEGY}.save_hf_model"),
            Site(f"{STRATEGY}.load_checkpoint"),
            Site(f"{POLICY}.swap_to_adapter"),
        ),
        **CHECKPOINT_SITES,
        **OLD_LOG_PROB_SITES,
        **SETUP_SITES,
        # Not `__enter__`, which logs its caller's name and line, and would log the wrapper's.
        **seams.TRAINER_TIMER.at(
            Site(
                "skyrl.train.utils.utils:Timer.__init__",
                takes="message",
                read=lambda call: TIMERS.starting(call.argument("message"), call.args[0]),
            )
        ),
        **seams.LOG_METRICS.at(
            Site(
                "skyrl.train.utils.tracking:Tracking.log",
                takes="data step",
                read=step_reader(TIMERS),
            )
        ),
    },
    bypass=is_compiling,
)
