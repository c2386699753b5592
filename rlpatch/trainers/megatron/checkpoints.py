"""Save and load a bucketed optimizer's state in the layout that it has without overlap.

Megatron's `dp_reshardable` format has one tensor for each gradient bucket, and each rank writes its slices of those.
Here the same slices get the key and offset that they have in the unbucketed tensor, so nothing is gathered or copied.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rlpatch.core import Site, UpstreamCall
from rlpatch.core.bindings import swapped

OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
MARK = "rlpatch_made_buckets"  # an attribute of each model chunk, and of its buffers
ALIGNMENT = 64  # of a parameter's start


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass
class _Unbucketed:
    """One buffer. Even without overlap, an embedding that pipeline stages share has a bucket of its own."""

    places: dict[Any, tuple[int, int, int]]  # by parameter: its bucket, its start in that, and the gap after it
    sizes: list[int]

    @classmethod
    def of(cls, buffer: Any) -> "_Unbucketed":
        spans = sorted(buffer.param_index_map.items(), key=lambda each: each[1][0])
        layout = cls({}, [0])
        for number, (parameter, (start, end, _)) in enumerate(spans):
            is_alone, is_last = getattr(parameter, "shared_embedding", False), number + 1 == len(spans)
            gap = 0 if is_alone or is_last else -(end - start) % ALIGNMENT
            layout.places[parameter] = len(layout.sizes) - 1, layout.sizes[-1], gap
            layout.sizes[-1] += end - start + gap
            if not is_last and (is_alone or getattr(spans[number + 1][0], "shared_embedding", False)):
                layout.sizes.append(0)
        return layout

    def padded_sizes(self, buffer: Any) -> list[int]:
        for_bandwidth = 2**16 if getattr(buffer.ddp_config, "pad_buckets_for_high_nccl_busbw", False) else 1
        return [_rounded_up(size, math.lcm(buffer.data_parallel_world_size, 128, for_bandwidth)) for size in self.sizes]

    def slices(self, parameter: Any, part: Any, tensors: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """This rank's part of the parameter, and the gap after it if that part is the last."""
        bucket, start, gap = self.places[parameter]

        def moved(offset: int, padding: int) -> dict[str, Any]:
            found = {"padding": type(tensors["padding"])(bool(padding))}
            for name, each in tensors.items():
                if hasattr(each, "global_offset"):
                    data = each.data.new_zeros(padding) if padding else each.data
                    key = re.sub(r"bucket_idx_\d+", f"bucket_idx_{bucket}", each.key)
                    shapes = {"local_shape": tuple(data.shape), "global_shape": (self.sizes[bucket],)}
                    found[name] = replace(each, key=key, data=data, global_offset=(offset,), **shapes)
            return tensors | found

        yield moved(start + part.start, 0)
        if gap and part.end == parameter.numel():
            yield moved(start + part.end, gap)


def _is_ours(optimizer: Any) -> bool:
    return any(vars(buffer).get(MARK) for buffer in optimizer.buffers)


def _sizes(optimizer: Any, padded: bool) -> list[dict[Any, list[int]]]:
    layouts = [(buffer, _Unbucketed.of(buffer)) for buffer in optimizer.buffers]
    return [
        dict.fromkeys(own, layout.padded_sizes(buffer) if padded else layout.sizes)
        for own, (buffer, layout) in zip(optimizer.per_bucket_numel, layouts, strict=True)
    ]


def _describe(call: UpstreamCall) -> object:
    optimizer, state = call.args[0], call.proceed()
    if not _is_ours(optimizer):
        return state
    state["per_bucket_numel"].data = _sizes(optimizer, padded=True)
    state["per_bucket_numel_unpadded"].data = _sizes(optimizer, padded=False)
    for index, (buffer, by_dtype) in enumerate(zip(optimizer.buffers, optimizer.gbuf_ranges, strict=True)):
        layout, (ranges,), (buckets,) = _Unbucketed.of(buffer), by_dtype.values(), state[index].values()
        for bucket, own in zip(buckets, ranges, strict=True):
            real = [tensors for tensors in bucket if not tensors["padding"].unwrap()]
            pairs = zip(own["param_map"].items(), real, strict=True)
            bucket[:] = [
                each for (weight, at), tensors in pairs for each in layout.slices(weight, at["param"], tensors)
            ]
    return state


def _load(call: UpstreamCall) -> object:
    optimizer, state = call.args[0], call.argument("state_dict")
    key = "per_bucket_numel_unpadded"
    if _is_ours(optimizer) and state and state.get(key) == _sizes(optimizer, padded=False):
        call.replace("state_dict", state | {key: optimizer.per_bucket_numel_unpadded})
    return call.proceed()


def _describe_by_parameter(call: UpstreamCall) -> object:
    """megatron-core 0.16 gathers the buckets without their padding, and then slices them as if they still had it."""
    with contextlib.ExitStack() as stack:
        for buffer in call.args[0].buffers:
            padding = [
                0,
                *itertools.accumulate(each.grad_data.numel() - each.numel_unpadded for each in buffer.buckets),
            ]
            spans = buffer.param_index_map.items()
            # Later releases subtract the padding before a parameter's bucket, so each is said to be in the first.
            gathered = {weight: (start - padding[at], end - padding[at], 0) for weight, (start, end, at) in spans}
            stack.enter_context(swapped(buffer, "param_index_map", gathered))
        return call.proceed()


STATE_SITES = [
    Site(
        f"{OPTIMIZER}.sharded_param_state_fully_reshardable",
        ">=0.15",
        read=lambda call: lambda: _describe_by_parameter(call),
    ),
    Site(f"{OPTIMIZER}.sharded_param_state_dp_reshardable", ">=0.15", read=lambda call: lambda: _describe(call)),
    Site(f"{OPTIMIZER}.load_parameter_state_from_dp_reshardable", ">=0.15", "state_dict", lambda c: lambda: _load(c)),
]
