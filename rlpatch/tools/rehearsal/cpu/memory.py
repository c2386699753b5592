"""Simulate a device of a given size behind torch.cuda's memory functions. Without a size, nothing is counted."""

import contextlib
import functools
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from rlpatch.core.bindings import swapped

SIZE_VARIABLE = "_RLPATCH_DEVICE_BYTES"
UNCOUNTED_VARIABLE = "_RLPATCH_DEVICE_UNCOUNTED"  # the device stays empty, and every operation is faster
UNCOUNTED_SIZE = 16 << 30


@functools.cache
def _counter(size: int) -> Any:
    from rlpatch.tools.rehearsal.cpu.live_bytes import LiveBytes

    return LiveBytes(size)


def counter() -> Any:
    """Return this process's `LiveBytes`, or None if no device size is set."""
    return _counter(int(os.environ[SIZE_VARIABLE])) if SIZE_VARIABLE in os.environ else None


def count_in_this_thread() -> None:
    """Start counting this thread's tensors, if a device is simulated and counting is on."""
    if (live := counter()) and not os.environ.get(UNCOUNTED_VARIABLE):
        live.enter_once()


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Treat the tensors that are made inside the block as host memory, which is never counted."""
    with swapped(live, "making_host_copies", True) if (live := counter()) else contextlib.nullcontext():
        yield


def free_and_total() -> tuple[int, int]:
    """Return the device's free and total bytes, as `torch.cuda.mem_get_info` does."""
    live = counter()
    return (max(live.free, 0), live.size) if live else (UNCOUNTED_SIZE, UNCOUNTED_SIZE)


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


def _count_resizing(torch: Any) -> None:
    """Count resized storages. Megatron and FSDP free a buffer that way, and it is not a torch operation."""
    resize = torch.UntypedStorage.resize_

    def resize_and_count(storage: Any, size: int) -> Any:
        result = resize(storage, size)
        if live := counter():
            live.count(storage)
        return result

    torch.UntypedStorage.resize_ = resize_and_count


def replace_allocator(torch: Any) -> None:
    """Replace the C functions beneath torch.cuda's memory API, so that its Python functions run as on a GPU."""
    vars(torch._C).update(_cuda_memoryStats=_statistics, _cuda_resetPeakMemoryStats=_reset_peaks)
    vars(torch._C).update(_cuda_emptyCache=_empty_cache)
    vars(torch.cuda.memory).update(is_initialized=lambda: bool(counter()), _get_device_index=lambda *_, **__: 0)
    torch.cuda.mem_get_info = lambda *_, **__: free_and_total()
    _count_resizing(torch)
    properties = torch.cuda.get_device_properties
    torch.cuda.get_device_properties = lambda *args, **kwargs: (
        SimpleNamespace(total_memory=counter().size) if counter() else properties(*args, **kwargs)
    )
