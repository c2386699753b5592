"""Where SkyRL deals a batch to ranks and splits it into micro-batches."""

import functools
from collections.abc import Callable
from typing import Any

from rlpatch.core import Call, Seam, Site
from rlpatch.core.errors import UnsupportedError
from rlpatch.core.seams import Batch, Budget, Deal, Plan, Split, Steps
from rlpatch.trainers import megatron, model_config

TRAINER = "skyrl.train.trainer:RayPPOTrainer"
ITERATOR = "skyrl.backends.skyrl_train.workers.worker_utils:TokenBasedBatchIterator"
# Each sums over tokens, with advantages that the driver has already scaled.
PLAIN_LOSSES = (
    "regular",
    "dual_clip",
    "sapo",
    "gspo",
    "cispo",
    "rollout_is",
    "dppo",
    "importance_sampling",
    "reinforce",
)


def loss_grouping(trainer_config: Any, even_micro_batches: bool) -> str | None:
    algorithm = trainer_config.algorithm
    if algorithm.policy_loss_type not in PLAIN_LOSSES:
        return f"the {algorithm.policy_loss_type} policy loss is not known to be independent of the micro-batch"
    if algorithm.use_entropy_loss:
        return "SkyRL's entropy loss is a mean over each micro-batch's tokens"
    if algorithm.use_kl_loss and not even_micro_batches:
        return "SkyRL's KL loss is a mean over each micro-batch's rows, and their number varies"
    return None


def _model_grouping(config: Any, model: str, training: bool) -> str | None:
    role = getattr(config, model)
    if config.strategy != "megatron":
        return "only SkyRL's Megatron backend is known to be independent of the grouping"
    settings = {**vars(role.megatron_config), **role.megatron_config.transformer_config_kwargs}
    hugging_face = model_config.read(config.policy.model.path)
    settings["mtp_num_layers"] = getattr(getattr(config, "mtp", None), "enabled", False)
    return megatron.model_grouping(settings, model_config.has_experts(hugging_face) or not hugging_face, training)


def _steps(boundaries: list[tuple[int, int]], dp: int) -> Steps:
    """Contiguous shares. A mini-batch that does not divide is padded at its end, so its last ranks get fewer."""
    steps = []
    for start, end in boundaries:
        size = -(-(end - start) // dp)
        steps.append([list(range(start + rank * size, min(start + (rank + 1) * size, end))) for rank in range(dp)])
    return steps


def _reordered(batch: Any, order: list[int]) -> Any:
    import torch

    rows = torch.tensor(order)
    moved = type(batch)({key: None if value is None else value[rows] for key, value in batch.items()})
    moved.metadata = batch.metadata
    return moved


def _dp_size(trainer: Any, model: str) -> int:
    return int(trainer.dispatch._actor_groups[model].actor_infos[0].rank.dp_size)


def _training_grouping(trainer: Any, boundaries: list[tuple[int, int]]) -> str | None:
    config, dp = trainer.cfg.trainer, _dp_size(trainer, "policy")
    divides = all(-(-(end - start) // dp) % config.micro_train_batch_size_per_gpu == 0 for start, end in boundaries)
    even = divides and config.max_tokens_per_microbatch <= 0
    return _model_grouping(config, "policy", training=True) or loss_grouping(config, even)


def _deal_for_training(call: Call) -> Deal:
    """After the advantages are scaled, since some reductions go by a row's position."""
    trainer, boundaries = call.args[0], call.argument("mini_batch_boundaries")

    def batch() -> Batch:
        data = call.proceed()
        steps = _steps(boundaries, _dp_size(trainer, "policy"))
        return Batch(data["attention_mask"].sum(-1).tolist(), steps, functools.partial(_reordered, data), lambda: data)

    hugging_face = model_config.read(trainer.cfg.trainer.policy.model.path)
    return Deal(True, _training_grouping(trainer, boundaries), None, 0, hugging_face, batch, trainer.all_metrics.update)


def _deal_for_log_probs(call: Call) -> Deal | None:
    trainer, model, data = call.args[0], call.argument("model"), call.argument("data_fwd_pass")
    config, boundaries = trainer.cfg.trainer, call.argument("mini_batch_boundaries")
    if model == "critic":
        return None
    dp, grouping = _dp_size(trainer, model), _model_grouping(config, model, training=False)
    if config.recompute_old_logprobs_per_minibatch and boundaries:
        # SkyRL wants these rows grouped exactly as in training, so that the first ratio is exactly 1.
        grouping = _training_grouping(trainer, boundaries)
    else:
        boundaries = [(0, len(data))]
    if any((end - start) % dp for start, end in boundaries[:-1]):
        return None  # padding rows would come back among the results

    def reorder(order: list[int]) -> object:
        import torch

        call.replace("data_fwd_pass", _reordered(data, order))
        results = call.proceed()
        try:
            return torch.cat([results[torch.tensor(order).argsort()], results[len(order) :]])
        except Exception as error:  # carrying on would train on other rows' log-probs
            raise UnsupportedError(f"cannot put log-probs back in order ({error}). Set balance=False.") from error

    batch = Batch(data["attention_mask"].sum(-1).tolist(), _steps(boundaries, dp), reorder, call.proceed)
    return Deal(False, grouping, None, 0, model_config.read(config.policy.model.path), lambda: batch, lambda _: None)


def _split(call: Call) -> Split:
    iterator, multiple = call.args[0], megatron.virtual_pipeline_multiple()
    lengths = iterator._token_counts

    def run(count: int, plan_for: Callable[[int], Plan]) -> object:
        iterator._microbatches = plan_for(min(count, len(lengths)))  # SkyRL makes up the rest with dummies
        return max(call.proceed(), count)

    return Split(lengths, iterator._max_tokens_per_microbatch, multiple, len(lengths), run)


def _budget(call: Call) -> Budget:
    iterator, lengths = call.args[0], call.argument("data")["attention_mask"].sum(-1).tolist()

    def run(tokens: int) -> object:
        call.replace("max_tokens_per_microbatch", tokens)
        return call.proceed()

    return Budget(
        call.argument("max_tokens_per_microbatch"), max(lengths), run, lengths, lambda: iterator._microbatches
    )


PLANNING_SITES = {
    Seam.DEAL: [
        Site(f"{TRAINER}._normalize_advantages", takes="data mini_batch_boundaries", read=_deal_for_training),
        Site(
            f"{TRAINER}._execute_forward_pass",
            takes="model data_fwd_pass mini_batch_boundaries",
            read=_deal_for_log_probs,
        ),
    ],
    Seam.SPLIT: [Site(f"{ITERATOR}._sync_num_microbatches", read=_split)],
    Seam.BUDGET: [Site(f"{ITERATOR}.__init__", takes="data max_tokens_per_microbatch", read=_budget)],
}
