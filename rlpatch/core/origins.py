"""Tell whose code a frame or a function is: the job's own, a trainer's, or a library's."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType

TRAINERS = {"verl", "skyrl"}
# Libraries keep state from one call to the next, but none that depends on which samples they were given.
LIBRARIES = {
    *("torch", "torchvision", "triton", "numpy", "einops", "tensordict", "pyvers", "omegaconf", "hydra", "ray"),
    *("megatron", "mbridge", "transformer_engine", "apex", "flash_attn", "flash_attn_interface", "deep_ep"),
    *("fla", "mamba_ssm", "causal_conv1d", "liger_kernel", "modelopt", "transformers", "peft", "nvtx", "sympy"),
    *("rlpatch", "wrapt", "packaging", "typing_extensions", "jaxtyping", "loguru", "codetiming", "transfer_queue"),
}


def package_of(code: FrameType | FunctionType) -> str:
    """Return the top-level package that the code was written in. `functools.wraps` does not change that."""
    return module_of(code).partition(".")[0]


def module_of(code: FrameType | FunctionType) -> str:
    """Return the name of the module that the code was written in."""
    names = code.f_globals if isinstance(code, FrameType) else code.__globals__
    return str(names.get("__name__", ""))


def is_standard(package: str) -> bool:
    """Return whether the package comes with Python. `namedtuple` compiles each class in a module of its own."""
    return package in sys.stdlib_module_names or package.startswith("namedtuple_")


def is_library(code: FrameType | FunctionType) -> bool:
    """Return whether the code is neither the trainer's nor the job's own."""
    package = package_of(code)
    return package in LIBRARIES or is_standard(package)


def name_of(code: FrameType | FunctionType) -> str:
    """Return `module.function`, for a message."""
    body = code.f_code if isinstance(code, FrameType) else code.__code__
    return f"{module_of(code)}.{getattr(body, 'co_qualname', body.co_name)}"


def functions_behind(target: object) -> Iterator[FunctionType]:
    """Yield the Python functions that a call of `target` goes through, from the outermost wrapper inwards."""
    seen = set()
    while target is not None and id(target) not in seen:
        seen.add(id(target))
        if isinstance(target, functools.partial):
            target = target.func
        elif inspect.ismethod(target):
            target = target.__func__
        elif isinstance(target, FunctionType):
            yield target
            target = vars(target).get("__wrapped__")
        else:
            call = inspect.getattr_static(type(target), "__call__", None)
            target = call if isinstance(call, FunctionType) else getattr(target, "__wrapped__", None)
