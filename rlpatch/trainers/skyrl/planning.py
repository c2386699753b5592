"""Where SkyRL deals a batch to ranks and splits it into micro-batches."""

import functools
from collections.abc import Callable
from typing import Any

from rlpatch import seams
from rlpatch.core import Site, UpstreamCall
from rlpatch.core.errors import UnsupportedError
from rlpatch.job import Observed
from rlpatch.seams import Budget, Deal, DealtBatch, Plan, Split, Steps
from rlpatch.trainers.megatron import sites as megatron
from rlpatch.trainers.skyrl.job import SkyrlJob, live_job

TRAINER = "skyrl.train.trainer:RayPPOTrainer"
ITERATOR = "skyrl.backends.skyrl_train.workers.worker_utils:TokenBasedBatchIterator"


def _steps(boundaries: list[tuple[int, int]], dp: int) -> Steps:
    """Contiguous shares. A mini-batch that does not divide is padded at its end, so its last ranks get fewer."""
    steps = []
    for start, end in boundaries:
        size = -(-(end - start) // dp)
        steps.append([list(range(start + rank * size, min(start + (rank + 1) * size, end))) for rank in range(dp)])
    return steps


def rows_of(batch: Any, order: list[int]) -> Any:
    import torch

    rows = torch.tensor(order)
    moved = type(batch)({key: None if value is None else value[rows] for key, value in batch.items()})
    moved.metadata = batch.metadata
    return moved


def dp_size(trainer: Any, model: str) -> int:
    return int(trainer.dispatch._actor_groups[model].actor_infos[0].rank.dp_size)


def _job(trainer: Any, model: str, boundaries: list[tuple[int, int]], training: bool) -> SkyrlJob:
    config, dp = trainer.cfg.trainer, dp_size(trainer, model)
    even = all(-(-(end - start) // dp) % config.micro_train_batch_size_per_gpu == 0 for start, end in boundaries)
    job = live_job(trainer.cfg, Observed(dp=dp, training=training, even_micro_batches=even))
    job.role = "policy" if training else model
    return job


def _deal_for_training(call: UpstreamCall) -> Deal:
    """After the advantages are scaled, since some reductions go by a row's position."""
    trainer, boundaries = call.args[0], call.argument("mini_batch_boundaries")

    def batch() -> DealtBatch:
        data = call.proceed()
        steps = _steps(boundaries, dp_size(trainer, "policy"))
        return DealtBatch(data["attention_mask"].sum(-1).tolist(), steps, functools.partial(rows_of, data))

    return Deal(_job(trainer, "policy", boundaries, True), True, 0, batch, trainer.all_metrics.update)


def _deal_for_log_probs(call: UpstreamCall) -> Deal | None:
    trainer, model, data = call.args[0], call.argument("model"), call.argument("data_fwd_pass")
    config, boundaries = trainer.cfg.trainer, call.argument("mini_batch_boundaries")
    if model == "critic":
        return None
    # With this setting, SkyRL wants these rows grouped exactly as in training, so that the first ratio is exactly 1.
    paired = bool(config.recompute_old_logprobs_per_minibatch and boundaries)
    dp, boundaries = dp_size(trainer, model), boundaries if paired else [(0, len(data))]
    if any((end - start) % dp for start, end in boundaries[:-1]):
        return None  # padding rows would come back among the results

    def reorder(order: list[int]) -> object:
        import torch

        call.replace("data_fwd_pass", rows_of(data, order))
        results = call.proceed()
        try:
            return torch.cat([results[torch.tensor(order).argsort()], results[len(order) :]])
        except Exception as error:  # carrying on would train on other rows' log-probs
            raise UnsupportedError(f"cannot put log-probs back in order ({error}). Set balance=False.") from error

    batch = DealtBatch(data["attention_mask"].sum(-1).tolist(), _steps(boundaries, dp), reorder)
    return Deal(_job(trainer, model, boundaries, paired), False, 0, lambda: batch, trainer.all_metrics.update)


def _split(call: UpstreamCall) -> Split:
    iterator, multiple = call.args[0], megatron.virtual_pipeline_multiple()
    lengths = iterator._token_counts

    def run(count: int, plan_for: Callable[[int], Plan]) -> object:
        iterator._microbatches = plan_for(min(count, len(lengths)))  # SkyRL makes up the rest with dummies
        return max(call.proceed(), count)

    return Split(lengths, iterator._max_tokens_per_microbatch, multiple, len(lengths), run)


def _budget(call: UpstreamCall) -> Budget:
    iterator, lengths = call.args[0], call.argument("data")["attention_mask"].sum(-1).tolist()

    def run(tokens: int) -> object:
        call.replace("max_tokens_per_microbatch", tokens)
        return call.proceed()

    return Budget(
        call.argument("max_tokens_per_microbatch"), max(lengths), run, lengths, lambda: iterator._microbatches
    )


PLANNING_SITES = {
    **seams.DEAL.at(
        Site(f"{TRAINER}._normalize_advantages", takes="data mini_batch_boundaries", read=_deal_for_training),
        Site(
            f"{TRAINER}._execute_forward_pass",
            takes="model data_fwd_pass mini_batch_boundaries",
            read=_deal_for_log_probs,
        ),
    ),
    **seams.SPLIT.at(Site(f"{ITERATOR}._sync_num_microbatches", read=_split)),
    **seams.BUDGET.at(Site(f"{ITERATOR}.__init__", takes="data max_tokens_per_microbatch", read=_budget)),
}
