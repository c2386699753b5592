"""Collectives, process groups and autograd: the sites that every trainer and bridge shares."""

import sys
from collections.abc import Iterable
from typing import Any

from rlpatch import seams
from rlpatch.core import Site, Upstream, UpstreamCall
from rlpatch.core.votes import Peers
from rlpatch.seams import Group, Position
from rlpatch.telemetry.process_group import compute_device

C10D = "torch.distributed.distributed_c10d"


def _collective(name: str, written: str, releases: str = "") -> Site[str]:
    return Site(f"{C10D}:{name}", releases, takes=written, read=lambda _: written)


def _blocks(call: UpstreamCall) -> bool:
    return not call.argument("async_op")


def _group(_: UpstreamCall) -> Group:
    c10d: Any = sys.modules[C10D]
    store = c10d._get_default_store()
    return Group(c10d.get_rank(), lambda key, value: store.compare_set(key, "", value).decode())


def find_peers() -> Peers | None:
    c10d: Any = sys.modules.get(C10D)
    if not (hasattr(c10d, "is_initialized") and c10d.is_initialized() and c10d.get_world_size() > 1):
        return None
    return Peers(c10d.get_rank(), c10d.get_world_size(), c10d._get_default_store())


def data_parallel_position(sequence_parallel_size: int = 1) -> Position:
    rank = sys.modules[C10D].get_rank()
    dp, cp = divmod(rank, sequence_parallel_size)
    return Position(rank, dp=dp, cp=cp)


def parameter_count(modules: Iterable[Any]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def on_device(tensor: Any) -> Any:
    """Return a copy on this rank's device, as the trainers make of each micro-batch."""
    moved = tensor.to(compute_device())
    return tensor.clone() if moved is tensor else moved


def _on_own_device(call: UpstreamCall) -> bool:
    cuda, device = sys.modules["torch.cuda"], call.argument("device")
    return device is None or not cuda.is_initialized() or cuda._get_device_index(device, True) == cuda.current_device()


def is_compiling() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_compiling() is True


TORCH = Upstream(
    "torch",
    "torch",
    {
        **seams.JOIN_GROUP.at(Site(f"{C10D}:init_process_group", read=_group)),
        # Not isend or irecv: they leak nothing, and P2POp recognises them by identity.
        **seams.COLLECTIVE.at(
            _collective("broadcast", "tensor"),
            _collective("all_reduce", "tensor"),
            _collective("all_reduce_coalesced", "tensors"),
            _collective("reduce", "tensor"),
            _collective("scatter", "tensor"),
            _collective("gather", "gather_list"),
            _collective("all_gather", "tensor_list"),
            _collective("all_gather_into_tensor", "output_tensor"),
            _collective("all_gather_single", "output_tensor", ">=2.13"),
            _collective("reduce_scatter", "output"),
            _collective("reduce_scatter_tensor", "output"),
            _collective("reduce_scatter_single", "output", ">=2.13"),
            _collective("all_to_all", "output_tensor_list"),
            _collective("all_to_all_single", "output"),
        ),
        # Not the others: a weight sync makes several of those for each parameter, and they are its work.
        **seams.BARRIER.at(
            *(Site(f"{C10D}:{name}", takes="async_op", read=_blocks) for name in ("barrier", "all_reduce"))
        ),
        **seams.AUTOGRAD.at(Site("torch.autograd:backward")),
        **seams.GRAD_NORM.at(
            Site("torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel.clip_grad_norm_"),
        ),
        **seams.CLEANUP.at(Site("torch.cuda.memory:empty_cache")),
        **seams.READ_MEMORY.at(Site("torch.cuda.memory:memory_stats_as_nested_dict", "", "device", _on_own_device)),
        **seams.RESET_PEAK.at(Site("torch.cuda.memory:reset_peak_memory_stats", "", "device", _on_own_device)),
    },
    bypass=is_compiling,
)
