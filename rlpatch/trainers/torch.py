"""What the trainers' adapters need of torch: the process group, the device and the compiler."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rlpatch import seams
from rlpatch.core import Site, Upstream, UpstreamCall
from rlpatch.core.votes import Peers
from rlpatch.seams import Group, Position
from rlpatch.telemetry.process_group import compute_device

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

C10D = "torch.distributed.distributed_c10d"


def _group(_: UpstreamCall) -> Group:
    c10d: Any = sys.modules[C10D]
    store = c10d._get_default_store()
    return Group(c10d.get_rank(), lambda key, value: store.compare_set(key, "", value).decode())


def find_peers() -> Peers | None:
    """Return this rank's place in the default process group, or None if there are no other ranks yet."""
    c10d: Any = sys.modules.get(C10D)
    if not (hasattr(c10d, "is_initialized") and c10d.is_initialized() and c10d.get_world_size() > 1):
        return None
    return Peers(c10d.get_rank(), c10d.get_world_size(), c10d._get_default_store())


def data_parallel_position(sequence_parallel_size: int = 1) -> Position:
    """Return this rank's position in a job with only data and sequence parallelism, as on FSDP."""
    rank = sys.modules[C10D].get_rank()
    dp, cp = divmod(rank, sequence_parallel_size)
    return Position(rank, dp=dp, cp=cp)


def parameter_count(modules: Iterable[Module]) -> int:
    """Return the number of parameter elements that this rank holds."""
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def on_device(tensor: Tensor) -> Tensor:
    """Return a copy on this rank's device, as the trainers make of each micro-batch."""
    moved = tensor.to(compute_device())
    return tensor.clone() if moved is tensor else moved


def is_compiling() -> bool:
    """Return whether `torch.compile` is tracing the current call."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_compiling() is True


TORCH = Upstream(
    "torch", "torch", seams.JOIN_GROUP.at(Site(f"{C10D}:init_process_group", read=_group)), bypass=is_compiling
)
