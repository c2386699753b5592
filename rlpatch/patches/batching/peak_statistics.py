"""Hide from the trainer that the pipeline resets torch's peak memory in order to measure each pass."""

import sys

from rlpatch.batching.state import Batching
from rlpatch.core import Call, Site, UpstreamCall
from rlpatch.telemetry import device


def _is_own_device(call: UpstreamCall) -> bool:
    cuda, index = sys.modules["torch.cuda"], call.argument("device")
    if index is None or not cuda.is_initialized():
        return True
    return bool(cuda._get_device_index(index, optional=True) == cuda.current_device())


MEMORY_STATS = Site("torch.cuda.memory:memory_stats_as_nested_dict", takes="device", read=_is_own_device)
RESET_PEAK = Site("torch.cuda.memory:reset_peak_memory_stats", takes="device", read=_is_own_device)


def read_memory(call: Call[bool, Batching]) -> object:
    """Show the caller the peaks that it would have seen without those resets."""
    statistics = call.proceed()
    if call.facts:
        call.state.memory.window.restore(statistics)
    return statistics


def reset_peak(call: Call[bool, Batching]) -> object:
    """Note the peak before the trainer resets it."""
    if call.facts and (cuda := device.allocator()):
        call.state.memory.window.before_reset(cuda)
    return call.proceed()


WRAPS = MEMORY_STATS.to(read_memory) | RESET_PEAK.to(reset_peak)
