"""verl's own workers, worker group and trainer methods, in one forked rank. See `lockstep`."""

import asyncio
import copy
import functools
import importlib
import time
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import hydra
import numpy
import torch
import verl
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.single_controller.base import WorkerGroup
from verl.single_controller.ray.base import RayWorkerGroup, func_generator
from verl.trainer.ppo.core_algos import agg_loss
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils.metric import reduce_metrics

from rlpatch.tools.rehearsal.task import GROUP_SIZE, Task
from tests.harness import lockstep
from tests.harness.layout import Layout
from tests.harness.rollouts import Rollouts, StepResult, padded
from tests.harness.verl import config
from tests.harness.verl.config import RELEASE

# These are imported before the fork, where they are paid for once.
if RELEASE < (0, 8):
    importlib.import_module("verl.workers.megatron_workers")
    importlib.import_module("verl.workers.fsdp_workers")
if RELEASE >= (0, 7):
    importlib.import_module("verl.workers.engine_workers")
importlib.import_module("mbridge")
importlib.import_module("torch.nested._internal.ops")
if RELEASE >= (0, 9):
    importlib.import_module("verl.trainer.ppo.v1")


def composed(task: Task, layout: Layout) -> Any:
    """Return the job's config. Composing takes as long as a step, so call this before the fork, to cache it."""
    return _compose(config.config_name(layout), *config.overrides(task, layout, steps=1000))


@functools.cache
def _compose(name: str, *overrides: str) -> Any:
    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return hydra.compose(name, list(overrides))


class Trainer:
    """verl's trainer with its actor and reference workers, and without Ray or a rollout engine."""

    def __init__(self, task: Task, layout: Layout) -> None:
        self.config = composed(task, layout)
        _compose.cache_clear()  # the trainer changes it
        self._fsdp = config.is_fsdp(layout)
        self._engines = RELEASE >= (0, 8) or self.config.trainer.get("use_legacy_worker_impl") == "disable"
        # Its constructor would want datasets and a Ray cluster.
        self.driver = RayPPOTrainer.__new__(RayPPOTrainer)
        vars(self.driver).update(config=self.config, use_reference_policy=True, use_critic=False, ref_in_actor=False)
        if RELEASE >= (0, 6):
            importlib.import_module("verl.utils.config").validate_config(self.config, True, False)
        else:
            self.driver._validate_config()
        if self._engines:
            self.worker, actors = self._start("engine_workers", "actor_rollout_ref")
            references = actors
        else:
            module = "fsdp_workers" if self._fsdp else "megatron_workers"
            self.worker, actors = self._start(module, "actor_rollout" if RELEASE >= (0, 6) else "actor")
            _, references = self._start(module, "ref")
        vars(self.driver).update(actor_rollout_wg=actors, ref_policy_wg=references)
        self.driver.use_legacy_worker_impl = "disable" if self._engines else "auto"

    def _start(self, module: str, role: str) -> tuple[Any, Any]:
        worker_class = importlib.import_module(f"verl.workers.{module}").ActorRolloutRefWorker
        settings = copy.deepcopy(self.config).actor_rollout_ref
        if role == "actor":  # 0.5 scales this only in a worker that also holds vLLM or SGLang
            settings.actor.ppo_mini_batch_size = settings.actor.ppo_mini_batch_size * GROUP_SIZE // self._dp_size()
        worker = worker_class(settings, role=role)
        group = _group_of(worker, by_megatron_rank=RELEASE < (0, 6) and not self._fsdp)
        group.init_model()
        return worker, group

    def _dp_size(self) -> int:
        ranks, megatron = self.config.trainer.n_gpus_per_node, self.config.actor_rollout_ref.actor.get("megatron")
        return int(
            ranks // (megatron.pipeline_model_parallel_size * megatron.tensor_model_parallel_size if megatron else 1)
        )

    def step(self, rollouts: Rollouts) -> StepResult:
        """Train on one batch, as the part of `RayPPOTrainer.fit` that uses the workers does."""
        batch = _as_batch(rollouts)
        batch.meta_info["temperature"] = self.config.actor_rollout_ref.rollout.temperature
        step_began = time.perf_counter()
        metrics = self._balance(batch)
        batch.meta_info["global_token_num"] = batch.batch["attention_mask"].sum(-1).tolist()
        actors, references = self.driver.actor_rollout_wg, self.driver.ref_policy_wg
        compute_ref_log_probs = (
            self.driver._compute_ref_log_prob if RELEASE >= (0, 7) else references.compute_ref_log_prob
        )
        old = self.driver._compute_old_log_prob(batch)[0] if RELEASE >= (0, 7) else actors.compute_log_prob(batch)
        entropys, masks = old.batch["entropys"], batch.batch["response_mask"]
        metrics["actor/entropy"] = agg_loss(loss_mat=entropys, loss_mask=masks, loss_agg_mode="token-mean").item()
        batch = batch.union(old)
        if self.config.actor_rollout_ref.actor.use_kl_loss:
            batch = batch.union(compute_ref_log_probs(batch))
        began = time.perf_counter()
        output = self.driver._update_actor(batch) if RELEASE >= (0, 7) else actors.update_actor(batch)
        ended = time.perf_counter()
        metrics |= reduce_metrics(output.meta_info["metrics"])
        log_probs = (batch.batch["old_log_probs"] * batch.batch["response_mask"]).sum(-1)
        in_order = log_probs[batch.non_tensor_batch["row"].argsort()]
        loss, grad_norm = float(metrics["actor/pg_loss"]), float(metrics["actor/grad_norm"])
        return StepResult(in_order, loss, grad_norm, metrics, ended - began, ended - step_began)

    def _balance(self, batch: Any) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        if not self.config.trainer.get("use_v1"):
            self.driver._balance_batch(batch, metrics=metrics)
            return metrics
        # 0.9's default trainer orders TransferQueue's keys, and the samples follow them.
        from transfer_queue import KVBatchMeta
        from verl.trainer.ppo.v1 import get_trainer_cls

        trainer_class = get_trainer_cls("sync")
        trainer = trainer_class.__new__(trainer_class)
        vars(trainer).update(vars(self.driver), global_steps=1, tokenizer=SimpleNamespace(eos_token_id=0))
        tags = [{"seq_len": length} for length in batch.batch["attention_mask"].sum(-1).tolist()]
        prompts = (zlib.crc32(prompt.tobytes()) for prompt in batch.batch["prompts"].numpy())
        index_of = {f"{prompt}_{index}_0": index for index, prompt in enumerate(prompts)}  # verl's are UID_SAMPLE_TURN
        balanced = trainer._balance_batch(KVBatchMeta(partition_id="train", keys=list(index_of), tags=tags), metrics)
        batch.reorder(torch.tensor([index_of[key] for key in balanced.keys]))
        return metrics

    def sync_weights(self) -> dict[str, torch.Tensor]:
        """Run a weight sync, and return what it exported."""
        if RELEASE < (0, 6):
            return {name: tensor.detach().clone() for name, tensor in self._export_as_a_sharding_manager_does()}
        asyncio.run(self.worker.update_weights(global_steps=0) if self._engines else self.worker.rollout_mode())
        return dict(self.worker.rollout.weights)

    def _export_as_a_sharding_manager_does(self) -> Any:
        from verl.models.mcore import get_mcore_weight_converter
        from verl.utils.megatron_utils import per_tensor_generator

        worker = self.worker
        if self._fsdp:
            state = worker.actor_module_fsdp.state_dict().items()
            return (
                (name, tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor) for name, tensor in state
            )
        if worker.bridge is not None:
            return worker.bridge.export_weights(worker.actor_module)
        converter = get_mcore_weight_converter(worker.hf_config, worker.dtype)
        names = {"qkv_layer_name": "self_attention.linear_qkv.", "gate_proj_layer_name": "linear_fc1."}
        return per_tensor_generator(worker.actor_module, worker.hf_config, converter, worker.tf_config, names)

    def save(self, folder: Path) -> None:
        """Save a checkpoint of the actor."""
        self.driver.actor_rollout_wg.save_checkpoint(str(folder), None, 1)

    def load(self, folder: Path) -> None:
        """Load a checkpoint of the actor."""
        self.driver.actor_rollout_wg.load_checkpoint(str(folder), del_local_after_load=False)

    def save_step(self, step: int) -> None:
        """Save as the trainer does after a step, into the job's own folder."""
        vars(self.driver).update(global_steps=step, train_dataloader=StatefulDataLoader(range(99)))
        self.driver._save_checkpoint()

    def resume(self) -> int:
        """Load the latest checkpoint in the job's own folder, and return its step, or 0 if there is none."""
        vars(self.driver).update(global_steps=0, train_dataloader=StatefulDataLoader(range(99)))
        self.driver._load_checkpoint()
        return self.driver.global_steps


def _group_of(worker: Any, by_megatron_rank: bool) -> Any:
    group_class = RayWorkerGroup
    if by_megatron_rank:
        group_class = importlib.import_module("verl.single_controller.ray.megatron").NVMegatronRayWorkerGroup
    group = group_class.__new__(group_class)
    WorkerGroup.__init__(group, resource_pool=None)
    group._workers = lockstep.actors_of(worker)
    group._world_size = len(group._workers)
    group._bind_worker_method(type(worker), func_generator)
    if by_megatron_rank:
        group._megatron_rank_info = group.execute_all_sync("get_megatron_rank_info")
        group._megatron_global_info = worker.get_megatron_global_info()
    return group


def _as_batch(rollouts: Rollouts) -> Any:
    prompts = padded(rollouts.prompts, rollouts.prompt_width, left=True)
    responses = padded(rollouts.responses, rollouts.response_width, left=False)
    ids = torch.cat([prompts, responses], dim=1)
    mask, response_mask = (ids != 0).long(), (responses != 0).long()
    tensors = {
        "prompts": prompts,
        "responses": responses,
        "input_ids": ids,
        "attention_mask": mask,
        "position_ids": (mask.cumsum(-1) - 1).clamp(min=0),
        "response_mask": response_mask,
        "advantages": rollouts.advantages[:, None] * response_mask,
    }
    return verl.DataProto.from_dict(tensors, {"row": numpy.arange(len(rollouts))})
