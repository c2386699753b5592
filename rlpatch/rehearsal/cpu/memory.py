"""A device of a given size, behind torch.cuda's memory functions. Without a size, nothing is counted."""

import functools
import os
from types import SimpleNamespace
from typing import Any

SIZE_VARIABLE = "_RLPATCH_DEVICE_BYTES"
UNCOUNTED_SIZE = 16 << 30


@functools.cache
def _counter(size: int) -> Any:
    from rlpatch.rehearsal.cpu.live_bytes import LiveBytes

    return LiveBytes(size)


def counter() -> Any:
    return _counter(int(os.environ[SIZE_VARIABLE])) if SIZE_VARIABLE in os.environ else None


def count_in_this_thread() -> None:
    if live := counter():
        live.enter_once()


def free_and_total() -> tuple[int, int]:
    live = counter()
    return (live.size - live.reserved, live.size) if live else (UNCOUNTED_SIZE, UNCOUNTED_SIZE)


def _statistics(_: int) -> dict[str, Any]:
    live = counter()
    return {
        "allocated_bytes": {"all": {"current": live.allocated, "peak": live.peak}},
        "reserved_bytes": {"all": {"current": live.reserved, "peak": live.peak_reserved}},
    }


def _reset_peaks(_: int) -> None:
    if live := counter():
        live.peak, live.peak_reserved = live.allocated, live.reserved


def _empty_cache() -> None:
    counter().reserved = counter().allocated


def stand_in_for_allocator(torch: Any) -> None:
    """Beneath torch's Python functions, so that those run as they do on a GPU."""
    vars(torch._C).update(_cuda_memoryStats=_statistics, _cuda_resetPeakMemoryStats=_reset_peaks)
    vars(torch._C).update(_cuda_emptyCache=_empty_cache)
    vars(torch.cuda.memory).update(is_initialized=lambda: bool(counter()), _get_device_index=lambda *_, **__: 0)
    properties = torch.cuda.get_device_properties
    torch.cuda.get_device_properties = lambda *args, **kwargs: (
        SimpleNamespace(total_memory=counter().size) if counter() else properties(*args, **kwargs)
    )
