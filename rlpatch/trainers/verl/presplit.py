"""Where verl dispatches a batch to the ranks and splits it into micro-batches. On FSDP, only these can be changed."""

import sys
import zlib
from collections.abc import Callable
from typing import Any

from rlpatch import seams
from rlpatch.core import Site, UpstreamCall
from rlpatch.core.bindings import swapped
from rlpatch.job import Observed
from rlpatch.seams import Budget, Deal, DealtBatch, Plan, Split, Steps
from rlpatch.trainers.verl.job import live_job

PLANNER = "verl.utils.seqlen_balancing"
TRAINERS = (
    ("verl.trainer.ppo.ray_trainer:RayPPOTrainer", ""),
    ("verl.trainer.main_ppo_sync:PPOTrainer", ">=0.8,<0.9"),
    ("verl.trainer.ppo.v1.trainer_base:PPOTrainer", ">=0.9"),
)
NO_BUDGET = (1 << 31) - 1  # verl compares a budget with lengths that may be int32, where more would wrap round


def dp_size(trainer: Any) -> int:
    group = trainer.actor_rollout_wg
    if hasattr(group, "_dispatch_info"):
        if "actor" not in group._dispatch_info:
            group._dispatch_info["actor"] = group._query_dispatch_info("actor")
        return int(max(group._dispatch_info["actor"]) + 1)
    if trainer.config.actor_rollout_ref.actor.strategy == "megatron":
        return int(group.dp_size)
    return int(group.world_size // trainer.config.actor_rollout_ref.actor.get("ulysses_sequence_parallel_size", 1))


def steps_of(config: Any, engines: bool, rows: int, dp: int) -> Steps:
    """Each rank gets a contiguous share, and draws its mini-batches from that, perhaps shuffled."""
    actor = config.actor_rollout_ref.actor
    share = rows // dp
    size = actor.ppo_mini_batch_size * config.actor_rollout_ref.rollout.n // dp
    shuffles = actor.get("shuffle") and (engines or actor.strategy == "megatron")
    by_rank = [
        _shuffled(share, size, actor.ppo_epochs, actor.data_loader_seed + rank * engines)
        if shuffles
        else [list(range(start, min(start + size, share))) for start in range(0, share, size)] * actor.ppo_epochs
        for rank in range(dp)
    ]
    return [[[r * share + row for row in rows] for r, rows in enumerate(step)] for step in zip(*by_rank, strict=True)]


def _shuffled(rows: int, size: int, epochs: int, seed: int) -> list[list[int]]:
    """The same loader as the worker's, so that it uses the generator in the same way."""
    import torch

    positions: Any = range(rows)
    generator = torch.Generator().manual_seed(seed)
    loader = torch.utils.data.DataLoader(positions, size, shuffle=True, generator=generator, collate_fn=list)
    return [drawn for _ in range(epochs) for drawn in loader]


def _deal(call: UpstreamCall) -> Deal:
    """After verl's own balancing, since that is what decides which rows share an optimizer step."""
    trainer, dp = call.args[0], dp_size(call.args[0])
    job = live_job(trainer.config, Observed(dp=dp, has_critic=getattr(trainer, "use_critic", False)))

    def batch() -> DealtBatch:
        import torch

        result = call.proceed()
        rows = call.argument("batch") if result is None else result
        tagged = hasattr(rows, "tags")  # TransferQueue's keys, in place of tensors
        lengths = [tag["seq_len"] for tag in rows.tags] if tagged else rows.batch["attention_mask"].sum(-1).tolist()

        def reorder(order: list[int]) -> object:
            rows.reorder(order if tagged else torch.tensor(order))
            return result

        steps = steps_of(trainer.config, job.uses_engines, len(lengths), dp)
        return DealtBatch(lengths, steps, reorder, lambda: _prompts(rows))

    passes = 1 + bool(getattr(trainer, "use_reference_policy", False))
    return Deal(job, passes, batch, call.argument("metrics").update)


def _prompts(rows: Any) -> list[str]:
    if hasattr(rows, "tags"):
        return [key.rsplit("_", 2)[0] for key in rows.keys]  # UID_SAMPLE_TURN
    if "uid" in rows.non_tensor_batch:
        return list(map(str, rows.non_tensor_batch["uid"]))
    return [str(zlib.crc32(row.tobytes())) for row in rows.batch["prompts"].numpy()]


def _lengths(batch: Any) -> list[int]:
    ids = batch["input_ids"]
    return list((ids.offsets().diff() if ids.is_nested else batch["attention_mask"].sum(-1)).tolist())


def _budget(call: UpstreamCall) -> Budget | None:
    if (call.argument("force_group_size") or 1) > 1:
        return None
    ids, lengths = call.argument("batch")["input_ids"], _lengths(call.argument("batch"))
    least = max(lengths) if ids.is_nested else ids.shape[-1]  # verl refuses less than a padded batch's width
    if len(lengths) % (call.argument("num_batches_divided_by") or 1):
        least *= 2  # and it refuses a count that, rounded up for the virtual pipeline, passes the rows

    def run(tokens: int) -> object:
        call.replace("max_token_len", min(tokens, NO_BUDGET))
        return call.proceed()

    return Budget(int(call.argument("max_token_len")), least, run, lengths, lambda: call.result[1])


def _split(call: UpstreamCall) -> Split | None:
    if (call.argument("force_group_size") or 1) > 1:
        return None
    lengths = _lengths(call.argument("batch"))
    multiple = call.argument("num_batches_divided_by") or 1

    def run(count: int, plan_for: Callable[[int], Plan]) -> object:
        # verl then makes the same collectives as ever.
        call.replace("min_num_micro_batch", max(count, call.argument("min_num_micro_batch") or 1))
        call.replace("max_token_len", NO_BUDGET)
        with swapped(
            sys.modules[PLANNER], "get_seqlen_balanced_partitions", lambda _, k_partitions, **__: plan_for(k_partitions)
        ):
            return call.proceed()

    most = max(len(lengths) // multiple * multiple, 1)  # it refuses more micro-batches than rows
    return Split(lengths, int(call.argument("max_token_len")), multiple, most, run)


def _partition(call: UpstreamCall) -> Callable[[], None]:
    def use_plain_numbers() -> None:
        costs = call.argument("seqlen_list")
        if hasattr(costs, "tolist") and not getattr(costs, "is_floating_point", bool)():
            call.replace("seqlen_list", costs.tolist())

    return use_plain_numbers


PLANNING_SITES = {
    **seams.DEAL.at(*(Site(f"{name}._balance_batch", releases, "batch metrics", _deal) for name, releases in TRAINERS)),
    **seams.SPLIT.at(
        Site(
            f"{PLANNER}:rearrange_micro_batches",
            takes="batch max_token_len num_batches_divided_by min_num_micro_batch",
            read=_split,
        )
    ),
    **seams.BUDGET.at(Site(f"{PLANNER}:rearrange_micro_batches", takes="batch max_token_len", read=_budget)),
    **seams.PARTITION.at(Site(f"{PLANNER}:get_seqlen_balanced_partitions", takes="seqlen_list", read=_partition)),
}
