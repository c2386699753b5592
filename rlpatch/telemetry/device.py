"""Read the device's and the host's memory figures, without a device sync."""

import functools
import os
import sys
import time
from dataclasses import dataclass
from typing import Any, SupportsInt

import psutil

AVAILABLE_EVERY_S = 30  # the node's free memory is far slower to read than the other figures
_process = functools.cache(psutil.Process)


def cuda_in_use() -> Any:
    """Return `torch.cuda` if this process has already initialised it, or else None. It never initialises CUDA."""
    cuda = sys.modules.get("torch.cuda")
    is_initialized = getattr(cuda, "is_initialized", None)
    return cuda if is_initialized and is_initialized() else None


def allocator() -> Any:
    """Return `torch.cuda` if its allocator has statistics, as it does once it is initialised, or else None."""
    return sys.modules["torch.cuda"] if _statistics() else None


def _statistics() -> Any:
    read = getattr(sys.modules.get("torch.cuda"), "memory_stats_as_nested_dict", None)
    return read and read()


@dataclass
class _Highest:
    unmapped: int = 0
    allocated: int = 0


_highest = _Highest()


def counted() -> dict[str, int]:
    """Return torch's own memory figures in bytes, or nothing if there is no device.

    The peak is that of the whole run, which the trainers report too.
    """
    if not (stats := _statistics()):
        return {}
    cuda = sys.modules["torch.cuda"]
    return {
        "device_allocated": stats["allocated_bytes"]["all"]["current"],
        "device_peak": stats["allocated_bytes"]["all"]["peak"],
        "device_reserved": stats["reserved_bytes"]["all"]["current"],
        "device_total": cuda.get_device_properties(cuda.current_device()).total_memory,
    }


def allocated() -> int:
    """Return the bytes that tensors take on the device now."""
    return int(_statistics()["allocated_bytes"]["all"]["current"])


def outside(reserved: int) -> int:
    """Return the bytes of the device that torch's allocator does not hold, given those that it has reserved.

    It is negative while a rollout engine sleeps in this process.
    """
    free, total = sys.modules["torch.cuda"].mem_get_info()
    return int(total - free - reserved)


def unmapped(reserved: int) -> int:
    """Return the bytes that torch counts as reserved but the device does not hold.

    A vLLM engine that sleeps in this process has unmapped its pages, and torch does not know.
    """
    return max(-outside(reserved), 0)


def host() -> int:
    """Return this process's resident memory, in bytes."""
    return _process(os.getpid()).memory_info().rss


def host_available() -> int:
    """Return the bytes that the node has available, or its container if Ray has found that to have fewer."""
    within_container = getattr(sys.modules.get("ray._private.utils"), "estimate_available_memory", None)
    return min(psutil.virtual_memory().available, within_container() if within_container else sys.maxsize)


def memory() -> dict[str, int]:
    """Return the host's and the device's memory figures in bytes, without what is unmapped."""
    figures = {"host": host(), "host_available": _available(time.monotonic() // AVAILABLE_EVERY_S)} | counted()
    if "device_total" in figures:
        unmapped_now = unmapped(figures["device_reserved"])
        for name in ("device_allocated", "device_reserved"):
            figures[name] = max(figures[name] - unmapped_now, 0)
        # The peak falls in training, while the engine sleeps, even if it is awake now.
        _highest.unmapped = max(_highest.unmapped, unmapped_now)
        if _highest.unmapped:
            _highest.allocated = max(_highest.allocated, figures["device_allocated"])
            figures["device_peak"] = max(figures["device_peak"] - _highest.unmapped, _highest.allocated)
    return figures


@functools.lru_cache(maxsize=1)
def _available(_period: float) -> int:
    """Return the node's available memory. `_period` is only the key of the cache."""
    return psutil.virtual_memory().available


def start_copy(amount: Any) -> SupportsInt:
    """Start moving a count to the host. `int()` on a device tensor would wait for the device."""
    on_host: SupportsInt = amount.to("cpu", non_blocking=True) if getattr(amount, "is_cuda", False) else amount
    return on_host
