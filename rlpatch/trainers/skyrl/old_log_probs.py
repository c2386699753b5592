"""Where SkyRL's trainer computes old log-probs, and what reads them before the update."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlpatch import seams
from rlpatch.batching.interfaces import LOG_PROBS
from rlpatch.batching.old_log_probs import placeholders
from rlpatch.core import Site, UpstreamCall, origins
from rlpatch.job import Observed
from rlpatch.seams import LeftOut
from rlpatch.trainers import known_code, ray
from rlpatch.trainers.skyrl.job import SkyrlJob, live_job

TRAINER = "skyrl.train.trainer:RayPPOTrainer"
MISMATCH = "policy/rollout_train_logprobs_abs_diff_"
WHOLE_WINDOW = "rlpatch_whole_window"  # a key in the batch's metadata: see `Dicts.reads_whole_window`
# All that the training loop gives the batch to between the two calls.
METHODS = (
    *("fwd_logprobs_values_reward", "_execute_forward_pass", "compute_advantages_and_returns"),
    *("train_critic_and_policy", "_execute_training_step", "_normalize_advantages"),
)


@dataclass
class _Batch:
    """See `rlpatch.seams.Batch`."""

    call: UpstreamCall

    def __post_init__(self) -> None:
        self.trainer, self.rows = self.call.args[0], self.call.argument("data_fwd_pass")

    @functools.cached_property
    def job(self) -> SkyrlJob:
        dp = self.trainer.dispatch._actor_groups["policy"].actor_infos[0].rank.dp_size
        return live_job(self.trainer.cfg, Observed(dp=int(dp)))

    @property
    def lengths(self) -> list[int]:
        return list(self.rows["attention_mask"].sum(-1).tolist())

    @property
    def unit(self) -> int:
        return self.job.dp * (1 if self.job.by_tokens else self.job.size("trainer.micro_forward_batch_size_per_gpu"))

    def ask_workers(self, question: Callable[..., Any]) -> list[Any]:
        return ray.ask(self.trainer.dispatch._actor_groups["policy"]._actor_handlers, question)

    def optimizer_steps(self) -> list[list[int]]:
        return [list(range(start, end)) for start, end in self.call.argument("mini_batch_boundaries") or ()]

    def unknown_reader(self) -> str | None:
        caller, loop = itertools.islice(known_code.caller_of_trainer(), 2)
        if not known_code.is_known(caller.f_code):
            return origins.name_of(caller)
        if not known_code.is_known_loop(loop):
            return origins.name_of(loop)
        return known_code.unknown_among(getattr(self.trainer, name) for name in METHODS)

    def leave_out(self, rows: list[int]) -> LeftOut:
        import torch

        batch = next(known_code.caller_of_trainer()).f_locals["training_input"]
        others, in_response = sorted(set(range(len(self.rows))) - set(rows)), batch["response_mask"].cumsum(-1) > 0
        old = torch.zeros(in_response.shape)
        old[rows] = placeholders(rows)[:, None].where(in_response[rows], 0)
        if others:
            self.call.replace("data_fwd_pass", _only(self.rows, others))
            self.call.replace("mini_batch_boundaries", None)
            old[others] = self.call.proceed()[: len(others)].to(old)
        if getattr(getattr(self.trainer, "_callback_handler", None), "callbacks", None):  # they are given the batch
            batch.metadata[WHOLE_WINDOW] = True
        rollouts, is_counted = batch.get("rollout_logprobs"), batch["loss_mask"] > 0

        def complete(by_row: Mapping[int, Mapping[str, Any]], extra: Mapping[str, float]) -> None:
            for row, values in by_row.items():
                if LOG_PROBS in values:
                    old[row, old.shape[1] - len(values[LOG_PROBS]) :] = values[LOG_PROBS]
            batch.metadata.pop(WHOLE_WINDOW, None)
            metrics = self.trainer.all_metrics
            if rollouts is not None and f"{MISMATCH}mean" in metrics:
                gaps = (rollouts - old)[is_counted & ~old.isnan()].abs()  # some are NaN with `skip.sample` below 1
                for name in ("max", "min", "mean", "std") if len(gaps) else ():
                    metrics[MISMATCH + name] = getattr(gaps, name)().item()
            metrics.update(extra)

        return LeftOut(old, complete, lambda: None)


def _only(batch: Any, rows: list[int]) -> Any:
    import torch

    index = torch.tensor(rows)
    some = type(batch)({key: None if value is None else value[index] for key, value in batch.items()})
    some.metadata = batch.metadata
    return some


def _of_policy(call: UpstreamCall) -> _Batch | None:
    return _Batch(call) if call.argument("model") == "policy" else None


OLD_LOG_PROB_SITES = {
    **seams.OLD_LOG_PROBS.at(
        Site(f"{TRAINER}._execute_forward_pass", takes="model data_fwd_pass key mini_batch_boundaries", read=_of_policy)
    ),
    **seams.UPDATE_POLICY.at(
        Site(f"{TRAINER}._execute_training_step", takes="model", read=lambda call: call.argument("model") == "policy")
    ),
}
