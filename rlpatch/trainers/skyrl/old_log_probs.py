"""Where SkyRL's trainer computes old log-probs, and where those are read."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlpatch import seams
from rlpatch.core import Site, UpstreamCall
from rlpatch.core.bindings import swapped
from rlpatch.job import Observed
from rlpatch.trainers import ray
from rlpatch.trainers.skyrl.job import SkyrlJob, live_job
from rlpatch.trainers.skyrl.micro_batches import WRAPPER
from rlpatch.trainers.skyrl.planning import TRAINER, dp_size, rows_of

OLD, REFERENCE, FORWARD_KEYS = "action_log_probs", "base_action_log_probs", "rlpatch_forward_keys"
MISMATCH = "policy/rollout_train_logprobs_abs_diff_"
# The methods between the log-prob pass and the update. SkyRL's examples often have a trainer that replaces others.
BETWEEN = (
    *("train", "fwd_logprobs_values_reward", "compute_advantages_and_returns"),
    *("train_critic_and_policy", "_execute_training_step", "_execute_forward_pass", "_normalize_advantages"),
)


@dataclass
class _Batch:
    call: UpstreamCall
    rows: Any

    @property
    def trainer(self) -> Any:
        return self.call.args[0]

    @functools.cached_property
    def job(self) -> SkyrlJob:
        is_known = all(getattr(type(self.trainer), name).__module__.startswith("skyrl.") for name in BETWEEN)
        return live_job(self.trainer.cfg, Observed(dp=dp_size(self.trainer, "policy"), has_known_loop=is_known))

    @property
    def lengths(self) -> list[int]:
        return list(self.rows["attention_mask"].sum(-1).tolist())

    @property
    def unit(self) -> int:
        return self.job.dp * (1 if self.job.by_tokens else self.job.size("trainer.micro_forward_batch_size_per_gpu"))

    def ask_workers(self, question: Callable[..., Any]) -> list[Any]:
        return ray.ask(self.trainer.dispatch._actor_groups["policy"]._actor_handlers, question)

    def ask_all(self, question: Callable[..., Any]) -> list[Any]:
        groups = filter(None, map(self.trainer.dispatch._actor_groups.get, ("policy", "ref")))
        return ray.ask([each for group in groups for each in group._actor_handlers], question)

    def score_only(self, rows: list[int]) -> object:
        vars(self.trainer)[FORWARD_KEYS] = list(self.rows.keys()), list(self.rows.metadata)
        self.call.replace("data_fwd_pass", rows_of(self.rows, rows))
        self.call.replace("mini_batch_boundaries", None)
        scored = self.call.proceed()
        whole = scored.new_full((len(self.rows), *scored.shape[1:]), math.nan)
        whole[rows] = scored[: len(rows)]
        return whole

    def steps(self) -> list[list[int]]:
        steps = [list(range(start, end)) for start, end in self.call.argument("mini_batch_boundaries")]
        return steps * int(self.trainer.cfg.trainer.update_epochs_per_batch)

    def liveness(self) -> tuple[list[bool], list[int]]:
        masks = self.rows["loss_mask"] != 0
        return (masks & (self.rows["advantages"] != 0)).any(-1).tolist(), masks.sum(-1).tolist()

    def unscored(self) -> list[bool]:
        return list(self.rows[OLD].isnan().any(-1).tolist())

    def score_now(self, rows: list[int]) -> None:
        some = rows_of(self.rows.select(*vars(self.trainer)[FORWARD_KEYS]), rows)
        self.rows[OLD][rows] = self.trainer._execute_forward_pass("policy", some, "logprobs", None)[: len(rows)]

    def proceed(self, metrics: Mapping[str, float]) -> object:
        self.trainer.all_metrics.update(metrics)
        return self.rows

    def _score(self, rows: Any) -> Any:
        """Only a reference model's log-probs are replaced: without one, the batch may still have some."""
        kept = rows.get(REFERENCE)
        if self.job.observed.has_known_loop:
            self.trainer.fwd_logprobs_values_reward(rows)
            rows[REFERENCE] = kept if rows.get(REFERENCE) is None else rows[REFERENCE]
        return rows

    def train_on_copy(self, order: list[int] | None) -> None:
        """SkyRL deals the rows inside this call, so there is no order to undo."""
        with swapped(self.trainer, "all_metrics", {}):
            self.trainer._execute_training_step("policy", self._score(rows_of(self.rows, list(range(len(self.rows))))))

    def score_again(self, order: list[int] | None) -> None:
        self._score(self.rows)


def _to_score(call: UpstreamCall) -> _Batch | None:
    return _Batch(call, call.argument("data_fwd_pass")) if call.argument("model") == "policy" else None


def _to_train(call: UpstreamCall) -> _Batch:
    """After the advantages are normalised, which can bring a dead row to life."""
    return _Batch(call, call.proceed())


def _to_try(call: UpstreamCall) -> _Batch | None:
    return _Batch(call, call.argument("data")) if call.argument("model") == "policy" else None


def _on_scored_rows(call: UpstreamCall) -> Callable[[], object]:
    def run() -> object:
        batch, metrics = call.proceed(), call.args[0].all_metrics
        if math.isnan(metrics.get(f"{MISMATCH}mean", 0)):
            gaps = (batch["rollout_logprobs"] - batch[OLD])[(batch["loss_mask"] > 0) & ~batch[OLD].isnan()].abs()
            for name in ("max", "min", "mean", "std"):
                del metrics[MISMATCH + name]
                if len(gaps):
                    metrics[MISMATCH + name] = getattr(gaps, name)().item()
        return batch

    return run


def _policy_loss(call: UpstreamCall) -> Callable[[Callable[..., Any]], object]:
    def run(complete: Callable[..., Any]) -> object:
        own = call.args[0].policy_loss_fn

        def loss(new: Any, old: Any, advantages: Any, **kwargs: Any) -> Any:
            return own(new, complete(old, new, lambda: advantages * kwargs["loss_mask"] != 0), advantages, **kwargs)

        with swapped(call.args[0], "policy_loss_fn", loss):
            return call.proceed()

    return run


OLD_LOG_PROB_SITES = {
    **seams.OLD_LOG_PROBS.at(
        Site(f"{TRAINER}._execute_forward_pass", takes="model data_fwd_pass key mini_batch_boundaries", read=_to_score)
    ),
    **seams.UPDATE_POLICY.at(
        Site(f"{TRAINER}._normalize_advantages", takes="data mini_batch_boundaries", read=_to_train)
    ),
    **seams.TRIAL.at(Site(f"{TRAINER}._execute_training_step", takes="model data", read=_to_try)),
    **seams.MISMATCH.at(Site(f"{TRAINER}.fwd_logprobs_values_reward", read=_on_scored_rows)),
    **seams.POLICY_LOSS.at(Site(f"{WRAPPER}:MegatronModelWrapper.forward_backward_mini_batch", read=_policy_loss)),
}
