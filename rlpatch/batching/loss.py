"""Differentiate the job's own loss with respect to the model's outputs. The probe and every repacked pass do this."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rlpatch.batching.interfaces import BatchAdapter, Loss, MicroBatch
from rlpatch.core import origins

if TYPE_CHECKING:
    from torch import Tensor

    from rlpatch.batching.interfaces import Outputs

LEAST_TOLERANCE = 1e-5  # of the gradient's length, in fp32


class Evaluation(NamedTuple):
    """One call of the loss, and its gradient with respect to the model's outputs."""

    result: tuple[Any, ...]  # what the loss returned, with the loss itself detached
    gradients: list[Outputs]  # of each sample, as they count in the whole pass
    scale: float  # by which Megatron multiplies this micro-batch's loss


class OtherInputsError(Exception):
    """The loss also depends on something that is trained, beside the model's outputs."""


def differentiate(
    adapter: BatchAdapter, loss: Loss, micro_batch: MicroBatch, outputs: Sequence[Outputs], count: int
) -> Evaluation:
    """Call the loss on one of `count` micro-batches, and return its gradient for each sample's outputs."""
    import torch

    leaves = [
        {name: values.detach().requires_grad_(values.is_floating_point()) for name, values in sample.items()}
        for sample in outputs
    ]
    inputs = [leaf for sample in leaves for leaf in sample.values() if leaf.requires_grad]
    with torch.enable_grad():
        value, *rest = adapter.evaluate(loss, micro_batch, leaves)
        # Megatron divides by the number of micro-batches, unless the loss returns a token count for it to divide by.
        scale = 1.0 if len(rest) == 2 else 1 / count
        if _has_other_leaves(value, inputs):
            raise OtherInputsError("it depends on trained tensors other than the model's outputs")
        if value.requires_grad:
            gradients = torch.autograd.grad(value * scale, inputs, allow_unused=True)
            by_leaf = dict(zip(map(id, inputs), gradients, strict=True))
        else:
            by_leaf = {}
    by_sample = [
        {name: grad for name, leaf in sample.items() if (grad := by_leaf.get(id(leaf))) is not None}
        for sample in leaves
    ]
    return Evaluation((value.detach(), *rest), by_sample, scale)


def surrogate(outputs: Sequence[Outputs], gradients: Sequence[Outputs], scale: float = 1.0) -> Tensor:
    """Return a loss whose gradient for these outputs is the given one times `scale`, and otherwise zero."""
    import torch

    pairs = [
        (sample[name], grad) for sample, grads in zip(outputs, gradients, strict=True) for name, grad in grads.items()
    ]
    if not pairs:
        return next(values for values in outputs[0].values() if values.is_floating_point()).sum() * 0
    values, weights = (torch.cat([tensor.flatten() for tensor in column]) for column in zip(*pairs, strict=True))
    return (values * weights).sum() * scale


def are_close(expected: Sequence[Outputs], actual: Sequence[Outputs]) -> bool:
    """Return whether two sets of gradients are equal within the rounding of their dtype. A missing one is zero."""
    import torch

    pairs = [
        (left.get(name), right.get(name))
        for left, right in zip(expected, actual, strict=True)
        for name in {*left, *right}
    ]
    if not pairs:
        return True
    filled = [[torch.zeros_like(a if a is not None else b) if x is None else x for x in (a, b)] for a, b in pairs]
    tolerance = max(LEAST_TOLERANCE, *(4 * torch.finfo(first.dtype).eps for first, _ in filled))
    first, second = (
        torch.cat([tensor.flatten() for tensor in column]).double() for column in zip(*filled, strict=True)
    )
    if not first.isfinite().equal(second.isfinite()):
        return False
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return bool((first - second).norm() <= tolerance * first.norm())


def is_zero(gradients: Sequence[Outputs]) -> bool:
    """Return whether every element of these gradients is exactly zero."""
    import torch

    tensors = [tensor.flatten() for sample in gradients for tensor in sample.values()]
    return not (tensors and torch.cat(tensors).any())


def outside(span: slice, outputs: Outputs) -> Outputs:
    """Return a sample's outputs, or their gradients, without those of its response."""
    import torch

    return {name: torch.cat([values[: span.start], values[span.stop :]]) for name, values in outputs.items()}


def numbers_in(result: object) -> Iterator[float]:
    """Yield the scalars in what a loss returns, which are its metrics."""
    if isinstance(result, int | float) or getattr(result, "ndim", None) == 0:
        yield float(result)  # type: ignore[arg-type]
    elif isinstance(result, Mapping | list | tuple):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from numbers_in(part)
    elif isinstance(values := getattr(result, "values", None), list):  # verl's Metric
        yield from numbers_in(values)


def without_data(loss: Loss) -> Loss:
    """Return the loss without the micro-batch that it was made for, which can then be freed."""
    assert isinstance(loss, functools.partial)
    return functools.partial(loss.func, *loss.args, **(loss.keywords | {"data": None}))


def name_of(loss: Loss) -> str:
    """Return the name of the job's loss function, which a trainer may have put inside one of its own."""
    while isinstance(loss, functools.partial):
        loss = loss.keywords.get("loss_function") or loss.func
    return next(map(origins.name_of, origins.functions_behind(loss)), repr(loss))


def _has_other_leaves(value: Tensor, leaves: list[Tensor]) -> bool:
    """Return whether the value's autograd graph reaches a leaf tensor other than these."""
    expected, seen, waiting = set(map(id, leaves)), set(), [value.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and id(node.variable) not in expected:
                return True
            waiting += (following for following, _ in node.next_functions)
    return False
