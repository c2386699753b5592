"""Where verl's trainers compute old log-probs, and what reads them before the update.

In a known release that is only the code for three sets of metrics. Their calls are put off until the update has given
the real values.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from rlpatch import seams
from rlpatch.batching.interfaces import ENTROPY, LOG_PROBS
from rlpatch.batching.old_log_probs import placeholders
from rlpatch.core import Seam, Site, UpstreamCall, origins
from rlpatch.core.bindings import swapped
from rlpatch.job import Observed
from rlpatch.seams import Driver, LeftOut, LogProbRequest
from rlpatch.trainers import known_code, ray
from rlpatch.trainers.results import rows_of
from rlpatch.trainers.verl.job import MEGATRON, ROLLOUT, WORKERS, VerlJob, live_job
from rlpatch.trainers.verl.passes import PROMPT_READER
from rlpatch.trainers.verl.presplit import TRAINERS, dp_size, steps_of
from rlpatch.trainers.verl.setup import NOTES

if TYPE_CHECKING:
    from torch import Tensor
    from verl import DataProto
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer

OLD = "old_log_probs"
COMPUTE_OLD, COMPUTE_REF, UPDATE = "_compute_old_log_prob", "_compute_ref_log_prob", "_update_actor"
DEBUG, CORRECTION = "calculate_debug_metrics", "compute_rollout_correction_and_add_to_batch"
HOMES = {DEBUG: "verl.utils.debug.metrics", CORRECTION: "verl.trainer.ppo.rollout_corr_helper"}
# All that a training loop gives the batch to between the two calls, unless `old_log_probs_blocker` objects.
METHODS = (COMPUTE_OLD, COMPUTE_REF, "_compute_advantage", UPDATE)
FUNCTIONS = ("compute_advantage", "compute_advantage_for_multi_trajectories", CORRECTION)
BySample = Mapping[int, Mapping[str, "Tensor"]]


@dataclass
class _PostponedMetrics:
    """Replaces the functions that turn old log-probs into metrics, and calls them once the values are known."""

    namespaces: list[dict[str, Any]]
    calls: list[Callable[[Tensor, Tensor], Mapping[str, float]]] = field(default_factory=list)
    swaps: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def begin(self) -> None:
        """Replace those functions in every namespace, until `swaps` is closed."""
        replacements: dict[str, Callable[..., Any]] = {
            "agg_loss": self._entropy,
            DEBUG: self._mismatch,
            CORRECTION: self._mismatch,
        }
        for namespace in self.namespaces:
            for name in replacements.keys() & namespace.keys():
                self.swaps.callback(namespace.__setitem__, name, namespace[name])
                namespace[name] = functools.partial(replacements[name], name, namespace[name])

    def _entropy(self, _: str, reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args or not kwargs["loss_mat"].isnan().any():
            return reduce(*args, **kwargs)
        kwargs["loss_mask"] = kwargs["loss_mask"].clone()
        self.calls.append(lambda _, entropy: {"actor/entropy": reduce(**kwargs | {"loss_mat": entropy}).item()})
        return kwargs["loss_mat"].new_tensor(math.nan)

    def _mismatch(self, name: str, measure: Callable[..., Any], data: DataProto, *args: Any, **kwargs: Any) -> Any:
        kept = type(data)(data.batch.copy(), dict(data.non_tensor_batch), dict(data.meta_info))

        def later(old: Tensor, _: Tensor) -> Mapping[str, float]:
            kept.batch[OLD], is_real = old, ~old.isnan().any(-1)
            measured = kept if is_real.all() else kept.select_idxs(is_real)  # as with `skip.sample` below 1
            if not (is_real.all() or measured.batch["response_mask"].any()):
                return {}
            result = measure(measured, *args, **kwargs)
            return dict(result[1] if name == CORRECTION else result)

        self.calls.append(later)
        return (data, {}) if name == CORRECTION else {}

    def compute(self, old: Tensor, entropy: Tensor) -> dict[str, float]:
        """Return the metrics, from the whole batch's padded log-probs and entropy."""
        self.swaps.close()
        return {name: value for call in self.calls for name, value in call(old, entropy).items()}


@dataclass
class _Batch:
    """The part of `rlpatch.seams.Batch` that verl's two batch formats share."""

    call: UpstreamCall
    trainer: RayPPOTrainer

    def __post_init__(self) -> None:
        self.data = self.call.argument("batch")

    @functools.cached_property
    def job(self) -> VerlJob:
        """Return the job, with the DP size that the trainer's workers have."""
        observed = Observed(dp=dp_size(self.trainer), has_critic=getattr(self.trainer, "use_critic", False))
        return live_job(self.trainer.config, observed)

    @property
    def unit(self) -> int:
        """Return the number of samples that gives every DP rank whole log-prob micro-batches."""
        job, micro_batch_size = self.job, 1
        if not job.get(f"{ROLLOUT}.log_prob_use_dynamic_bsz"):
            whole = job.get(f"{ROLLOUT}.log_prob_micro_batch_size")
            micro_batch_size = whole or job.size(f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu")
        is_virtual = job.size(f"{MEGATRON}.virtual_pipeline_model_parallel_size", 1) > 1
        return int(
            job.dp * micro_batch_size * (job.size(f"{MEGATRON}.pipeline_model_parallel_size") if is_virtual else 1)
        )

    def ask_workers(self, question: Callable[..., Any]) -> list[Any]:
        """Call `question` once in each actor and reference worker."""
        groups = (self.trainer.actor_rollout_wg, getattr(self.trainer, "ref_policy_wg", None))
        workers = {id(worker): worker for group in groups if group is not None for worker in group._workers}
        return ray.ask(list(workers.values()), question)

    def optimizer_steps(self) -> list[list[int]]:
        """Return the samples of each optimizer step, over all ranks."""
        steps = steps_of(self.trainer.config, self.job.uses_engines, len(self.data), self.job.dp)
        return [[sample for shard in step for sample in shard] for step in steps]

    def _loop(self) -> FrameType:
        return next(known_code.caller_of_trainer())

    def _methods(self) -> list[Any]:
        return [getattr(self.trainer, name) for name in METHODS if hasattr(self.trainer, name)]

    def _namespaces(self) -> list[dict[str, Any]]:
        """Return the modules in which the loop and those methods look up their functions."""
        functions = (function for method in self._methods() for function in origins.functions_behind(method))
        namespaces = [self._loop().f_globals, *(func.__globals__ for func in functions if not origins.is_library(func))]
        for name in HOMES.values():
            with contextlib.suppress(ImportError):  # subset loops import them only as they call them
                namespaces.append(vars(__import__(name, fromlist=["_"])))
        return list({id(namespace): namespace for namespace in namespaces}.values())

    def unknown_reader(self) -> str | None:
        """Return the training loop, or a function that it gives the batch to, if that is not a known release's."""
        if not known_code.is_known_loop(loop := self._loop()):
            return origins.name_of(loop)
        functions = [namespace[name] for namespace in self._namespaces() for name in FUNCTIONS if name in namespace]
        return known_code.unknown_among([*self._methods(), *functions])

    def _left_out(self, run: Callable[[], object], fill: Callable[[BySample], tuple[Tensor, Tensor]]) -> LeftOut:
        metrics, postponed = self._loop().f_locals["metrics"], _PostponedMetrics(self._namespaces())

        def complete(by_sample: BySample, extra: Mapping[str, float]) -> None:
            metrics.update(postponed.compute(*fill(by_sample)) | dict(extra))

        postponed.begin()
        try:
            return LeftOut(run(), complete, postponed.swaps.close)
        except BaseException:
            postponed.swaps.close()
            raise


class _Tensors(_Batch):
    """A batch that is a `DataProto`. Before 0.7 the wrapped calls are the worker group's own."""

    @property
    def lengths(self) -> list[int]:
        """Return each sample's number of attended tokens."""
        return list(self.data.batch["attention_mask"].sum(-1).tolist())

    def leave_out(self, samples: list[int]) -> LeftOut:
        """Send the workers only the other samples, and return a whole batch's result with placeholders."""
        import torch

        batch, others = self.data, sorted(set(range(len(self.data))) - set(samples))
        attended = batch.batch["attention_mask"][:, -batch.batch["responses"].shape[1] :].bool()
        old, entropy = (torch.zeros(attended.shape) for _ in range(2))
        old[samples] = placeholders(samples)[:, None].where(attended[samples], 0)
        entropy[samples] = old[samples]

        def run() -> object:
            whole = type(batch).from_dict({OLD: old, "entropys": entropy})
            result = (whole, 0.0) if hasattr(self.trainer, COMPUTE_OLD) else whole
            if not self.job.uses_engines:  # the legacy workers put it in their answer, for the update
                whole.meta_info["temperature"] = self.job.get(f"{ROLLOUT}.temperature")
            if others:
                self.call.replace("batch", self._only(others))
                answer = self.call.proceed()
                computed = answer[0] if isinstance(answer, tuple) else answer
                old[others], entropy[others] = (computed.batch[key].float() for key in (OLD, "entropys"))
                return (whole, *answer[1:]) if isinstance(answer, tuple) else whole
            return result

        def fill(by_sample: BySample) -> tuple[Tensor, Tensor]:
            for sample, values in by_sample.items():
                entropy[sample, : len(values[ENTROPY])] = values[ENTROPY]
                if LOG_PROBS in values:
                    old[sample, : len(values[LOG_PROBS])] = values[LOG_PROBS]
            batch.batch[OLD].copy_(old)
            return old, entropy

        return self._left_out(run, fill)

    def _only(self, samples: list[int]) -> DataProto:
        subset = self.data.select_idxs(samples)
        subset.meta_info = copy.deepcopy(self.data.meta_info)
        subset.meta_info["global_token_num"] = subset.batch["attention_mask"].sum(-1).tolist()
        return subset


class _Keys(_Batch):
    """A batch that is a list of keys into the TransferQueue."""

    @property
    def lengths(self) -> list[int]:
        """Return the length in each sample's tag."""
        return [tag["seq_len"] for tag in self.data.tags]

    def _get(self, keys: list[str], name: str) -> list[Tensor]:
        return rows_of(
            sys.modules["transfer_queue"].kv_batch_get(keys, self.data.partition_id, select_fields=[name])[name]
        )

    def _put(self, keys: list[str], columns: Mapping[str, list[Tensor]]) -> Any:
        import torch
        from tensordict import TensorDict

        fields = {name: torch.nested.as_nested_tensor(column, layout=torch.jagged) for name, column in columns.items()}
        return sys.modules["transfer_queue"].kv_batch_put(
            keys, self.data.partition_id, fields=TensorDict(fields, len(keys))
        )

    def leave_out(self, samples: list[int]) -> LeftOut:
        """Send the workers only the other samples' keys, and put placeholders in the queue for these."""
        import torch

        group, keys = self.trainer.actor_rollout_wg, list(self.data.keys)
        left_out, others = (
            [keys[sample] for sample in samples],
            [keys[sample] for sample in sorted(set(range(len(keys))) - set(samples))],
        )
        compute = group.compute_log_prob

        def compute_the_others(batch: Any) -> Any:
            if others:
                compute(batch.select_keys(others))
            lengths = self.lengths
            values = [
                value.repeat(lengths[sample]) for sample, value in zip(samples, placeholders(samples), strict=True)
            ]
            self._put(left_out, {LOG_PROBS: values, ENTROPY: values})
            return batch

        def run() -> object:
            with swapped(group, "compute_log_prob", compute_the_others):
                return self.call.proceed()

        def fill(by_sample: BySample) -> tuple[Tensor, Tensor]:
            columns = {OLD: self._get(keys, OLD), ENTROPY: self._get(keys, ENTROPY)}
            for sample, values in by_sample.items():
                columns[OLD][sample], columns[ENTROPY][sample] = (
                    values.get(LOG_PROBS, columns[OLD][sample]),
                    values[ENTROPY],
                )
            self._put(left_out, {name: [column[sample] for sample in samples] for name, column in columns.items()})
            old, entropy = (torch.nn.utils.rnn.pad_sequence(column, batch_first=True) for column in columns.values())
            return old, entropy

        return self._left_out(run, fill)


def _batch(call: UpstreamCall) -> _Tensors | _Keys:
    return (_Keys if hasattr(call.argument("batch"), "tags") else _Tensors)(call, call.args[0])


def _driver(call: UpstreamCall) -> Driver:
    trainer = call.args[0]

    def drop_reference() -> None:
        trainer.use_reference_policy = live_job(trainer.config, Observed()).uses_reference

    attributes: list[tuple[Seam[Any], Site[Any], object]] = []
    if not hasattr(trainer, COMPUTE_OLD):
        group, prefix = trainer.actor_rollout_wg, "verl.single_controller:WorkerGroup"
        compute = Site(f"{prefix}.compute_log_prob", read=lambda request: _Tensors(request, trainer))
        update = Site(f"{prefix}.update_actor", read=lambda _: True)
        attributes = [(seams.OLD_LOG_PROBS, compute, group), (seams.UPDATE_POLICY, update, group)]
    return Driver(trainer.config[WORKERS].get(NOTES) or {}, drop_reference, attributes)


def _request(method: str, call: UpstreamCall) -> LogProbRequest:
    batch = call.argument("batch")

    def metadata() -> dict[str, Any]:
        entries: dict[str, Any] = batch.extra_info if hasattr(batch, "tags") else getattr(batch, "meta_info", {})
        return entries

    @contextlib.contextmanager
    def tell_workers(reader: str | None) -> Iterator[None]:
        metadata()[PROMPT_READER] = reader or ""
        try:
            yield
        finally:
            del metadata()[PROMPT_READER]

    return LogProbRequest(known_code.unknown_among([getattr(call.args[0], method)]), tell_workers)


def _in_trainers(method: str, read: Callable[[UpstreamCall], Any]) -> list[Site[Any]]:
    return [Site(f"{name}.{method}", releases or ">=0.7", "batch", read) for name, releases in TRAINERS]


OLD_LOG_PROB_SITES = {
    **seams.BEGIN_BATCH.at(*(Site(f"{name}._balance_batch", releases, read=_driver) for name, releases in TRAINERS)),
    **seams.OLD_LOG_PROBS.at(*_in_trainers(COMPUTE_OLD, _batch)),
    **seams.UPDATE_POLICY.at(*_in_trainers(UPDATE, lambda _: True)),
    **seams.REQUEST_LOG_PROBS.at(
        *(site for name in (COMPUTE_OLD, COMPUTE_REF) for site in _in_trainers(name, functools.partial(_request, name)))
    ),
}
