"""Choose between the Triton kernels and plain torch. The kernels must first agree with plain torch.

Each process chooses for itself, and may change its mind in mid-run: neither makes a collective.
"""

import functools
import importlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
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
    """Why the kernels are not used, if so."""
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "there is no GPU"
    choice.refusal = choice.refusal or _verdict(device)
    return choice.refusal


def _run(name: str, logits: Tensor, divisions: Sequence[Division], *arguments: Any) -> None:
    if refusal(logits.device) is None and logits.dtype in DTYPES and logits.stride(-1) == 1 and len(divisions) < 2:
        try:
            getattr(_kernels(), name)(logits, divisions, *arguments)
            return
        except Exception as error:  # from compiling or launching, so nothing has been written
            choice.refusal = _warn(_failure(error))
    getattr(plain, name)(logits, divisions, *arguments)


statistics, gradient = functools.partial(_run, "statistics"), functools.partial(_run, "gradient")


def _failure(error: Exception) -> str:
    return f"the kernel failed ({type(error).__name__}: {str(error).strip()[:200]})"


def _warn(problem: str) -> str:
    warnings.warn(f"rlpatch uses plain torch for log-probs: {problem}", stacklevel=1)
    return problem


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
        problem = _failure(error)
    return problem and _warn(problem)


def disagreement(kernels: Any, device: torch.device, width: int = 9008) -> str | None:
    """Run both on rows that span several blocks, peak late and hold -inf. The global generator is left alone."""
    generator = torch.Generator().manual_seed(0)
    values, terms = 4 * torch.randn(4, width, generator=generator), torch.randn(4, 4, generator=generator)
    values[1, : width // 2], values[2, -1] = -torch.inf, 40
    by, labels = torch.tensor([1, 0.5, 1.4, 2], device=device), torch.tensor([0, width - 1, 7, 5000], device=device)
    for dtype in DTYPES:
        results, divisions = [], [Division(by, dtype)]
        for each in (plain, kernels):
            logits, own_terms = values.to(device, dtype, copy=True), terms.to(device, copy=True)
            summary = logits.new_empty((3, 4), dtype=torch.float32)
            each.statistics(logits, divisions, summary)
            own_terms[0] = summary[0]
            each.gradient(logits, divisions, own_terms, labels, True, logits)
            results.append((summary, logits.float()))
        tolerances = (1e-4, max(1e-4, 2 * torch.finfo(dtype).eps))
        for name, expected, got, tolerance in zip(("forward", "backward"), *results, tolerances, strict=True):
            if not torch.allclose(got, expected, rtol=tolerance, atol=1e-5):
                return f"the kernel's {name} pass is off by {(got - expected).abs().max():.1e} in {dtype}"
    return None
