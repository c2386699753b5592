"""Count and remove the C++ hooks that collectives leave on tensors. Python cannot list them."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

WARNING = "an autograd kernel was not registered"


def count(parameter: Tensor) -> int:
    """Return how many hooks have leaked on a parameter, by running them and counting their warnings.

    Its `.grad` is not touched.
    """
    import torch

    own_hooks = parameter._backward_hooks or {}
    set_aside = dict(own_hooks)  # the user's hooks must not see a gradient that is not real
    own_hooks.clear()
    try:
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.autograd.grad(parameter, parameter, parameter.new_zeros(()).expand(parameter.shape))
    finally:
        own_hooks.update(set_aside)
    return sum(WARNING in str(warning.message) for warning in seen)


def remove(parameters: Iterable[Tensor]) -> int:
    """Remove the leaked hooks, and return how many there were."""
    removed = 0
    for parameter in filter(_can_probe, parameters):
        if leaked := count(parameter):
            # The setter empties the C++ list, then adds back the hooks that came from Python.
            parameter._backward_hooks = parameter._backward_hooks
            removed += leaked
    return removed


def live_parameters() -> list[Tensor]:
    """Return every plain `torch.nn.Parameter` in this process."""
    import torch

    return [obj for obj in gc.get_objects() if type(obj) is torch.nn.Parameter]


def _can_probe(parameter: Tensor) -> bool:
    import torch

    # A subclass such as DTensor might answer the probe with a collective.
    plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided and not parameter.is_meta
    # FSDP swaps a flat parameter's data for a shard, while autograd still expects the whole.
    return bool(plain and parameter.requires_grad and parameter.is_leaf and not hasattr(parameter, "_is_flat_param"))
