"""This process's place in torch's default process group. Without a group it is rank 0 of 1."""

import sys
from typing import TYPE_CHECKING, Any

from rlpatch.telemetry.device import cuda_in_use

if TYPE_CHECKING:
    import torch


def _distributed() -> Any:
    dist: Any = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def rank() -> int:
    """Return this process's global rank."""
    return int(dist.get_rank()) if (dist := _distributed()) else 0


def size() -> int:
    """Return the number of ranks in the job."""
    return int(dist.get_world_size()) if (dist := _distributed()) else 1


def compute_device() -> "torch.device":
    """Return the current CUDA device if CUDA is in use, or else the CPU."""
    device_type, cuda = sys.modules["torch"].device, cuda_in_use()
    return device_type("cuda", cuda.current_device()) if cuda else device_type("cpu")


def post(notice: str) -> None:
    """Leave a notice in the group's store. Neither this nor `is_posted` waits for a rank."""
    if size() > 1:
        _distributed().distributed_c10d._get_default_store().set(f"rlpatch/{notice}", "")


def is_posted(notice: str) -> bool:
    """Return whether any rank has posted this notice. With one rank it never has."""
    return size() > 1 and bool(_distributed().distributed_c10d._get_default_store().check([f"rlpatch/{notice}"]))
