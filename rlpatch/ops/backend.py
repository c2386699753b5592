"""Choose between the Triton kernels and plain torch. The kernels must first agree with plain torch."""

import functools
import importlib
import os
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlpatch.ops import plain

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass
class _Choice:
    refusal: str | None = None  # why the kernels are not used; it never clears
    agreed: list[Any] = field(default_factory=list)  # the groups that have compared verdicts


choice = _Choice()


def for_logits(logits: Tensor, group: Any) -> Any:
    """A module with `statistics` and `gradient`."""
    usable = settle(logits.device, group) is None and logits.dtype in DTYPES and logits.stride(-1) == 1
    return _kernels() if usable else plain


def settle(device: torch.device, group: Any) -> str | None:
    """Why the kernels are not used, if so. The first call with each group is a collective on it."""
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "there is no GPU"
    choice.refusal = choice.refusal or _verdict(device)
    if group is not None and group not in choice.agreed:
        choice.agreed.append(group)
        refusals = torch.tensor([int(bool(choice.refusal))], device=device)
        dist.all_reduce(refusals, group=group)
        if refusals.item():
            choice.refusal = choice.refusal or "another rank cannot use the kernel"
    return choice.refusal


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("rlpatch.ops.triton_kernels")


@functools.cache
def _verdict(device: torch.device) -> str | None:
    try:
        problem = disagreement(_kernels(), device)
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    except Exception as error:
        problem = f"the kernel failed ({type(error).__name__}: {str(error).strip()[:200]})"
    if problem:
        warnings.warn(f"rlpatch uses plain torch for log-probs: {problem}", stacklevel=1)
    return problem


def disagreement(kernels: Any, device: torch.device, width: int = 9008) -> str | None:
    """Run both on rows that span several blocks, peak late and hold -inf. The global generator is left alone."""
    generator = torch.Generator().manual_seed(0)
    values, terms = 4 * torch.randn(4, width, generator=generator), torch.randn(4, 4, generator=generator)
    values[1, : width // 2], values[2, -1] = -torch.inf, 40
    scale, labels = torch.tensor([1, 0.5, 1.4, 2], device=device), torch.tensor([0, width - 1, 7, 5000], device=device)
    for dtype in DTYPES:
        results = []
        for each in (plain, kernels):
            logits, own_terms = values.to(device, dtype, copy=True), terms.to(device, copy=True)
            summary = logits.new_empty((3, 4), dtype=torch.float32)
            each.statistics(logits, scale, summary)
            own_terms[0] = summary[0]
            each.gradient(logits, scale, own_terms, labels, True, logits)
            results.append((summary, logits.float()))
        tolerances = (1e-4, max(1e-4, 2 * torch.finfo(dtype).eps))
        for name, expected, got, tolerance in zip(("forward", "backward"), *results, tolerances, strict=True):
            if not torch.allclose(got, expected, rtol=tolerance, atol=1e-5):
                return f"the kernel's {name} pass is off by {(got - expected).abs().max():.1e} in {dtype}"
    return None
