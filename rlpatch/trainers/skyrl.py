"""SkyRL's Megatron backend. Its only rollout engine is vLLM, behind an HTTP client."""

import sys

from rlpatch.core import Call, Seam, Site, Upstream
from rlpatch.core.seams import BudgetSetting, Packing, Pass, Rank
from rlpatch.trainers import megatron, padding, skyrl_logits, skyrl_planning
from rlpatch.trainers.logged_step import TimerNames, step_reader
from rlpatch.trainers.skyrl_setup import SETUP_SITES
from rlpatch.trainers.torch import is_compiling, parameter_count

BACKEND = "skyrl.backends.skyrl_train"
POLICY = f"{BACKEND}.workers.megatron.megatron_worker:MegatronPolicyWorkerBase"
REFERENCE = f"{BACKEND}.workers.megatron.megatron_worker:MegatronRefWorkerBase"
MODEL = f"{BACKEND}.workers.megatron.megatron_model_wrapper:MegatronModelWrapper"
STRATEGY = f"{BACKEND}.distributed.megatron.megatron_strategy:MegatronStrategy"
CLIENT = f"{BACKEND}.inference_servers.remote_inference_client:RemoteInferenceClient"


def _policy(_: Call) -> Rank:
    guarded = getattr(sys.modules["torch.distributed"], "_skyrl_broadcast_no_grad_patched", False)
    return Rank("policy", megatron.position, "SkyRL runs dist.broadcast under no_grad itself" if guarded else None)


def _reference(_: Call) -> Rank:
    return Rank("ref", megatron.position, "SkyRL's reference workers export no weights")


def _pass(call: Call, training: bool) -> Pass:
    tokens = sum(batch["attention_mask"].sum() for batch in call.argument("micro_batches"))
    return Pass(training, tokens, call.args[0].actor_module)


def _training_pass(call: Call) -> Pass:
    return _pass(call, not call.argument("forward_only"))


def _log_prob_pass(call: Call) -> Pass:
    return _pass(call, False)


def _packing(call: Call, training: bool) -> Packing:
    worker = call.args[0]
    loss = skyrl_planning.loss_grouping(worker.cfg, even_micro_batches=False)
    if training and call.argument("loss_fn") is not None:
        loss = "the loss was chosen by the caller"
    trains, in_step = getattr(worker, "optimizer", None) is not None, worker.cfg.recompute_old_logprobs_per_minibatch
    setting = BudgetSetting(
        "train" if training else "log_prob" if trains else "ref",
        "trainer.max_tokens_per_microbatch",
        1,
        lambda: parameter_count(worker.actor_module),
        paired=in_step and trains,
    )
    added = padding.of_skyrl(worker.model, megatron.config_of(worker.actor_module), call.argument("data"))
    # With that setting, SkyRL wants the policy's log-probs packed exactly as in training.
    return megatron.packing(worker.actor_module, training or (in_step and trains), loss, setting, added)


SKYRL = Upstream(
    "skyrl",
    "skyrl",
    {
        Seam.LOAD_MODEL: [
            Site(f"{POLICY}.init_model", takes="model_path", read=_policy),
            Site(f"{REFERENCE}.init_model", takes="model_path", read=_reference),
        ],
        Seam.UPDATE: [Site(f"{POLICY}.forward_backward", takes="data"), Site(f"{POLICY}.optim_step")],
        Seam.LOG_PROB: [Site(f"{worker}.forward", takes="data") for worker in (POLICY, REFERENCE)],
        Seam.PASS: [
            Site(f"{MODEL}.forward_backward_mini_batch", takes="micro_batches forward_only", read=_training_pass),
            Site(f"{MODEL}.forward", takes="micro_batches", read=_log_prob_pass),
        ],
        Seam.PACKED_PASS: [
            Site(f"{POLICY}.forward_backward", takes="data loss_fn", read=lambda call: _packing(call, training=True)),
            *(
                Site(f"{w}.forward", takes="data", read=lambda call: _packing(call, training=False))
                for w in (POLICY, REFERENCE)
            ),
        ],
        Seam.LOGITS: [skyrl_logits.PADDER],
        Seam.SCORE: skyrl_logits.READERS,
        Seam.END_STEP: [Site(f"{POLICY}.broadcast_to_inference_engines"), Site(f"{REFERENCE}.forward")],
        Seam.WEIGHT_SYNC: [Site(f"{POLICY}.broadcast_to_inference_engines")],
        Seam.OFFLOAD: [Site(f"{STRATEGY}.{move}", takes="model") for move in ("offload_to_cpu", "backload_to_gpu")],
        Seam.CHECKPOINT: [Site(f"{STRATEGY}.save_checkpoint", takes="model")],
        Seam.ROLLOUT_WAKE: [Site(f"{CLIENT}.wake_up"), Site(f"{CLIENT}.wake_for_weight_sync", ">=0.4")],
        Seam.ROLLOUT_SLEEP: [Site(f"{CLIENT}.sleep"), Site(f"{CLIENT}.sleep_for_weight_sync", ">=0.4")],
        Seam.WEIGHT_TRANSFER: [
            Site(f"{BACKEND}.weight_sync.broadcast_strategy:BroadcastWeightTransferSender.send_chunks", "<0.4"),
            Site(f"{BACKEND}.weight_sync.cuda_ipc_strategy:CudaIpcWeightTransferSender.send_chunks", "<0.4"),
            Site(f"{BACKEND}.workers.worker:Worker._sync_weights_to_inference_engines", ">=0.4"),
        ],
        Seam.GENERATE: [Site(f"{CLIENT}.generate", takes="input_batch")],
        Seam.SWAP_WEIGHTS: [
            Site(f"{STRATEGY}.save_hf_model"),
            Site(f"{STRATEGY}.load_checkpoint"),
            Site(f"{POLICY}.swap_to_adapter"),
        ],
        **skyrl_planning.PLANNING_SITES,
        **SETUP_SITES,
        Seam.LOG_METRICS: [
            Site(
                "skyrl.train.utils.tracking:Tracking.log",
                takes="data step",
                read=step_reader(TimerNames("timing/", "generate", "eval")),
            )
        ],
    },
    bypass=is_compiling,
)
