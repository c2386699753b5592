"""This process among the ranks of its job. Outside a process group, it is alone."""

import sys
from typing import Any

from rlpatch.telemetry.device import cuda_in_use


def _distributed() -> Any:
    dist: Any = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def rank() -> int:
    return int(dist.get_rank()) if (dist := _distributed()) else 0


def size() -> int:
    return int(dist.get_world_size()) if (dist := _distributed()) else 1


def compute_device() -> Any:
    torch, cuda = sys.modules["torch"], cuda_in_use()
    return torch.device("cuda", cuda.current_device()) if cuda else torch.device("cpu")


def post(notice: str) -> None:
    """Leave a notice in the group's store. Neither this nor `is_posted` waits for a rank."""
    if size() > 1:
        _distributed().distributed_c10d._get_default_store().set(f"rlpatch/{notice}", "")


def is_posted(notice: str) -> bool:
    return size() > 1 and bool(_distributed().distributed_c10d._get_default_store().check([f"rlpatch/{notice}"]))
