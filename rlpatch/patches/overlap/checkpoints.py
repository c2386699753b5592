"""Save and load a bucketed optimizer's state in the layout that it has without overlap.

Megatron's `dp_reshardable` format has one tensor for each gradient bucket, and each rank writes its slices of those.
Here the same slices get the key and offset that they have in the unbucketed tensor, so nothing is gathered or copied.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rlpatch.core import Call, HookPoint, Site, UpstreamCall, raising_errors
from rlpatch.core.bindings import swapped
from rlpatch.planning.padding import rounded_up
from rlpatch.seams import OWN_BUCKETS

if TYPE_CHECKING:
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBuffer
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer, Range
    from torch import Tensor, dtype

OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
ALIGNMENT = 64  # of a parameter's start


@dataclass
class _Unbucketed:
    """The layout that one buffer has without overlap.

    Even then, an embedding that pipeline stages share has a bucket of its own.
    """

    places: dict[Tensor, tuple[int, int, int]]  # by parameter: its bucket, its start in that, and the gap after it
    sizes: list[int]

    @classmethod
    def of(cls, buffer: _ParamAndGradBuffer) -> _Unbucketed:
        """Lay out the buffer's parameters in their order, as Megatron would with no bucket size."""
        spans = sorted(buffer.param_index_map.items(), key=lambda item: item[1][0])
        layout = cls({}, [0])
        for number, (parameter, (start, end, _)) in enumerate(spans):
            is_alone, is_last = getattr(parameter, "shared_embedding", False), number + 1 == len(spans)
            gap = 0 if is_alone or is_last else -(end - start) % ALIGNMENT
            layout.places[parameter] = len(layout.sizes) - 1, layout.sizes[-1], gap
            layout.sizes[-1] += end - start + gap
            if not is_last and (is_alone or getattr(spans[number + 1][0], "shared_embedding", False)):
                layout.sizes.append(0)
        return layout

    def padded_sizes(self, buffer: _ParamAndGradBuffer) -> list[int]:
        """Return each bucket's size with the padding that lets it divide among the DP ranks."""
        for_bandwidth = 2**16 if getattr(buffer.ddp_config, "pad_buckets_for_high_nccl_busbw", False) else 1
        return [rounded_up(size, math.lcm(buffer.data_parallel_world_size, 128, for_bandwidth)) for size in self.sizes]

    def slices(self, parameter: Tensor, part: Range, tensors: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield this rank's part of a parameter's state at its new place, and any gap that follows that part."""
        bucket, start, gap = self.places[parameter]

        def moved(offset: int, padding: int) -> dict[str, Any]:
            relocated = {"padding": type(tensors["padding"])(bool(padding))}
            for name, shard in tensors.items():
                if hasattr(shard, "global_offset"):
                    data = shard.data.new_zeros(padding) if padding else shard.data
                    key = re.sub(r"bucket_idx_\d+", f"bucket_idx_{bucket}", shard.key)
                    shapes = {"local_shape": tuple(data.shape), "global_shape": (self.sizes[bucket],)}
                    relocated[name] = replace(shard, key=key, data=data, global_offset=(offset,), **shapes)
            return tensors | relocated

        yield moved(start + part.start, 0)
        if gap and part.end == parameter.numel():
            yield moved(start + part.end, gap)


def _is_ours(optimizer: DistributedOptimizer) -> bool:
    return any(vars(buffer).get(OWN_BUCKETS) for buffer in optimizer.buffers)


def _sizes(optimizer: DistributedOptimizer, *, padded: bool) -> list[dict[tuple[dtype, dtype], list[int]]]:
    layouts = [(buffer, _Unbucketed.of(buffer)) for buffer in optimizer.buffers]
    return [
        dict.fromkeys(dtypes, layout.padded_sizes(buffer) if padded else layout.sizes)
        for dtypes, (buffer, layout) in zip(optimizer.per_bucket_numel, layouts, strict=True)
    ]


@raising_errors
def shard_without_buckets(call: UpstreamCall) -> object:
    """Return the optimizer's sharded state, with every slice at the place that it has without buckets."""
    optimizer, state = call.args[0], call.proceed()
    if not _is_ours(optimizer):
        return state
    state["per_bucket_numel"].data = _sizes(optimizer, padded=True)
    state["per_bucket_numel_unpadded"].data = _sizes(optimizer, padded=False)
    for index, (buffer, by_dtype) in enumerate(zip(optimizer.buffers, optimizer.gbuf_ranges, strict=True)):
        layout, (ranges,), (buckets,) = _Unbucketed.of(buffer), by_dtype.values(), state[index].values()
        for bucket, bucket_ranges in zip(buckets, ranges, strict=True):
            real = [tensors for tensors in bucket if not tensors["padding"].unwrap()]
            pairs = zip(bucket_ranges["param_map"].items(), real, strict=True)
            bucket[:] = [
                piece for (weight, span), tensors in pairs for piece in layout.slices(weight, span["param"], tensors)
            ]
    return state


@raising_errors
def load_without_buckets(call: UpstreamCall) -> object:
    """Let Megatron load a checkpoint whose recorded bucket sizes are those without buckets."""
    optimizer, state = call.args[0], call.argument("state_dict")
    key = "per_bucket_numel_unpadded"
    if _is_ours(optimizer) and state and state.get(key) == _sizes(optimizer, padded=False):
        call.replace("state_dict", state | {key: optimizer.per_bucket_numel_unpadded})
    return call.proceed()


@raising_errors
def shard_without_padding(call: UpstreamCall) -> object:
    """Correct the fully reshardable format.

    megatron-core 0.16 gathers the buckets without their padding, and then slices them as if they still had it.
    """
    with contextlib.ExitStack() as stack:
        for buffer in call.args[0].buffers:
            padding = [
                0,
                *itertools.accumulate(bucket.grad_data.numel() - bucket.numel_unpadded for bucket in buffer.buckets),
            ]
            spans = buffer.param_index_map.items()
            # Later releases subtract the padding before a parameter's bucket, so each is said to be in the first.
            gathered = {weight: (start - padding[at], end - padding[at], 0) for weight, (start, end, at) in spans}
            stack.enter_context(swapped(buffer, "param_index_map", gathered))
        return call.proceed()


FIXES: dict[HookPoint, Callable[[Call[Any, Any]], object]] = {
    Site(f"{OPTIMIZER}.sharded_param_state_dp_reshardable", ">=0.15"): shard_without_buckets,
    Site(f"{OPTIMIZER}.load_parameter_state_from_dp_reshardable", ">=0.15", "state_dict"): load_without_buckets,
    Site(f"{OPTIMIZER}.sharded_param_state_fully_reshardable", ">=0.15"): shard_without_padding,
}
