"""Keep the weights around each optimizer step of the patched run, and compare a resumed run's with them.

Both runs step with stock's gradient. So their updates differ only if the optimizer's state was not restored.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.launch import plan

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class _Before:
    """This rank's weights as an optimizer step begins."""

    step: str
    in_model: "Tensor"
    in_optimizer: "Tensor"


_steps_under_way: dict[int, _Before] = {}  # by optimizer


def _joined(tensors: Iterable["Tensor"]) -> "Tensor":
    import torch
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), torch.no_grad():  # the rehearsed device must not count these copies
        local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors)
        return torch.cat([torch.zeros(0), *(tensor.flatten().float() for tensor in local)])


def _updated_by(optimizer: Any) -> "Tensor":
    return _joined(weight for group in optimizer.param_groups for weight in group["params"])


def begin_step(optimizer: Any, step: str) -> None:
    """Copy the weights, if this rehearsal tries a resume."""
    if plan.current().tries_resume and plan.current().patched:
        in_model = _joined(weight for chunk in getattr(optimizer, "model_chunks", ()) for weight in chunk.parameters())
        _steps_under_way[id(optimizer)] = _Before(step, in_model, _updated_by(optimizer))


def end_step(optimizer: Any) -> None:
    """Save the weights and their update. In the resumed run, record how far they are from those that were saved."""
    import torch
    from torch.utils._python_dispatch import _disable_current_modes

    if (before := _steps_under_way.pop(id(optimizer), None)) is None:
        return
    file = plan.current().shared / f"weights-{before.step}-{torch.distributed.get_rank()}.pt"
    with _disable_current_modes():
        # Masters that were made from 16-bit weights have lost their low bits, by the launch's own choice.
        masters = before.in_optimizer.bfloat16() if plan.current().bf16 else before.in_optimizer
        ours = torch.cat([before.in_model, masters]), _updated_by(optimizer) - before.in_optimizer
        if plan.current().resumed_steps is None:
            torch.save(ours, file)
        elif file.exists():
            unbroken = torch.load(file)
            weights, update = (float((mine - its).norm()) for mine, its in zip(ours, unbroken, strict=True))
            journal.write("weights", step=before.step, weights=weights, update=update, size=float(unbroken[1].norm()))
