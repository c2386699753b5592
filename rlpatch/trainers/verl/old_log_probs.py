"""Where verl's trainers compute old log-probs, and what reads them before the update.

In a known release that is only the code for three sets of metrics. Their calls are put off until the update has given
the real values.
"""

import contextlib
import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from rlpatch import seams
from rlpatch.batching.interfaces import ENTROPY, LOG_PROBS
from rlpatch.batching.old_log_probs import placeholders
from rlpatch.core import Seam, Site, UpstreamCall, origins
from rlpatch.core.bindings import swapped
from rlpatch.job import Observed
from rlpatch.seams import Driver, LeftOut
from rlpatch.trainers import known_code, ray
from rlpatch.trainers.results import rows_of
from rlpatch.trainers.verl.job import MEGATRON, ROLLOUT, WORKERS, VerlJob, live_job
from rlpatch.trainers.verl.passes import PROMPT_READER
from rlpatch.trainers.verl.presplit import TRAINERS, dp_size, steps_of
from rlpatch.trainers.verl.setup import NOTES

OLD = "old_log_probs"
COMPUTE_OLD, COMPUTE_REF, UPDATE = "_compute_old_log_prob", "_compute_ref_log_prob", "_update_actor"
DEBUG, CORRECTION = "calculate_debug_metrics", "compute_rollout_correction_and_add_to_batch"
HOMES = {DEBUG: "verl.utils.debug.metrics", CORRECTION: "verl.trainer.ppo.rollout_corr_helper"}
# All that a training loop gives the batch to between the two calls, unless `old_log_probs_blocker` objects.
METHODS = (COMPUTE_OLD, COMPUTE_REF, "_compute_advantage", UPDATE)
FUNCTIONS = ("compute_advantage", "compute_advantage_for_multi_trajectories", CORRECTION)
ByRow = Mapping[int, Mapping[str, Any]]


@dataclass
class _PostponedMetrics:
    """Stands in for the functions that turn old log-probs into metrics, and calls them once it has the values."""

    namespaces: list[dict[str, Any]]
    calls: list[Callable[[Any, Any], Mapping[str, float]]] = field(default_factory=list)
    swaps: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def begin(self) -> None:
        stand_ins: dict[str, Callable[..., Any]] = {
            "agg_loss": self._entropy,
            DEBUG: self._mismatch,
            CORRECTION: self._mismatch,
        }
        for namespace in self.namespaces:
            for name in stand_ins.keys() & namespace.keys():
                self.swaps.callback(namespace.__setitem__, name, namespace[name])
                namespace[name] = functools.partial(stand_ins[name], name, namespace[name])

    def _entropy(self, _: str, reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args or not kwargs["loss_mat"].isnan().any():
            return reduce(*args, **kwargs)
        kwargs["loss_mask"] = kwargs["loss_mask"].clone()
        self.calls.append(lambda _, entropy: {"actor/entropy": reduce(**kwargs | {"loss_mat": entropy}).item()})
        return kwargs["loss_mat"].new_tensor(math.nan)

    def _mismatch(self, name: str, measure: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
        kept = type(data)(data.batch.copy(), dict(data.non_tensor_batch), dict(data.meta_info))

        def later(old: Any, _: Any) -> Mapping[str, float]:
            kept.batch[OLD], is_real = old, ~old.isnan().any(-1)
            rows = kept if is_real.all() else kept.select_idxs(is_real)  # as with `skip.sample` below 1
            if not (is_real.all() or rows.batch["response_mask"].any()):
                return {}
            result = measure(rows, *args, **kwargs)
            return dict(result[1] if name == CORRECTION else result)

        self.calls.append(later)
        return (data, {}) if name == CORRECTION else {}

    def compute(self, old: Any, entropy: Any) -> dict[str, float]:
        """Return the metrics, from the whole batch's padded log-probs and entropy."""
        self.swaps.close()
        return {name: value for call in self.calls for name, value in call(old, entropy).items()}


@dataclass
class _Batch:
    """See `rlpatch.seams.Batch`."""

    call: UpstreamCall
    trainer: Any

    def __post_init__(self) -> None:
        self.rows = self.call.argument("batch")

    @functools.cached_property
    def job(self) -> VerlJob:
        observed = Observed(dp=dp_size(self.trainer), has_critic=getattr(self.trainer, "use_critic", False))
        return live_job(self.trainer.config, observed)

    @property
    def unit(self) -> int:
        job, by_rows = self.job, 1
        if not job.get(f"{ROLLOUT}.log_prob_use_dynamic_bsz"):
            whole = job.get(f"{ROLLOUT}.log_prob_micro_batch_size")
            by_rows = whole or job.size(f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu")
        is_virtual = job.size(f"{MEGATRON}.virtual_pipeline_model_parallel_size", 1) > 1
        return int(job.dp * by_rows * (job.size(f"{MEGATRON}.pipeline_model_parallel_size") if is_virtual else 1))

    def ask_workers(self, question: Callable[..., Any]) -> list[Any]:
        groups = (self.trainer.actor_rollout_wg, getattr(self.trainer, "ref_policy_wg", None))
        workers = {id(worker): worker for group in groups if group is not None for worker in group._workers}
        return ray.ask(list(workers.values()), question)

    def optimizer_steps(self) -> list[list[int]]:
        steps = steps_of(self.trainer.config, self.job.uses_engines, len(self.rows), self.job.dp)
        return [[row for share in step for row in share] for step in steps]

    def _loop(self) -> FrameType:
        return next(known_code.caller_of_trainer())

    def _methods(self) -> list[Any]:
        return [getattr(self.trainer, name) for name in METHODS if hasattr(self.trainer, name)]

    def _namespaces(self) -> list[dict[str, Any]]:
        """Return the modules in which the loop and those methods look up their functions."""
        functions = (function for method in self._methods() for function in origins.functions_behind(method))
        found = [self._loop().f_globals, *(own.__globals__ for own in functions if not origins.is_library(own))]
        for name in HOMES.values():
            with contextlib.suppress(ImportError):  # some loops import them only as they call them
                found.append(vars(__import__(name, fromlist=["_"])))
        return list({id(namespace): namespace for namespace in found}.values())

    def unknown_reader(self) -> str | None:
        if not known_code.is_known_loop(loop := self._loop()):
            return origins.name_of(loop)
        functions = [namespace[name] for namespace in self._namespaces() for name in FUNCTIONS if name in namespace]
        return known_code.unknown_among([*self._methods(), *functions])

    def _left_out(self, run: Callable[[], object], fill: Callable[[ByRow], tuple[Any, Any]]) -> LeftOut:
        metrics, postponed = self._loop().f_locals["metrics"], _PostponedMetrics(self._namespaces())

        def complete(by_row: ByRow, extra: Mapping[str, float]) -> None:
            metrics.update(postponed.compute(*fill(by_row)) | dict(extra))

        postponed.begin()
        try:
            return LeftOut(run(), complete, postponed.swaps.close)
        except BaseException:
            postponed.swaps.close()
            raise


class _Tensors(_Batch):
    """A DataProto. Before 0.7 the calls are the worker group's own."""

    @property
    def lengths(self) -> list[int]:
        return list(self.rows.batch["attention_mask"].sum(-1).tolist())

    def leave_out(self, rows: list[int]) -> LeftOut:
        import torch

        every, others = self.rows, sorted(set(range(len(self.rows))) - set(rows))
        attended = every.batch["attention_mask"][:, -every.batch["responses"].shape[1] :].bool()
        old, entropy = (torch.zeros(attended.shape) for _ in range(2))
        old[rows] = placeholders(rows)[:, None].where(attended[rows], 0)
        entropy[rows] = old[rows]

        def run() -> object:
            whole = type(every).from_dict({OLD: old, "entropys": entropy})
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

        def fill(by_row: ByRow) -> tuple[Any, Any]:
            for row, values in by_row.items():
                entropy[row, : len(values[ENTROPY])] = values[ENTROPY]
                if LOG_PROBS in values:
                    old[row, : len(values[LOG_PROBS])] = values[LOG_PROBS]
            every.batch[OLD].copy_(old)
            return old, entropy

        return self._left_out(run, fill)

    def _only(self, rows: list[int]) -> Any:
        some = self.rows.select_idxs(rows)
        some.meta_info = copy.deepcopy(self.rows.meta_info)
        some.meta_info["global_token_num"] = some.batch["attention_mask"].sum(-1).tolist()
        return some


class _Keys(_Batch):
    """Keys into the TransferQueue."""

    @property
    def lengths(self) -> list[int]:
        return [tag["seq_len"] for tag in self.rows.tags]

    def _get(self, keys: list[str], name: str) -> list[Any]:
        return rows_of(
            sys.modules["transfer_queue"].kv_batch_get(keys, self.rows.partition_id, select_fields=[name])[name]
        )

    def _put(self, keys: list[str], columns: Mapping[str, list[Any]]) -> Any:
        import torch
        from tensordict import TensorDict

        fields = {name: torch.nested.as_nested_tensor(rows, layout=torch.jagged) for name, rows in columns.items()}
        return sys.modules["transfer_queue"].kv_batch_put(
            keys, self.rows.partition_id, fields=TensorDict(fields, len(keys))
        )

    def leave_out(self, rows: list[int]) -> LeftOut:
        import torch

        group, keys = self.trainer.actor_rollout_wg, list(self.rows.keys)
        left_out, others = [keys[row] for row in rows], [keys[row] for row in sorted(set(range(len(keys))) - set(rows))]
        compute = group.compute_log_prob

        def compute_the_others(batch: Any) -> Any:
            if others:
                compute(batch.select_keys(others))
            lengths = self.lengths
            values = [value.repeat(lengths[row]) for row, value in zip(rows, placeholders(rows), strict=True)]
            self._put(left_out, {LOG_PROBS: values, ENTROPY: values})
            return batch

        def run() -> object:
            with swapped(group, "compute_log_prob", compute_the_others):
                return self.call.proceed()

        def fill(by_row: ByRow) -> tuple[Any, Any]:
            columns = {OLD: self._get(keys, OLD), ENTROPY: self._get(keys, ENTROPY)}
            for row, values in by_row.items():
                columns[OLD][row], columns[ENTROPY][row] = values.get(LOG_PROBS, columns[OLD][row]), values[ENTROPY]
            self._put(left_out, {name: [own[row] for row in rows] for name, own in columns.items()})
            old, entropy = (torch.nn.utils.rnn.pad_sequence(own, batch_first=True) for own in columns.values())
            return old, entropy

        return self._left_out(run, fill)


def _batch(call: UpstreamCall) -> _Tensors | _Keys:
    return (_Keys if hasattr(call.argument("batch"), "tags") else _Tensors)(call, call.args[0])


def _driver(call: UpstreamCall) -> Driver:
    trainer = call.args[0]

    def drop_reference() -> None:
        trainer.use_reference_policy = live_job(trainer.config, Observed()).uses_reference

    def wrap_late(wrap: Callable[[Seam[Any], Site[Any], Callable[..., Any]], Callable[..., Any]]) -> None:
        group = trainer.actor_rollout_wg
        late: list[tuple[Seam[Any], str, Callable[[UpstreamCall], Any]]] = [
            (seams.OLD_LOG_PROBS, "compute_log_prob", lambda inner: _Tensors(inner, trainer)),
            (seams.UPDATE_POLICY, "update_actor", lambda _: True),
        ]
        for seam, name, read in () if hasattr(trainer, COMPUTE_OLD) else late:
            site = Site(f"verl.single_controller:WorkerGroup.{name}", read=read)
            setattr(group, name, wrap(seam, site, getattr(group, name)))

    return Driver(trainer.config[WORKERS].get(NOTES) or {}, drop_reference, wrap_late)


def _naming_prompt_reader(method: str, call: UpstreamCall) -> Callable[[], object]:
    def notes_of(batch: Any) -> dict[str, Any]:
        notes: dict[str, Any] = batch.extra_info if hasattr(batch, "tags") else getattr(batch, "meta_info", {})
        return notes

    @contextlib.contextmanager
    def noted(batch: Any) -> Iterator[None]:
        notes_of(batch)[PROMPT_READER] = known_code.unknown_among([getattr(call.args[0], method)]) or ""
        try:
            yield
        finally:
            del notes_of(batch)[PROMPT_READER]

    def run() -> object:
        with noted(call.argument("batch")):
            return call.proceed()

    return run


def _in_trainers(method: str, read: Callable[[UpstreamCall], Any]) -> list[Site[Any]]:
    return [Site(f"{name}.{method}", releases or ">=0.7", "batch", read) for name, releases in TRAINERS]


OLD_LOG_PROB_SITES = {
    **seams.BEGIN_BATCH.at(*(Site(f"{name}._balance_batch", releases, read=_driver) for name, releases in TRAINERS)),
    **seams.OLD_LOG_PROBS.at(*_in_trainers(COMPUTE_OLD, _batch)),
    **seams.UPDATE_POLICY.at(*_in_trainers(UPDATE, lambda _: True)),
    **seams.REQUEST_LOG_PROBS.at(
        *(
            site
            for name in (COMPUTE_OLD, COMPUTE_REF)
            for site in _in_trainers(name, functools.partial(_naming_prompt_reader, name))
        )
    ),
}
