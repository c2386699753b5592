"""Where verl deals a batch to ranks and splits it into micro-batches."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rlpatch.core import Call, Seam, Site
from rlpatch.core.bindings import swapped
from rlpatch.core.seams import Batch, Budget, Deal, Plan, Split, Steps
from rlpatch.trainers import megatron, model_config, verl_losses
from rlpatch.trainers.verl_setup import is_before

PLANNER = "verl.utils.seqlen_balancing"
NO_BUDGET = 1 << 40
# verl and its bridges switch the balancing loss off for these, and leave it on for some others.
ROUTED_WITHOUT_LOSS = ("qwen2_moe", "qwen3_moe", "mixtral")


def uses_engines(config: Any) -> bool:
    if not (Path(sys.modules["verl"].__path__[0]) / "workers/engine_workers.py").exists():
        return False
    return bool(config.trainer.get("use_legacy_worker_impl", "disable") == "disable")


def _floors_token_counts(actor: Any, settings: Mapping[str, Any], hugging_face: Mapping[str, Any]) -> bool:
    """Megatron-Bridge turns the per-token loss on by itself for Qwen's vision models under CP."""
    by_bridge = actor.megatron.get("vanilla_mbridge") is False and "vision_config" in hugging_face
    per_token = settings.get("calculate_per_token_loss") or by_bridge
    return bool(per_token and actor.megatron.context_parallel_size > 1 and not is_before("0.9"))


def _grouping(config: Any) -> str | None:
    actor, model = config.actor_rollout_ref.actor, config.actor_rollout_ref.model
    if (config.get("distillation") or {}).get("enabled"):
        return "the distillation loss is not known to be independent of the grouping"
    if actor.strategy == "megatron":
        hugging_face = model_config.read(model.path)
        settings = dict(actor.megatron.override_transformer_config)
        if hugging_face.get("model_type") in ROUTED_WITHOUT_LOSS or actor.megatron.get("vanilla_mbridge") is False:
            settings.setdefault("moe_router_load_balancing_type", "none")
        settings.setdefault("mtp_num_layers", (model.get("mtp") or {}).get("enable"))
        if _floors_token_counts(actor, settings, hugging_face):
            return verl_losses.FLOORED_COUNTS
        experts = model_config.has_experts(hugging_face) or not hugging_face
        if reason := megatron.model_grouping(settings, experts, training=True):
            return reason
    if uses_engines(config):
        return verl_losses.on_engines(actor)
    return verl_losses.on_legacy_workers(actor, fsdp=actor.strategy != "megatron")


def _masked_rows(config: Any, rows: Any) -> str | None:
    if uses_engines(config):
        return None
    correction = config.algorithm.get("rollout_correction") or {}
    if correction.get("rollout_rs") or correction.get("rollout_token_veto_threshold") is not None:
        return f"{verl_losses.MASKED_ROWS}, and rollout correction masks rows after they are dealt"
    return verl_losses.of_legacy_batch(rows.batch)


def _obstacle(trainer: Any) -> str | None:
    actor = trainer.config.actor_rollout_ref.actor
    if getattr(trainer, "use_critic", False):
        return "the critic draws its own mini-batches from the same order"
    if actor.get("use_prefix_grouper"):
        return "the prefix grouper keeps each prompt's rows on one rank"
    if actor.get("shuffle") and actor.strategy == "megatron" and actor.get("data_loader_seed") is None:
        return "the workers shuffle without a seed, so their mini-batches cannot be known"
    if (actor.get("megatron") or {}).get("dynamic_context_parallel"):
        return "dynamic context parallelism schedules the rows itself"
    return None


def _dp_size(trainer: Any) -> int:
    group = trainer.actor_rollout_wg
    if hasattr(group, "_dispatch_info"):
        if "actor" not in group._dispatch_info:
            group._dispatch_info["actor"] = group._query_dispatch_info("actor")
        return int(max(group._dispatch_info["actor"]) + 1)
    if trainer.config.actor_rollout_ref.actor.strategy == "megatron":
        return int(group.dp_size)
    return int(group.world_size // trainer.config.actor_rollout_ref.actor.get("ulysses_sequence_parallel_size", 1))


def _steps(config: Any, rows: int, dp: int) -> Steps:
    """Each rank gets a contiguous share, and draws its mini-batches from that, perhaps shuffled."""
    actor, engines = config.actor_rollout_ref.actor, uses_engines(config)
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


def _deal(call: Call) -> Deal:
    """After verl's own balancing, since that is what decides which rows share an optimizer step."""
    trainer = call.args[0]

    def batch() -> Batch:
        import torch

        result = call.proceed()
        rows = call.argument("batch") if result is None else result
        tagged = hasattr(rows, "tags")  # TransferQueue's keys, in place of tensors
        lengths = [tag["seq_len"] for tag in rows.tags] if tagged else rows.batch["attention_mask"].sum(-1).tolist()

        def reorder(order: list[int]) -> object:
            rows.reorder(order if tagged else torch.tensor(order))
            return result

        return Batch(lengths, _steps(trainer.config, len(lengths), _dp_size(trainer)), reorder, lambda: result)

    passes = 1 + bool(getattr(trainer, "use_reference_policy", False))
    hugging_face = model_config.read(trainer.config.actor_rollout_ref.model.path)
    grouping = _grouping(trainer.config) or _masked_rows(trainer.config, call.argument("batch"))
    return Deal(True, grouping, _obstacle(trainer), passes, hugging_face, batch, call.argument("metrics").update)


def _lengths(batch: Any) -> list[int]:
    ids = batch["input_ids"]
    return list((ids.offsets().diff() if ids.is_nested else batch["attention_mask"].sum(-1)).tolist())


def _budget(call: Call) -> Budget | None:
    if (call.argument("force_group_size") or 1) > 1:
        return None
    ids, lengths = call.argument("batch")["input_ids"], _lengths(call.argument("batch"))
    least = max(lengths) if ids.is_nested else ids.shape[-1]  # verl refuses less than a padded batch's width
    if len(lengths) % (call.argument("num_batches_divided_by") or 1):
        least *= 2  # and it refuses a count that, rounded up for the virtual pipeline, passes the rows

    def run(tokens: int) -> object:
        call.replace("max_token_len", tokens)
        return call.proceed()

    return Budget(int(call.argument("max_token_len")), least, run, lengths, lambda: call.result[1])


def _split(call: Call) -> Split | None:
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


def _partition(call: Call) -> Callable[[], None]:
    def use_plain_numbers() -> None:
        costs = call.argument("seqlen_list")
        if hasattr(costs, "tolist") and not getattr(costs, "is_floating_point", bool)():
            call.replace("seqlen_list", costs.tolist())

    return use_plain_numbers


PLANNING_SITES = {
    Seam.DEAL: [
        Site("verl.trainer.ppo.ray_trainer:RayPPOTrainer._balance_batch", "", "batch metrics", _deal),
        Site("verl.trainer.main_ppo_sync:PPOTrainer._balance_batch", ">=0.8,<0.9", "batch metrics", _deal),
        Site("verl.trainer.ppo.v1.trainer_base:PPOTrainer._balance_batch", ">=0.9", "batch metrics", _deal),
    ],
    Seam.SPLIT: [
        Site(
            f"{PLANNER}:rearrange_micro_batches",
            takes="batch max_token_len num_batches_divided_by min_num_micro_batch",
            read=_split,
        )
    ],
    Seam.BUDGET: [Site(f"{PLANNER}:rearrange_micro_batches", takes="batch max_token_len", read=_budget)],
    Seam.PARTITION: [Site(f"{PLANNER}:get_seqlen_balanced_partitions", takes="seqlen_list", read=_partition)],
}
