"""Where verl's trainers compute old log-probs, and where those are read."""

import copy
import functools
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlpatch import seams
from rlpatch.core import Seam, Site, UpstreamCall
from rlpatch.job import Observed
from rlpatch.seams import Driver
from rlpatch.trainers import ray
from rlpatch.trainers.verl.job import ACTOR, MEGATRON, ROLLOUT, WORKERS, VerlJob, live_job
from rlpatch.trainers.verl.planning import TRAINERS, dp_size, steps_of
from rlpatch.trainers.verl.setup import NOTES

OLD, REFERENCE = "old_log_probs", "ref_log_prob"
SCORE, UPDATE = "_compute_old_log_prob", "_update_actor"
KNOWN_LOOPS = ("verl.", "recipe.dapo.", "dapo.", "abc", "builtins")


def _has_known_loop(trainer: Any) -> bool:
    """The async trainers put other weights in for the log-prob pass, by a method of their own."""
    kinds = type(trainer).__mro__
    return (
        all(kind.__module__.startswith(KNOWN_LOOPS) for kind in kinds)
        and sum(SCORE in vars(each) for each in kinds) < 2
    )


@dataclass
class _Batch:
    call: UpstreamCall
    trainer: Any

    @property
    def rows(self) -> Any:
        return self.call.argument("batch")

    @functools.cached_property
    def job(self) -> VerlJob:
        return live_job(
            self.trainer.config, Observed(dp=dp_size(self.trainer), has_known_loop=_has_known_loop(self.trainer))
        )

    @property
    def unit(self) -> int:
        job = self.job
        by_rows = 1
        if not job.get(f"{ROLLOUT}.log_prob_use_dynamic_bsz"):
            whole = job.get(f"{ROLLOUT}.log_prob_micro_batch_size")
            by_rows = whole or job.size(f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu")
        is_virtual = job.size(f"{MEGATRON}.virtual_pipeline_model_parallel_size", 1) > 1
        return int(job.dp * by_rows * (job.size(f"{MEGATRON}.pipeline_model_parallel_size") if is_virtual else 1))

    def ask_workers(self, question: Callable[..., Any]) -> list[Any]:
        return ray.ask(self.trainer.actor_rollout_wg._workers, question)

    def ask_all(self, question: Callable[..., Any]) -> list[Any]:
        groups = (self.trainer.actor_rollout_wg, getattr(self.trainer, "ref_policy_wg", None))
        return ray.ask([each for group in groups if group is not None for each in group._workers], question)

    @property
    def _scores_old(self) -> bool:
        """Where it may have been done with other weights, or not at all, the old log-probs are an input."""
        return self.job.has_known_loop and not self.job.get("algorithm.rollout_correction.bypass_mode")

    def steps(self) -> list[list[int]]:
        steps = steps_of(self.trainer.config, self.job.uses_engines, len(self.rows), self.job.dp)
        return [[row for share in step for row in share] for step in steps]


class _Tensors(_Batch):
    """A DataProto. Before 0.7 the calls are the worker group's own."""

    @property
    def lengths(self) -> list[int]:
        return list(self.rows.batch["attention_mask"].sum(-1).tolist())

    def _only(self, rows: list[int]) -> Any:
        some = self.rows.select_idxs(rows)
        some.meta_info = copy.deepcopy(self.rows.meta_info)
        some.meta_info["global_token_num"] = some.batch["attention_mask"].sum(-1).tolist()
        return some

    def score_only(self, rows: list[int]) -> object:
        import torch

        every, masks = self.rows, self.rows.batch["response_mask"]
        self.call.replace("batch", self._only(rows))
        result = self.call.proceed()
        scored = result[0] if isinstance(result, tuple) else result
        whole = scored.select_idxs([0] * len(every))
        whole.meta_info = scored.meta_info | {
            key: every.meta_info[key] for key in scored.meta_info.keys() & every.meta_info
        }
        # The trainer takes its mean over all rows, so the others get the sample's.
        sums, counts = (scored.batch["entropys"] * masks[rows]).sum(-1), masks[rows].sum(-1)
        by_row = self.job.get(f"{ACTOR}.loss_agg_mode") == "seq-mean-token-mean"
        mean = (sums / counts)[counts > 0].mean() if by_row else sums.sum() / counts.sum()
        for key, other in ((OLD, math.nan), ("entropys", float(mean))):
            whole.batch[key] = torch.full_like(whole.batch[key], other)
            whole.batch[key][rows] = scored.batch[key]
        return (whole, *result[1:]) if isinstance(result, tuple) else whole

    def liveness(self) -> tuple[list[bool], list[int]]:
        masks = self.rows.batch["response_mask"] != 0
        return (masks & (self.rows.batch["advantages"] != 0)).any(-1).tolist(), masks.sum(-1).tolist()

    def unscored(self) -> list[bool]:
        return list(self.rows.batch[OLD].isnan().any(-1).tolist())

    def _old_log_probs(self, rows: Any) -> Any:
        if hasattr(self.trainer, SCORE):
            return getattr(self.trainer, SCORE)(rows)[0].batch[OLD]
        return self.trainer.actor_rollout_wg.compute_log_prob(rows).batch[OLD]

    def score_now(self, rows: list[int]) -> None:
        self.rows.batch[OLD][rows] = self._old_log_probs(self._only(rows))

    def proceed(self, metrics: Mapping[str, float]) -> object:
        result = self.call.proceed()
        result.meta_info["metrics"].update({name: [value] for name, value in metrics.items()})
        return result

    def _score(self, rows: Any) -> None:
        trainer = self.trainer
        if self._scores_old:
            rows.batch[OLD] = self._old_log_probs(rows)
        if REFERENCE in rows.batch:
            group = trainer.actor_rollout_wg if trainer.ref_in_actor else trainer.ref_policy_wg
            score = getattr(trainer, "_compute_ref_log_prob", None) or group.compute_ref_log_prob
            rows.batch[REFERENCE] = score(rows).batch[REFERENCE]

    def train_on_copy(self, order: list[int] | None) -> None:
        rows = self._only(order or list(range(len(self.rows))))
        self._score(rows)
        (getattr(self.trainer, UPDATE, None) or self.trainer.actor_rollout_wg.update_actor)(rows)

    def score_again(self, order: list[int] | None) -> None:
        if order:
            self.rows.reorder(sys.modules["torch"].tensor(order))
        self._score(self.rows)


class _Keys(_Batch):
    """Keys into the TransferQueue."""

    @property
    def lengths(self) -> list[int]:
        return [tag["seq_len"] for tag in self.rows.tags]

    def _get(self, keys: list[str], field: str) -> list[Any]:
        found = sys.modules["transfer_queue"].kv_batch_get(keys, self.rows.partition_id, select_fields=[field])
        return list(found[field].unbind())

    def _only(self, rows: list[int]) -> Any:
        return self.rows.select_keys([self.rows.keys[row] for row in rows])

    def score_only(self, rows: list[int]) -> object:
        import torch
        from tensordict import TensorDict

        every, some = self.rows, self._only(rows)
        self.call.replace("batch", some)
        self.call.proceed()
        values = [torch.full(mask.shape, math.nan) for mask in self._get(every.keys, "response_mask")]
        for row, scored in zip(rows, self._get(some.keys, OLD), strict=True):
            values[row] = scored.float()
        fields = TensorDict({OLD: torch.nested.as_nested_tensor(values, layout=torch.jagged)}, batch_size=len(values))
        return sys.modules["transfer_queue"].kv_batch_put(every.keys, every.partition_id, fields=fields)

    def liveness(self) -> tuple[list[bool], list[int]]:
        masks, advantages = (self._get(self.rows.keys, field) for field in ("response_mask", "advantages"))
        is_live = [bool((each * mask).any()) for each, mask in zip(advantages, masks, strict=True)]
        return is_live, [int(mask.count_nonzero()) for mask in masks]

    def unscored(self) -> list[bool]:
        return [bool(each.isnan().any()) for each in self._get(self.rows.keys, OLD)]

    def score_now(self, rows: list[int]) -> None:
        getattr(self.trainer, SCORE)(self._only(rows), {})

    def proceed(self, metrics: Mapping[str, float]) -> object:
        self.call.argument("metrics").update(metrics)
        return self.call.proceed()

    def _score(self, rows: Any) -> Any:
        fields = rows.fields
        if self._scores_old:
            getattr(self.trainer, SCORE)(rows, {})
        if self.trainer.use_reference_policy:
            self.trainer._compute_ref_log_prob(rows, {})
        rows.fields = fields
        return rows

    def train_on_copy(self, order: list[int] | None) -> None:
        """The queue has one copy of each row, so its log-probs are put back afterwards."""
        queue, where = sys.modules["transfer_queue"], (self.rows.keys, self.rows.partition_id)
        kept = queue.kv_batch_get(*where, select_fields=[OLD, *[REFERENCE] * self.trainer.use_reference_policy])
        try:
            getattr(self.trainer, UPDATE)(self._score(self._only(order or list(range(len(self.rows))))), {})
        finally:
            queue.kv_batch_put(*where, fields=kept)

    def score_again(self, order: list[int] | None) -> None:
        if order:
            self.rows.reorder(order)
        self._score(self._only(list(range(len(self.rows)))))


def _batch(call: UpstreamCall) -> _Tensors | _Keys:
    return (_Keys if hasattr(call.argument("batch"), "tags") else _Tensors)(call, call.args[0])


def _driver(call: UpstreamCall) -> Driver:
    trainer = call.args[0]

    def drop_reference() -> None:
        trainer.use_reference_policy = live_job(trainer.config, Observed()).uses_reference

    def wrap_late(wrap: Callable[[Seam[Any], Site[Any], Callable[..., Any]], Callable[..., Any]]) -> None:
        group = trainer.actor_rollout_wg
        late: dict[Seam[Any], str] = {seams.OLD_LOG_PROBS: "compute_log_prob"}
        for seam, name in {**late, seams.UPDATE_POLICY: "update_actor", seams.TRIAL: "update_actor"}.items():
            if not hasattr(trainer, SCORE):
                site = Site(f"verl.single_controller:WorkerGroup.{name}", read=lambda inner: _Tensors(inner, trainer))
                setattr(group, name, wrap(seam, site, getattr(group, name)))

    return Driver(trainer.config[WORKERS].get(NOTES) or {}, drop_reference, wrap_late)


def _on_scored_rows(name: str, call: UpstreamCall) -> Callable[[], object]:
    """Rollout correction changes no batch here, since its switches keep every row's old log-probs."""

    def run() -> object:
        every = call.argument(name)
        is_scored = ~every.batch[OLD].isnan().any(-1)
        if is_scored.all() or not is_scored.any():
            return call.proceed()
        call.replace(name, every.select_idxs(is_scored))
        result = call.proceed()
        return (every, *result[1:]) if isinstance(result, tuple) else result

    return run


def _policy_loss(call: UpstreamCall) -> Callable[[Callable[..., Any]], object]:
    def run(complete: Callable[..., Any]) -> object:
        own = call.proceed()

        @functools.wraps(own)
        def loss(*args: Any, **kwargs: Any) -> Any:
            if {"old_log_prob", "log_prob", "advantages", "response_mask"} <= kwargs.keys():
                old, new = kwargs["old_log_prob"], kwargs["log_prob"]
                kwargs["old_log_prob"] = complete(old, new, lambda: kwargs["advantages"] * kwargs["response_mask"] != 0)
            return own(*args, **kwargs)

        return loss

    return run


def _in_trainers(method: str) -> list[Site[Any]]:
    return [Site(f"{name}.{method}", releases or ">=0.7", "batch", _batch) for name, releases in TRAINERS]


OLD_LOG_PROB_SITES = {
    **seams.BEGIN_BATCH.at(*(Site(f"{name}._balance_batch", releases, read=_driver) for name, releases in TRAINERS)),
    **seams.OLD_LOG_PROBS.at(*_in_trainers(SCORE)),
    **seams.UPDATE_POLICY.at(*_in_trainers(UPDATE)),
    **seams.TRIAL.at(*_in_trainers(UPDATE)),
    **seams.MISMATCH.at(
        *(
            Site(target, releases, name, functools.partial(_on_scored_rows, name))
            for target, releases, name in (
                ("verl.utils.debug.metrics:calculate_debug_metrics", ">=0.6", "data"),
                (
                    "verl.trainer.ppo.rollout_corr_helper:compute_rollout_correction_and_add_to_batch",
                    ">=0.6.1",
                    "batch",
                ),
            )
        )
    ),
    **seams.POLICY_LOSS.at(Site("verl.trainer.ppo.core_algos:get_policy_loss_fn", read=_policy_loss)),
}
