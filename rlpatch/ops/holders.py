"""Find out whether other code may still read a tensor's memory."""

import contextlib
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.autograd import graph


def is_sole_holder(tensor: Tensor) -> bool:
    """Return whether no other tensor shares this tensor's storage.

    Other references to the tensor itself are not counted, so the caller must have made it and kept it private.
    """
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) <= 2)  # the tensor, and `storage` itself


def saves_through_hooks() -> bool:
    """Return whether saved-tensor hooks are active, as under checkpointing or `save_on_cpu`.

    Autograd then no longer notices that a saved tensor was changed in place.
    """
    try:
        with graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def saving_plainly() -> AbstractContextManager[object]:
    """Return a context that hides saved tensors from an enclosing checkpoint, whose second run will not save them."""
    return graph.saved_tensors_hooks(Tensor.detach, lambda x: x) if saves_through_hooks() else contextlib.nullcontext()
