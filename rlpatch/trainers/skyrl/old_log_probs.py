"""Where SkyRL's trainer computes old log-probs, and what reads them before the update."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlpatch import seams
from rlpatch.batching.interfaces import LOG_PROBS
from rlpatch.batching.old_log_probs import placeholders
from rlpatch.core import Site, UpstreamCall, origins
from rlpatch.job import Observed
from rlpatch.seams import LeftOut
from rlpatch.trainers import known_code, ray
from rlpatch.trainers.skyrl.job import SkyrlJob, live_job

if TYPE_CHECKING:
    from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
    from torch import Tensor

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
    """A call of `_execute_forward_pass` for the policy. It implements `rlpatch.seams.Batch`."""

    call: UpstreamCall

    def __post_init__(self) -> None:
        self.trainer, self.data = self.call.args[0], self.call.argument("data_fwd_pass")

    @functools.cached_property
    def job(self) -> SkyrlJob:
        """Return the job, with the DP size that the policy's workers have."""
        dp = self.trainer.dispatch._actor_groups["policy"].actor_infos[0].rank.dp_size
        return live_job(self.trainer.cfg, Observed(dp=int(dp)))

    @property
    def lengths(self) -> list[int]:
        """Return each sample's number of attended tokens."""
        return list(self.data["attention_mask"].sum(-1).tolist())

    @property
    def unit(self) -> int:
        """Return the number of samples that gives every DP rank whole forward micro-batches."""
        return self.job.dp * (1 if self.job.by_tokens else self.job.size("trainer.micro_forward_batch_size_per_gpu"))

    def ask_workers(self, question: Callable[..., Any]) -> list[Any]:
        """Call `question` in each policy worker."""
        return ray.ask(self.trainer.dispatch._actor_groups["policy"]._actor_handlers, question)

    def optimizer_steps(self) -> list[list[int]]:
        """Return the samples between each pair of mini-batch boundaries."""
        return [list(range(start, end)) for start, end in self.call.argument("mini_batch_boundaries") or ()]

    def unknown_reader(self) -> str | None:
        """Return the training loop, or a method that it gives the batch to, if that is not a known release's."""
        caller, loop = itertools.islice(known_code.caller_of_trainer(), 2)
        if not known_code.is_known(caller.f_code):
            return origins.name_of(caller)
        if not known_code.is_known_loop(loop):
            return origins.name_of(loop)
        return known_code.unknown_among(getattr(self.trainer, name) for name in METHODS)

    def leave_out(self, samples: list[int]) -> LeftOut:
        """Send the workers only the other samples, and return a whole batch's log-probs with placeholders."""
        import torch

        batch = next(known_code.caller_of_trainer()).f_locals["training_input"]
        others, in_response = sorted(set(range(len(self.data))) - set(samples)), batch["response_mask"].cumsum(-1) > 0
        old = torch.zeros(in_response.shape)
        old[samples] = placeholders(samples)[:, None].where(in_response[samples], 0)
        if others:
            self.call.replace("data_fwd_pass", _only(self.data, others))
            self.call.replace("mini_batch_boundaries", None)
            old[others] = self.call.proceed()[: len(others)].to(old)
        if getattr(getattr(self.trainer, "_callback_handler", None), "callbacks", None):  # they are given the batch
            batch.metadata[WHOLE_WINDOW] = True
        rollouts, is_counted = batch.get("rollout_logprobs"), batch["loss_mask"] > 0

        def complete(by_sample: Mapping[int, Mapping[str, Tensor]], extra: Mapping[str, float]) -> None:
            for sample, values in by_sample.items():
                if LOG_PROBS in values:
                    old[sample, old.shape[1] - len(values[LOG_PROBS]) :] = values[LOG_PROBS]
            batch.metadata.pop(WHOLE_WINDOW, None)
            metrics = self.trainer.all_metrics
            if rollouts is not None and f"{MISMATCH}mean" in metrics:
                gaps = (rollouts - old)[is_counted & ~old.isnan()].abs()  # some are NaN with `skip.sample` below 1
                if len(gaps):
                    for name in ("max", "min", "mean", "std"):
                        metrics[MISMATCH + name] = getattr(gaps, name)().item()
            metrics.update(extra)

        return LeftOut(old, complete, lambda: None)


def _only(batch: TrainingInputBatch, samples: list[int]) -> TrainingInputBatch:
    import torch

    index = torch.tensor(samples)
    subset = type(batch)({key: None if value is None else value[index] for key, value in batch.items()})
    subset.metadata = batch.metadata
    return subset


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
