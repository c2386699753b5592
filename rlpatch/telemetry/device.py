"""What can be read from the device and the host without waiting for either."""

import functools
import os
import sys
import time
from typing import Any

import psutil

AVAILABLE_EVERY_S = 30  # it is far dearer to read than the rest
_process = functools.cache(psutil.Process)


def cuda_in_use() -> Any:
    """`torch.cuda` if this process has already initialised it. Never initialises it."""
    cuda = sys.modules.get("torch.cuda")
    is_initialized = getattr(cuda, "is_initialized", None)
    return cuda if is_initialized and is_initialized() else None


def allocator() -> Any:
    """`torch.cuda` if it has memory figures, which it has not before it is initialised."""
    return sys.modules["torch.cuda"] if _statistics() else None


def _statistics() -> Any:
    read = getattr(sys.modules.get("torch.cuda"), "memory_stats_as_nested_dict", None)
    return read and read()


def memory() -> dict[str, int]:
    """In bytes. The peak is that of the whole run, which the trainers report too."""
    figures = {"host": _process(os.getpid()).memory_info().rss}
    figures["host_available"] = _available(time.monotonic() // AVAILABLE_EVERY_S)
    if stats := _statistics():
        cuda = sys.modules["torch.cuda"]
        figures["device_allocated"] = stats["allocated_bytes"]["all"]["current"]
        figures["device_peak"] = stats["allocated_bytes"]["all"]["peak"]
        figures["device_reserved"] = stats["reserved_bytes"]["all"]["current"]
        figures["device_total"] = cuda.get_device_properties(cuda.current_device()).total_memory
    return figures


@functools.lru_cache(maxsize=1)
def _available(_period: float) -> int:
    return psutil.virtual_memory().available


def start_copy(amount: Any) -> Any:
    """Start moving a count to the host. `int()` on a device tensor would wait for the device."""
    return amount.to("cpu", non_blocking=True) if getattr(amount, "is_cuda", False) else amount
