"""Who else might still read a tensor's memory."""

import contextlib
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.autograd import graph


def is_sole_holder(tensor: Tensor) -> bool:
    """No other tensor shares its storage. That proves nothing unless the caller made `tensor` and kept it private."""
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) <= 2)  # the tensor, and `storage` itself


def saves_through_hooks() -> bool:
    """As under checkpointing or `save_on_cpu`. Autograd then no longer notices that a saved tensor was changed."""
    try:
        with graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def saving_plainly() -> AbstractContextManager[object]:
    """For work that a checkpoint must not count, since its second run will not repeat it."""
    return graph.saved_tensors_hooks(Tensor.detach, lambda x: x) if saves_through_hooks() else contextlib.nullcontext()
