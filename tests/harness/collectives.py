"""Record a rank's collectives by process group. gloo lets some mismatches pass that would hang NCCL."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# Methods of torch's ProcessGroup. Not every release has all of them.
COLLECTIVES = (
    *("allgather", "_allgather_base", "all_gather_single", "allgather_coalesced", "allgather_into_tensor_coalesced"),
    *("all_gather_single_coalesced", "allreduce", "allreduce_coalesced", "alltoall", "alltoall_base"),
    *("all_to_all_single", "barrier", "broadcast", "gather", "reduce", "scatter", "reduce_scatter"),
    *("_reduce_scatter_base", "reduce_scatter_single", "reduce_scatter_tensor_coalesced"),
    "reduce_scatter_single_coalesced",
)
TRANSFERS = ("send", "recv")  # between two ranks, so a group's members need not match
UNEVEN = ("alltoall", "alltoall_base", "all_to_all_single", "gather", "scatter")  # sizes may differ by rank

Sequences = Mapping[str, Sequence[str]]

_calls: dict[str, list[str]] = defaultdict(list)


@functools.cache
def record() -> None:
    """Record every collective that this process runs from now on."""
    from torch.distributed import ProcessGroup

    for name in (*COLLECTIVES, *TRANSFERS):
        if hasattr(ProcessGroup, name):
            setattr(ProcessGroup, name, _recording(name, getattr(ProcessGroup, name)))


def sequences() -> dict[str, list[str]]:
    """Return, for each group, what this process has run on it since `record()`."""
    return {group: list(calls) for group, calls in _calls.items()}


def used_groups() -> list[str]:
    """Return the groups that this process has used. On a GPU, each costs a communicator.

    gloo counts collectives itself, also those made from C++. Transfers are seen only after `record()`.
    """
    from torch.distributed.distributed_c10d import _world

    counted = (group for group in _world.pg_names if group._get_sequence_number_for_group() > 0)
    return sorted({*_calls, *map(_name_of, counted)})


def mismatches(by_rank: Sequence[Sequences]) -> list[str]:
    """Return the first difference in each group whose members ran different collectives."""
    differences = []
    for group in sorted({group for rank in by_rank for group in rank}):
        members = map(int, group.rpartition(" of ranks ")[2].split(","))
        (first, expected), *others = ((rank, [*by_rank[rank].get(group, ()), "nothing more"]) for rank in members)
        for rank, calls in others:
            if calls != expected:
                at = next(index for index, pair in enumerate(zip(expected, calls, strict=False)) if pair[0] != pair[1])
                differences.append(
                    f"{group}, collective {at}: rank {first} ran {expected[at]}, and rank {rank} {calls[at]}"
                )
                break
    return differences


def _recording(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def run(group: Any, *args: Any, **kwargs: Any) -> Any:
        calls = _calls[_name_of(group)]
        if name in COLLECTIVES:
            calls.append(name if name in UNEVEN else f"{name}({', '.join(_describe([*args, *kwargs.values()]))})")
        return method(group, *args, **kwargs)

    return run


def _describe(argument: Any) -> list[str]:
    if isinstance(argument, list | tuple):
        return [text for item in argument for text in _describe(item)]
    if hasattr(argument, "numel"):
        return [f"{argument.numel()} {argument.dtype}"]
    return [str(argument.reduceOp.op)] if hasattr(argument, "reduceOp") else []


def _name_of(group: Any) -> str:
    from torch.distributed import get_process_group_ranks

    return f"{group.group_desc} {group.group_name} of ranks {','.join(map(str, get_process_group_ranks(group)))}"
