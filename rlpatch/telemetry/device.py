"""What can be read from the device and the host without waiting for either."""

import functools
import os
import sys
import time
from dataclasses import dataclass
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


@dataclass
class _Highest:
    unmapped: int = 0
    allocated: int = 0


_highest = _Highest()


def counted() -> dict[str, int]:
    """torch's own figures, in bytes. The peak is that of the whole run, which the trainers report too."""
    if not (stats := _statistics()):
        return {}
    cuda = sys.modules["torch.cuda"]
    return {
        "device_allocated": stats["allocated_bytes"]["all"]["current"],
        "device_peak": stats["allocated_bytes"]["all"]["peak"],
        "device_reserved": stats["reserved_bytes"]["all"]["current"],
        "device_total": cuda.get_device_properties(cuda.current_device()).total_memory,
    }


def unmapped(reserved: int) -> int:
    """What torch counts beyond all that the device holds: a vLLM asleep in this process has no pages."""
    free, total = sys.modules["torch.cuda"].mem_get_info()
    return max(int(reserved - (total - free)), 0)


def host() -> int:
    return _process(os.getpid()).memory_info().rss


def memory() -> dict[str, int]:
    """In bytes, without what is unmapped."""
    figures = {"host": host(), "host_available": _available(time.monotonic() // AVAILABLE_EVERY_S)} | counted()
    if "device_total" in figures:
        absent = unmapped(figures["device_reserved"])
        for name in ("device_allocated", "device_reserved"):
            figures[name] = max(figures[name] - absent, 0)
        # The peak falls in training, while the engine sleeps, even if it is awake now.
        _highest.unmapped = max(_highest.unmapped, absent)
        if _highest.unmapped:
            _highest.allocated = max(_highest.allocated, figures["device_allocated"])
            figures["device_peak"] = max(figures["device_peak"] - _highest.unmapped, _highest.allocated)
    return figures


@functools.lru_cache(maxsize=1)
def _available(_period: float) -> int:
    return psutil.virtual_memory().available


def start_copy(amount: Any) -> Any:
    """Start moving a count to the host. `int()` on a device tensor would wait for the device."""
    return amount.to("cpu", non_blocking=True) if getattr(amount, "is_cuda", False) else amount
