"""SkyRL's own workers, dispatcher and trainer methods, in one forked rank. See `lockstep`."""

import asyncio
import inspect
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
import torch
from skyrl.backends.skyrl_train.distributed.dispatch import ActorInfo
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.backends.skyrl_train.workers.megatron.megatron_worker import MegatronPolicyWorkerBase
from skyrl.backends.skyrl_train.workers.worker import PPORayActorGroup
from skyrl.backends.skyrl_train.workers.worker_dispatch import WorkerDispatch
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.trainer import RayPPOTrainer
from skyrl.train.utils import validate_cfg
from skyrl.train.utils.trainer_utils import ResumeMode
from torchdata.stateful_dataloader import StatefulDataLoader

from rlpatch.tools.rehearsal.task import GROUP_SIZE, Task
from tests.harness import lockstep
from tests.harness.layout import Layout
from tests.harness.rollouts import Rollouts, StepResult, padded
from tests.harness.skyrl import config


class Trainer:
    """SkyRL's trainer with only its policy workers, since a process can hold only one Megatron layout."""

    def __init__(self, task: Task, layout: Layout) -> None:
        settings = ["trainer.algorithm.use_kl_loss=false", "generator.inference_engine.enable_prefix_caching=false"]
        # The defaults from 0.5 need each row's prompt and rollout log-probs, which synthetic rollouts lack.
        settings += ["trainer.algorithm.loss_reduction=token_mean", "trainer.algorithm.policy_loss_type=regular"]
        defaults = config.overrides(task, Layout(layout.dp, layout.pp, layout.tp), steps=1000)
        self.config = SkyRLTrainConfig.from_cli_overrides([*defaults, *settings, *layout.overrides])
        validate_cfg(self.config)
        self.worker = MegatronPolicyWorkerBase(
            cfg=self.config.trainer,
            world_size=layout.ranks,
            rank=int(os.environ["RANK"]),
            local_rank=0,
            master_addr=os.environ["MASTER_ADDR"],
            master_port=int(os.environ["MASTER_PORT"]),
            sequence_parallel_size=1,
        )
        self.worker.init_worker_process_group()
        self.worker.init_model(str(task.model), num_training_steps=1000)
        self.worker._set_pad_token_id(0)
        asyncio.run(self.worker.init_weight_sync_state(SimpleNamespace(), self.config.generator.inference_engine))
        # Their constructors would want datasets and a Ray cluster.
        group = PPORayActorGroup.__new__(PPORayActorGroup)
        group._actor_handlers = actors = lockstep.actors_of(self.worker)
        group.actor_infos = [ActorInfo(actor, ray.get(actor.get_mesh_rank.remote())) for actor in actors]
        self.driver = RayPPOTrainer.__new__(RayPPOTrainer)
        vars(self.driver).update(cfg=self.config, dispatch=WorkerDispatch(self.config, group), ref_model=None)
        vars(self.driver).update(policy_model=group, critic_model=None, all_timings={}, global_step=0)
        if layout.offload:  # as when the rollout engine shares the devices
            self.driver.dispatch.colocate_all = True
            self.driver.dispatch.set_inference_engine_client(SimpleNamespace(is_sleeping=_yes))
            self.driver.dispatch._offload("policy")

    def step(self, rollouts: Rollouts) -> StepResult:
        """Train on one batch, as the part of `RayPPOTrainer.train` that uses the workers does."""
        self.driver.all_metrics = {}
        batch, step_began = (
            _as_batch(rollouts, self.config.trainer.policy_mini_batch_size * GROUP_SIZE),
            time.perf_counter(),
        )
        batch = self.driver.fwd_logprobs_values_reward(batch)
        if self.config.trainer.algorithm.use_kl_loss:
            batch["base_action_log_probs"] = torch.full_like(batch["action_log_probs"], -6.0)
        began = time.perf_counter()
        status = self.driver.train_critic_and_policy(batch)
        ended, log_probs = time.perf_counter(), (batch["action_log_probs"] * batch["response_mask"]).sum(-1)
        figures = status["policy_loss"], status["grad_norm"], self.driver.all_metrics
        return StepResult(log_probs, *figures, ended - began, ended - step_began)

    def sync_weights(self) -> dict[str, torch.Tensor]:
        """Run a weight sync, and return what it exported."""
        engine = self.config.generator.inference_engine
        if inspect.iscoroutine(preparing := self.driver.dispatch._prepare_for_weight_sync()):
            asyncio.run(preparing)
        asyncio.run(self.worker.broadcast_to_inference_engines(SimpleNamespace(), engine))
        self.driver.dispatch._finish_weight_sync()
        return dict(self.worker._weight_transfer_sender.weights)

    def save(self, folder: Path) -> None:
        """Save a checkpoint of the policy."""
        self.driver.dispatch.save_checkpoint("policy", str(folder))

    def load(self, folder: Path, **options: bool) -> None:
        """Load a checkpoint of the policy."""
        self.driver.dispatch.load_checkpoint("policy", str(folder), **options)

    def save_step(self, step: int) -> None:
        """Save as the trainer does after a step, into the job's own folder."""
        vars(self.driver).update(global_step=step, train_dataloader=StatefulDataLoader(range(99)), tokenizer=None)
        self.driver._node_ids = ["this one"]
        vars(sys.modules[RayPPOTrainer.__module__])["run_on_each_node"] = lambda _, work, *args: work(*args)
        self.driver.save_checkpoints()

    def resume(self) -> int:
        """Load the latest checkpoint in the job's own folder, and return its step, or 0 if there is none."""
        vars(self.driver).update(resume_mode=ResumeMode.LATEST, train_dataloader=StatefulDataLoader(range(99)))
        return self.driver.load_checkpoints()[0]


async def _yes() -> bool:
    return True


def _as_batch(rollouts: Rollouts, mini_batch: int) -> Any:
    whole = [torch.cat(pair) for pair in zip(rollouts.prompts, rollouts.responses, strict=True)]
    sequences = padded(whole, rollouts.prompt_width + rollouts.response_width, left=True)
    mask = (padded(rollouts.responses, rollouts.response_width, left=True) != 0).long()
    batch = TrainingInputBatch(
        {
            "sequences": sequences,
            "attention_mask": (sequences != 0).long(),
            "response_mask": mask,
            "loss_mask": mask.float(),
            "advantages": rollouts.advantages[:, None] * mask,
            "returns": None,
        }
    )
    count = len(rollouts)
    batch.metadata = {
        "response_length": rollouts.response_width,
        "policy_mini_batch_boundaries": [
            (start, min(start + mini_batch, count)) for start in range(0, count, mini_batch)
        ],
    }
    return batch
