"""Choose between the Triton kernels and plain torch. The kernels must first agree with plain torch.

Each process chooses for itself, and may fall back in mid-run, since neither implementation makes a collective.
"""

import functools
import importlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rlpatch.ops import plain
from rlpatch.ops.division import Division

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass
class _Choice:
    refusal: str | None = None  # why the kernels are not used; it never clears


choice = _Choice()


def refusal(device: torch.device) -> str | None:
    """Return why the Triton kernels are not used on this device, or None if they are."""
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "there is no GPU"
    choice.refusal = choice.refusal or _self_test(device)
    return choice.refusal


def _run(name: str, logits: Tensor, divisions: Sequence[Division], *arguments: Any) -> None:
    """Call the kernel of that name where it can take these logits, and otherwise its twin in `plain`."""
    if refusal(logits.device) is None and logits.dtype in DTYPES and logits.stride(-1) == 1 and len(divisions) < 2:
        try:
            getattr(_kernels(), name)(logits, divisions, *arguments)
            return
        except Exception as error:  # from compiling or launching, so nothing has been written
            choice.refusal = _warn_of_fallback(_describe_failure(error))
    getattr(plain, name)(logits, divisions, *arguments)


statistics, gradient = functools.partial(_run, "statistics"), functools.partial(_run, "gradient")


def _describe_failure(error: Exception) -> str:
    return f"the kernel failed ({type(error).__name__}: {str(error).strip()[:200]})"


def _warn_of_fallback(problem: str) -> str:
    warnings.warn(f"rlpatch uses plain torch for log-probs: {problem}", stacklevel=1)
    return problem


@functools.cache
def _kernels() -> ModuleType:
    return importlib.import_module("rlpatch.ops.triton_kernels")


@functools.cache
def _self_test(device: torch.device) -> str | None:
    """Test the kernels once on this device, and return what is wrong with them, or None."""
    try:
        problem = disagreement(_kernels(), device)
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    except Exception as error:
        problem = _describe_failure(error)
    return problem and _warn_of_fallback(problem)


def disagreement(kernels: ModuleType, device: torch.device, width: int = 9008) -> str | None:
    """Return how the kernels' results differ from plain torch's, or None if they agree.

    The test rows span several blocks, have their maximum at the end, and contain -inf. The global random generator is
    left alone.
    """
    generator = torch.Generator().manual_seed(0)
    values, terms = 4 * torch.randn(4, width, generator=generator), torch.randn(4, 4, generator=generator)
    values[1, : width // 2], values[2, -1] = -torch.inf, 40
    divisors, labels = (
        torch.tensor([1, 0.5, 1.4, 2], device=device),
        torch.tensor([0, width - 1, 7, 5000], device=device),
    )
    has_slope = True  # as with an entropy term in the loss
    for dtype in DTYPES:
        results, divisions = [], [Division(divisors, dtype)]
        for implementation in (plain, kernels):
            logits, row_terms = values.to(device, dtype, copy=True), terms.to(device, copy=True)
            summary = logits.new_empty((3, 4), dtype=torch.float32)
            implementation.statistics(logits, divisions, summary)
            row_terms[0] = summary[0]
            implementation.gradient(logits, divisions, row_terms, labels, has_slope, logits)
            results.append((summary, logits.float()))
        tolerances = (1e-4, max(1e-4, 2 * torch.finfo(dtype).eps))
        for name, expected, actual, tolerance in zip(("forward", "backward"), *results, tolerances, strict=True):
            if not torch.allclose(actual, expected, rtol=tolerance, atol=1e-5):
                return f"the kernel's {name} pass is off by {(actual - expected).abs().max():.1e} in {dtype}"
    return None
