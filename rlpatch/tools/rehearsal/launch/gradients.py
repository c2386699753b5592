"""Save the stock run's gradients at each optimizer step, and compare the patched run's with them.

The patched run then steps with stock's gradient. So both have the same weights throughout, and Adam cannot turn
rounding in one step into a difference in the next.
"""

import functools
import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import rlpatch
from rlpatch.core.bindings import swapped
from rlpatch.tools.rehearsal import journal, metrics
from rlpatch.tools.rehearsal.cpu import memory
from rlpatch.tools.rehearsal.launch import plan, weights

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.optim import Optimizer

_steps: Counter[int] = Counter()  # by optimizer, in the order of their first steps


class Shard(NamedTuple):
    """The part of one parameter's gradient that this rank holds."""

    start: int  # in the flattened parameter
    values: "Tensor"
    has_lost_hooks: bool = False  # the parameter has hooks, and torch no longer runs them


def _is_deaf(parameter: "Tensor") -> bool:
    """Return whether the parameter has gradient hooks that torch no longer runs."""
    import torch

    if not (hooks := parameter._backward_hooks):
        return False
    original, calls = dict(hooks), list[object]()
    hooks.clear()
    hooks[-1] = calls.append
    torch.autograd.grad(parameter, parameter, torch.zeros_like(parameter))
    hooks.clear()
    hooks.update(original)
    return not calls


def _is_fully_sharded(optimizer: Any) -> bool:
    return bool(getattr(getattr(optimizer, "ddp_config", None), "use_megatron_fsdp", False))


def _local_shards(optimizer: "Optimizer") -> dict[str, Shard]:
    """Return this rank's gradients by their position in the optimizer. FSDP shards them alike in both runs."""
    gradients = (
        tensor.grad for group in optimizer.param_groups for tensor in group["params"] if tensor.grad is not None
    )
    return {
        str(index): Shard(0, getattr(tensor, "_local_tensor", tensor).view(-1))
        for index, tensor in enumerate(gradients)
    }


def _megatron_shards(optimizer: Any) -> Iterator[tuple[str, Shard]]:
    """Yield this rank's gradient shards by parameter name, since their split over DP ranks depends on the buckets."""
    if not hasattr(optimizer, "model_param_gbuf_map"):
        groups = [*getattr(optimizer, "float16_groups", ()), *getattr(optimizer, "fp32_from_fp32_groups", ())]
        for index, parameter in enumerate(
            [member for group in groups for member in group] or optimizer.get_parameters()
        ):
            yield str(index), Shard(0, parameter.main_grad.view(-1))
        return
    for index, chunk in enumerate(optimizer.model_chunks):
        for name, parameter in chunk.named_parameters():
            if parameter in optimizer.model_param_gbuf_map:
                local_range = optimizer._get_model_param_range_map(parameter)["param"]
                values = parameter.main_grad.view(-1)[local_range.start : local_range.end]
                yield f"{index}.{name}", Shard(local_range.start, values, _is_deaf(parameter))


def _at_step(optimizer: object, shards: dict[str, Shard], group: "ProcessGroup | None") -> None:
    """Save this step's gradients, or compare them with stock's. `group` holds the shards of the same parameters."""
    import torch
    import torch.distributed as dist
    from torch.utils._python_dispatch import _disable_current_modes

    _steps[id(optimizer)] += 1
    first_rank = min(dist.get_process_group_ranks(group)) if group else dist.get_rank()
    index, folder = str(list(_steps).index(id(optimizer))), plan.current().shared
    step = f"{index}-{(plan.current().resumed_steps or {}).get(index, 0) + _steps[id(optimizer)]}"
    weights.begin_step(optimizer, step)
    entry = {"step": step, "rank": dist.get_rank(), "peak": memory.counter().training_peak}
    entry["trial_peak"] = memory.counter().trial_peak
    with _disable_current_modes(), torch.no_grad():  # the rehearsed device must not count these copies
        if plan.current().is_alone:
            pass
        elif plan.current().patched:
            stock_files = [torch.load(file, mmap=True) for file in folder.glob(f"gradients-{step}-{first_rank}-*.pt")]
            entry |= _compare_and_replace(shards, stock_files)
        else:
            copies = {
                name: (start, values.clone(), has_lost_hooks)
                for name, (start, values, has_lost_hooks) in shards.items()
            }
            torch.save(copies, folder / f"gradients-{step}-{first_rank}-{dist.get_rank()}.pt")
    journal.write("gradients", **entry)
    note_patches()


def _compare_and_replace(
    shards: dict[str, Shard], stock_files: list[dict[str, tuple[int, "Tensor", bool]]]
) -> dict[str, object]:
    """Overwrite each shard with stock's values, and return the largest gradient and the largest difference.

    `unexplained` is the largest difference among parameters whose hooks stock has not lost.
    """
    import torch

    largest, worst, unexplained = 0.0, (0.0, ""), 0.0
    for name, (start, values, _) in shards.items():
        pieces = sorted((saved[name] for saved in stock_files if name in saved), key=lambda piece: piece[0])
        stock = torch.cat([piece for _, piece, _ in pieces] or [values[:0]])[start : start + len(values)]
        if len(stock) != len(values):
            return {"largest": 1.0, "difference": torch.inf, "unexplained": torch.inf, "parameter": name}
        if len(stock):
            difference = (values.float() - stock.float()).abs().max().nan_to_num(torch.inf, torch.inf).item()
            largest = max(largest, stock.abs().max().nan_to_num(torch.inf, torch.inf).item())
            worst = max(worst, (difference, name))
            _, _, has_lost_hooks = pieces[0]
            if not has_lost_hooks:
                unexplained = max(unexplained, difference)
            values.copy_(stock)
    return {"largest": largest, "difference": worst[0], "unexplained": unexplained, "parameter": worst[1]}


def note_patches() -> None:
    """Record each patch's state in this process in the journal, which also tells the command that the run is alive."""
    if plan.current().patched:
        outcomes = {name: outcome.as_dict() for name, outcome in rlpatch.status().items()}
        journal.write("patches", process=os.getpid(), outcomes=outcomes)


def _watch_megatron(module: Any) -> None:
    """Read Megatron's gradients before they are clipped, since clipping would hide a wrong scale."""

    def watch(cls: Any) -> None:
        prepare, step = cls.prepare_grads, cls.step_with_ready_grads

        def watch_then_prepare(self: Any) -> Any:
            if _is_fully_sharded(self):
                _at_step(self, _local_shards(self.optimizer), None)
            elif not getattr(self, "is_stub_optimizer", False):
                _at_step(self, dict(_megatron_shards(self)), getattr(self, "data_parallel_group", None))
            return prepare(self)

        def step_then_watch(self: Any) -> Any:
            succeeded = step(self)
            weights.end_step(self)
            return succeeded

        cls.prepare_grads, cls.step_with_ready_grads = watch_then_prepare, step_then_watch

    watch(module.MixedPrecisionOptimizer)
    watch(module.FP32Optimizer)


def _watch_fsdp(module: Any) -> None:
    def before_step(optimizer: Any, *_: object) -> None:
        state = sys.modules.get("megatron.core.parallel_state")
        if not (state and state.model_parallel_is_initialized()):
            _at_step(optimizer, _local_shards(optimizer), None)

    module.register_optimizer_step_pre_hook(before_step)
    module.register_optimizer_step_post_hook(lambda optimizer, *_: weights.end_step(optimizer))


def _note_after(cls: type, name: str) -> None:
    """Make the method record the patches' states each time that it returns."""
    method = getattr(cls, name)

    @functools.wraps(method)
    def call_then_note(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        note_patches()
        return result

    setattr(cls, name, call_then_note)


def _watch_driver(tracking: Any) -> None:
    """Record in the journal the metrics that the trainer logs."""
    log = tracking.Tracking.log

    @functools.wraps(log)
    def record_then_log(self: Any, data: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        journal.write(
            "metrics", step=str(step), values=metrics.comparable(data), seconds=metrics.training_seconds(data)
        )
        return log(self, data, step, *args, **kwargs)

    tracking.Tracking.log = record_then_log
    _note_after(tracking.Tracking, "log")


def _mark_trials(trials: Any) -> None:
    """Count the memory of `verify`'s trials apart from that of training."""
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
