"""Give custom autograd functions the real logits in place of a lazy tensor.

`torch.autograd.Function.apply` skips `__torch_function__`, so its arguments are converted on the way in.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

# `Function.apply` calls on to this class, even where it was looked up long ago, as in `scale = Scale.apply`.
_BASE: Any = torch.autograd.function._SingleLevelFunction
_lock = threading.RLock()  # backward's thread may free the last owner
_owners: set[int] = set()


def convert_arguments_while_alive(owner: object, convert: Callable[[Any, type], Any]) -> None:
    """Pass each argument of every `Function.apply` through `convert(argument, function)`, while `owner` is alive.

    torch's own `apply` is back once the last owner has been freed.
    """

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        converted = {name: convert(argument, function) for name, argument in kwargs.items()}
        return super(_BASE, function).apply(*(convert(argument, function) for argument in args), **converted)

    with _lock:
        _owners.add(id(owner))
        _BASE.apply = classmethod(torch.compiler.disable(apply, recursive=False))
    weakref.finalize(owner, _forget, id(owner))


def _forget(owner: int) -> None:
    with _lock:
        _owners.discard(owner)
        if not _owners and "apply" in vars(_BASE):
            del _BASE.apply
