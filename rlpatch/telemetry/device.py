"""What can be read from the device and the host without waiting for either."""

import functools
import os
import sys
from typing import Any

import psutil

_process = functools.cache(psutil.Process)


def cuda_in_use() -> Any:
    """`torch.cuda` if this process has already initialised it. Never initialises it."""
    cuda = sys.modules.get("torch.cuda")
    is_initialized = getattr(cuda, "is_initialized", None)
    return cuda if is_initialized and is_initialized() else None


def memory() -> dict[str, int]:
    """In bytes. The peak is never reset here, because the trainers report it too."""
    figures = {"host": _process(os.getpid()).memory_info().rss}
    if cuda := cuda_in_use():
        stats = cuda.memory_stats_as_nested_dict()
        figures["device_allocated"] = stats["allocated_bytes"]["all"]["current"]
        figures["device_peak"] = stats["allocated_bytes"]["all"]["peak"]
        figures["device_reserved"] = stats["reserved_bytes"]["all"]["current"]
    return figures


def start_copy(amount: Any) -> Any:
    """Start moving a count to the host. `int()` on a device tensor would wait for the device."""
    return amount.to("cpu", non_blocking=True) if getattr(amount, "is_cuda", False) else amount
