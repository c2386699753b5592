"""Plain-torch implementations of the compiled kernels beneath Transformer Engine, megatron-core and the trainers.

Each has the name and signature of the kernel that it replaces. It raises if it is given an argument that would change
the real kernel's result, and that it does not implement.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from rlpatch.tools.rehearsal.cpu import memory

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class NoSubstituteError(NotImplementedError):
    """The job called a GPU kernel, or used an option of one, that has no CPU implementation here."""


def refuse(kernel: str, **arguments: object) -> None:
    """Raise if any of these arguments is set, which means anything but None, False or 0."""
    for name, value in arguments.items():
        if value is not None and (not isinstance(value, int | float) or value):
            raise NoSubstituteError(f"the rehearsal's CPU substitute for {kernel} does not implement `{name}`")


def without_scratch_space(kernel: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Count only the tensors that a kernel returns as device memory. The real one makes no copies in fp32."""

    @functools.wraps(kernel)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        call = functools.partial(kernel, *args, **kwargs)
        return live.run_kernel(call) if (live := memory.counter()) else call()

    return run
