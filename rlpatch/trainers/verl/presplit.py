"""Where verl dispatches a batch to the ranks and splits it into micro-batches. On FSDP, only these can be changed."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rlpatch import seams
from rlpatch.core import Site, UpstreamCall
from rlpatch.core.bindings import swapped
from rlpatch.job import Observed
from rlpatch.seams import Partition, PartitionedBatch, Plan, Steps
from rlpatch.trainers.verl.job import live_job

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from transfer_queue import KVBatchMeta
    from verl import DataProto
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer

PLANNER = "verl.utils.seqlen_balancing"
TRAINERS = (
    ("verl.trainer.ppo.ray_trainer:RayPPOTrainer", ""),
    ("verl.trainer.main_ppo_sync:PPOTrainer", ">=0.8,<0.9"),
    ("verl.trainer.ppo.v1.trainer_base:PPOTrainer", ">=0.9"),
)
NO_BUDGET = (1 << 31) - 1  # verl compares a budget with lengths that may be int32, where more would wrap round


def dp_size(trainer: RayPPOTrainer) -> int:
    """Return the number of DP ranks that the trainer dispatches the actor's batch to."""
    group = trainer.actor_rollout_wg
    if hasattr(group, "_dispatch_info"):
        if "actor" not in group._dispatch_info:
            group._dispatch_info["actor"] = group._query_dispatch_info("actor")
        return int(max(group._dispatch_info["actor"]) + 1)
    if trainer.config.actor_rollout_ref.actor.strategy == "megatron":
        return int(group.dp_size)
    return int(group.world_size // trainer.config.actor_rollout_ref.actor.get("ulysses_sequence_parallel_size", 1))


def steps_of(config: DictConfig, engines: bool, samples: int, dp: int) -> Steps:
    """Predict which positions of a batch each rank trains on in each optimizer step.

    Each rank gets a contiguous shard, and draws its mini-batches from that, perhaps shuffled. `engines` says whether
    the job has the engine workers or the legacy ones.
    """
    actor = config.actor_rollout_ref.actor
    per_rank = samples // dp
    size = actor.ppo_mini_batch_size * config.actor_rollout_ref.rollout.n // dp
    if actor.get("shuffle") and (engines or actor.strategy == "megatron"):
        # The engine workers add their DP rank to the seed, and the legacy ones do not.
        seeds = [actor.data_loader_seed + (rank if engines else 0) for rank in range(dp)]
        by_rank = [_shuffled(per_rank, size, actor.ppo_epochs, seed) for seed in seeds]
    else:
        epoch = [list(range(start, min(start + size, per_rank))) for start in range(0, per_rank, size)]
        by_rank = [epoch * actor.ppo_epochs] * dp
    return [
        [[rank * per_rank + index for index in mini_batch] for rank, mini_batch in enumerate(step)]
        for step in zip(*by_rank, strict=True)
    ]


def _shuffled(samples: int, size: int, epochs: int, seed: int) -> list[list[int]]:
    """Return the mini-batches that the worker will draw, by building the same loader with the same seed."""
    import torch

    positions: Any = range(samples)
    generator = torch.Generator().manual_seed(seed)
    loader = torch.utils.data.DataLoader(positions, size, shuffle=True, generator=generator, collate_fn=list)
    return [drawn for _ in range(epochs) for drawn in loader]


def _partition(call: UpstreamCall) -> Partition:
    """Describe the batch after verl's own balancing, which decides which samples share an optimizer step."""
    trainer, dp = call.args[0], dp_size(call.args[0])
    job = live_job(trainer.config, Observed(dp=dp, has_critic=getattr(trainer, "use_critic", False)))

    def batch() -> PartitionedBatch:
        import torch

        result = call.proceed()
        samples = call.argument("batch") if result is None else result
        tagged = hasattr(samples, "tags")  # TransferQueue's keys, in place of tensors
        lengths = (
            [tag["seq_len"] for tag in samples.tags] if tagged else samples.batch["attention_mask"].sum(-1).tolist()
        )

        def reorder(order: list[int]) -> object:
            samples.reorder(order if tagged else torch.tensor(order))
            return result

        steps = steps_of(trainer.config, job.uses_engines, len(lengths), dp)
        return PartitionedBatch(lengths, steps, reorder, lambda: _prompts(samples))

    passes = 2 if getattr(trainer, "use_reference_policy", False) else 1
    return Partition(job, passes, batch, call.argument("metrics").update)


def _prompts(samples: DataProto | KVBatchMeta) -> list[str]:
    if hasattr(samples, "tags"):
        return [key.rsplit("_", 2)[0] for key in samples.keys]  # UID_SAMPLE_TURN
    if "uid" in samples.non_tensor_batch:
        return list(map(str, samples.non_tensor_batch["uid"]))
    return [str(zlib.crc32(prompt.tobytes())) for prompt in samples.batch["prompts"].numpy()]


class _Split:
    """A call of `rearrange_micro_batches`. It implements `rlpatch.seams.Split`."""

    def __init__(self, call: UpstreamCall) -> None:
        self._call, batch = call, call.argument("batch")
        ids = batch["input_ids"]
        self.lengths: list[int] = (ids.offsets().diff() if ids.is_nested else batch["attention_mask"].sum(-1)).tolist()
        self.budget = int(call.argument("max_token_len"))
        self.multiple: int = call.argument("num_batches_divided_by") or 1
        # verl refuses a budget below a padded batch's width, and more micro-batches than samples.
        self.min_budget: int = max(self.lengths) if ids.is_nested else ids.shape[-1]
        if len(self.lengths) % self.multiple:
            self.min_budget *= 2  # or rounding the count up for the virtual pipeline could pass the samples
        self.max_count = max(len(self.lengths) // self.multiple * self.multiple, 1)

    def run_with_budget(self, tokens: int) -> object:
        """Run the call with this `max_token_len`."""
        self._call.replace("max_token_len", min(tokens, NO_BUDGET))
        return self._call.proceed()

    def run_with_plan(self, count: int, plan_for: Callable[[int], Plan]) -> object:
        """Run the call with only its partitioner replaced, so that it makes the same collectives as ever."""
        self._call.replace("min_num_micro_batch", max(count, self._call.argument("min_num_micro_batch") or 1))
        with swapped(
            sys.modules[PLANNER], "get_seqlen_balanced_partitions", lambda _, k_partitions, **__: plan_for(k_partitions)
        ):
            return self.run_with_budget(NO_BUDGET)

    def plan(self) -> Plan:
        """Return the indices that the call returned beside its micro-batches."""
        indices: Plan = self._call.result[1]
        return indices


def _split(call: UpstreamCall) -> _Split | None:
    return None if (call.argument("force_group_size") or 1) > 1 else _Split(call)


PLANNING_SITES = {
    **seams.PARTITION.at(
        *(Site(f"{name}._balance_batch", releases, "batch metrics", _partition) for name, releases in TRAINERS)
    ),
    **seams.SPLIT.at(
        Site(
            f"{PLANNER}:rearrange_micro_batches",
            takes="batch max_token_len num_batches_divided_by min_num_micro_batch",
            read=_split,
        )
    ),
}
