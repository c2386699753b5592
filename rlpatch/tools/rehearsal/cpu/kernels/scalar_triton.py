"""Run a simple Triton kernel's own Python on CPU tensors, one program after another.

It has what the kernels of vLLM's rejection sampler use. So a rehearsal accepts and rejects drafts by vLLM's own code.
"""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_program: list[int] = []


@dataclass(frozen=True)
class _Pointer:
    """One place in a tensor's memory, or a block of them."""

    memory: Tensor
    offset: Any = 0

    def __add__(self, offset: Any) -> "_Pointer":
        return _Pointer(self.memory, self.offset + offset)

    def __sub__(self, offset: Any) -> "_Pointer":
        return _Pointer(self.memory, self.offset - offset)

    @property
    def dtype(self) -> SimpleNamespace:
        return SimpleNamespace(element_ty=self.memory.dtype)


def _load(pointer: _Pointer, mask: Tensor | None = None, other: float = 0) -> Tensor:
    if mask is None:
        return pointer.memory[pointer.offset].clone()
    return torch.where(mask, pointer.memory[pointer.offset * mask], other)


def _store(pointer: _Pointer, value: Any, mask: Tensor | None = None) -> None:
    pointer.memory[pointer.offset if mask is None else pointer.offset[mask]] = torch.as_tensor(value).to(
        pointer.memory.dtype
    )


LANGUAGE = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("int32", "float32", "float64", "arange", "where", "zeros")},
    program_id=_program.__getitem__,
    load=_load,
    store=_store,
    full=lambda shape, value, dtype: torch.full(shape, value, dtype=dtype),
    max=lambda values, axis, return_indices: values.max(axis) if return_indices else values.amax(axis),
    maximum=lambda values, least: torch.as_tensor(values).clamp(min=least),
    minimum=lambda values, most: torch.as_tensor(values).clamp(max=most),
)


class Kernel:
    """A function that was written for `triton.jit`, to be launched as `kernel[grid](...)`."""

    def __init__(self, function: FunctionType) -> None:
        self.arg_names = list(inspect.signature(function).parameters)
        self._function = FunctionType(function.__code__, {"tl": LANGUAGE}, argdefs=function.__defaults__)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            arguments = dict(zip(self.arg_names, args, strict=False)) | kwargs
            arguments |= {name: _Pointer(value.view(-1)) for name, value in arguments.items() if torch.is_tensor(value)}
            for program in itertools.product(*map(range, grid)):
                _program[:] = program
                self._function(**arguments)

        return launch
