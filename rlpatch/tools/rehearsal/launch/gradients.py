"""Keep the stock run's gradients, and compare the patched run's with them, at each optimizer step.

The patched run then steps with stock's gradient. Both so have the same weights throughout, and Adam cannot
turn rounding in one step into a difference in the next.
"""

import functools
import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import rlpatch
from rlpatch.core.bindings import swapped
from rlpatch.tools.rehearsal import journal, metrics
from rlpatch.tools.rehearsal.cpu import memory
from rlpatch.tools.rehearsal.launch import plan

_steps: Counter[int] = Counter()  # by optimizer, in the order of their first steps


class Shard(NamedTuple):
    start: int  # in the flattened parameter
    values: Any
    is_deaf: bool = False  # the parameter has hooks, and torch no longer runs them


def _is_deaf(parameter: Any) -> bool:
    import torch

    if not (hooks := parameter._backward_hooks):
        return False
    own, heard = dict(hooks), list[object]()
    hooks.clear()
    hooks[-1] = heard.append
    torch.autograd.grad(parameter, parameter, torch.zeros_like(parameter))
    hooks.clear()
    hooks.update(own)
    return not heard


def _is_fully_sharded(optimizer: Any) -> bool:
    return bool(getattr(getattr(optimizer, "ddp_config", None), "use_megatron_fsdp", False))


def _local_shards(optimizer: Any) -> dict[str, Shard]:
    found = (each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None)
    return {str(index): Shard(0, getattr(each, "_local_tensor", each).view(-1)) for index, each in enumerate(found)}


def _megatron_shards(optimizer: Any) -> Iterator[tuple[str, Shard]]:
    """By name, since how a parameter is spread over DP ranks depends on the gradient buckets."""
    if not hasattr(optimizer, "model_param_gbuf_map"):
        groups = [*getattr(optimizer, "float16_groups", ()), *getattr(optimizer, "fp32_from_fp32_groups", ())]
        for index, parameter in enumerate([each for group in groups for each in group] or optimizer.get_parameters()):
            yield str(index), Shard(0, parameter.main_grad.view(-1))
        return
    for index, chunk in enumerate(optimizer.model_chunks):
        for name, parameter in chunk.named_parameters():
            if parameter in optimizer.model_param_gbuf_map:
                own = optimizer._get_model_param_range_map(parameter)["param"]
                values = parameter.main_grad.view(-1)[own.start : own.end]
                yield f"{index}.{name}", Shard(own.start, values, _is_deaf(parameter))


def _at_step(optimizer: object, shards: dict[str, Shard], group: Any) -> None:
    """`group` is the ranks that hold shards of the same parameters."""
    import torch
    import torch.distributed as dist
    from torch.utils._python_dispatch import _disable_current_modes

    _steps[id(optimizer)] += 1
    owner = min(dist.get_process_group_ranks(group)) if group else dist.get_rank()
    step, folder = f"{list(_steps).index(id(optimizer))}-{_steps[id(optimizer)]}", plan.current().shared
    figures = {"step": step, "rank": dist.get_rank(), "peak": memory.counter().training_peak}
    figures["trial_peak"] = memory.counter().trial_peak
    with _disable_current_modes(), torch.no_grad():  # the rehearsed device must not count these copies
        if plan.current().patched:
            kept = [torch.load(file, mmap=True) for file in folder.glob(f"gradients-{step}-{owner}-*.pt")]
            figures |= _compare_and_replace(shards, kept)
        else:
            copies = {name: (start, values.clone(), is_deaf) for name, (start, values, is_deaf) in shards.items()}
            torch.save(copies, folder / f"gradients-{step}-{owner}-{dist.get_rank()}.pt")
    journal.write("gradients", **figures)
    note_patches()


def _compare_and_replace(shards: dict[str, Shard], kept: list[dict[str, tuple[int, Any, bool]]]) -> dict[str, object]:
    import torch

    largest, worst, unexplained = 0.0, (0.0, ""), 0.0
    for name, (start, values, _) in shards.items():
        pieces = sorted((each[name] for each in kept if name in each), key=lambda piece: piece[0])
        stock = torch.cat([piece for _, piece, _ in pieces] or [values[:0]])[start : start + len(values)]
        if len(stock) != len(values):
            return {"largest": 1.0, "difference": torch.inf, "unexplained": torch.inf, "parameter": name}
        if len(stock):
            difference = (values.float() - stock.float()).abs().max().nan_to_num(torch.inf, torch.inf).item()
            largest = max(largest, stock.abs().max().nan_to_num(torch.inf, torch.inf).item())
            worst = max(worst, (difference, name))
            unexplained = unexplained if pieces[0][2] else max(unexplained, difference)
            values.copy_(stock)
    return {"largest": largest, "difference": worst[0], "unexplained": unexplained, "parameter": worst[1]}


def note_patches() -> None:
    if plan.current().patched:
        outcomes = {name: outcome.as_dict() for name, outcome in rlpatch.status().items()}
        journal.write("patches", process=os.getpid(), outcomes=outcomes)


def _watch_megatron(module: Any) -> None:
    """Before the gradients are clipped, which would hide a wrong scale."""

    def watch(kind: Any) -> None:
        prepare = kind.prepare_grads

        def watch_then_prepare(self: Any) -> Any:
            if _is_fully_sharded(self):
                _at_step(self, _local_shards(self.optimizer), None)
            elif not getattr(self, "is_stub_optimizer", False):
                _at_step(self, dict(_megatron_shards(self)), getattr(self, "data_parallel_group", None))
            return prepare(self)

        kind.prepare_grads = watch_then_prepare

    watch(module.MixedPrecisionOptimizer)
    watch(module.FP32Optimizer)


def _watch_fsdp(module: Any) -> None:
    def before_step(optimizer: Any, *_: object) -> None:
        state = sys.modules.get("megatron.core.parallel_state")
        if not (state and state.model_parallel_is_initialized()):
            _at_step(optimizer, _local_shards(optimizer), None)

    module.register_optimizer_step_pre_hook(before_step)


def _note_after(kind: type, name: str) -> None:
    method = getattr(kind, name)

    @functools.wraps(method)
    def call_then_note(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        note_patches()
        return result

    setattr(kind, name, call_then_note)


def _watch_driver(tracking: Any) -> None:
    log = tracking.Tracking.log

    @functools.wraps(log)
    def keep_then_log(self: Any, data: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        journal.write(
            "metrics", step=str(step), values=metrics.comparable(data), seconds=metrics.training_seconds(data)
        )
        return log(self, data, step, *args, **kwargs)

    tracking.Tracking.log = keep_then_log
    _note_after(tracking.Tracking, "log")


def _mark_trials(trials: Any) -> None:
    run = trials.Trials.run

    @functools.wraps(run)
    def marked(*args: Any, **kwargs: Any) -> Any:
        with swapped(memory.counter(), "is_in_trial", True):
            return run(*args, **kwargs)

    trials.Trials.run = marked


ADAPTERS = {
    "rlpatch.patches.verify.trials": _mark_trials,
    "megatron.core.optimizer.optimizer": _watch_megatron,
    "torch.optim.optimizer": _watch_fsdp,
    "rlpatch.ops.sketch": lambda module: _note_after(module.Sketch, "__init__"),  # each of verify's trials is progress
    "rlpatch.step_ends": lambda module: _note_after(module.StepCount, "advances"),
    **dict.fromkeys(("verl.utils.tracking", "skyrl.train.utils.tracking"), _watch_driver),
}
