"""Count the bytes of the tensors that are alive, and raise an out-of-memory error above a given size.

The count includes every tensor that a torch operation returns, in the threads that have entered the mode. It misses
scratch space inside an operation, and "reserved" is only the most that was in use since the last flush.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._subclasses import FakeTensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils.flop_counter import flop_registry

from rlpatch.core.bindings import swapped
from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.cpu import flops

Result = TypeVar("Result")
MIB = 1 << 20
REPORTED_RISE = 1.005  # the journal gets the peak whenever it has risen by this factor
PLAIN = (torch.Tensor, torch.nn.Parameter)
FRESH = torch.ops.aten.lift_fresh.default  # a view in name, but of a tensor that no operation made


class LiveBytes(TorchDispatchMode):
    """A torch dispatch mode that keeps the memory statistics of a device of `size` bytes."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.allocated = self.peak = self.reserved = self.peak_reserved = 0
        self.training_peak = 0  # never reset, and without verify's trials, some of which are stock's
        self.trial_peak = 0
        self._reported_peak = MIB
        self.is_in_trial = self.is_in_kernel = False
        self.foreign = 0  # held by other processes
        self.unmapped = 0  # counted as allocated, but with no pages behind them, as a sleeping vLLM's are
        self.making_host_copies = False
        # By id: its bytes, or None on the host, and what watches for its end.
        self._storages: dict[int, tuple[int | None, object]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and torch's guard against that would double the cost

    @property
    def free(self) -> int:
        """Return the bytes that the CUDA driver would report as free."""
        return self.size - self.foreign - (self.reserved - self.unmapped)

    def add_unmapped(self, size: int) -> None:
        """Count bytes as allocated although they take no device memory."""
        self.unmapped += size
        self._add(size)

    def enter_once(self) -> None:
        """Start counting in this thread, unless it already counts."""
        if self not in _get_current_dispatch_mode_stack():
            self.__enter__()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind not in (*PLAIN, FakeTensor) for kind in types):
            return NotImplemented  # the subclass comes back here with plain tensors
        result = operation(*args, **(kwargs or {}))
        if getattr(operation, "is_view", False) and operation is not FRESH:
            return result
        if formula := flop_registry.get(getattr(operation, "overloadpacket", None)):
            flops.count.total += formula(*args, **(kwargs or {}), out_val=result)
        for tensor in result if isinstance(result, list | tuple) else (result,):
            if type(tensor) in PLAIN and tensor.is_cpu and tensor.layout == torch.strided:
                self.count(tensor.untyped_storage())
        return result

    def run_kernel(self, kernel: Callable[[], Result]) -> Result:
        """Run several torch operations as one, of which only the results are counted."""
        if self not in _get_current_dispatch_mode_stack() or self.is_in_kernel:
            return kernel()
        with swapped(self, "is_in_kernel", True), no_dispatch():
            result = kernel()
        for tensor in result if isinstance(result, list | tuple) else (result,):
            if isinstance(tensor, torch.Tensor):
                self.count(tensor.untyped_storage())
        return result

    def count(self, storage: torch.UntypedStorage) -> None:
        """Count a storage that is new or has been resized, or raise `torch.OutOfMemoryError` if it does not fit."""
        key, size = id(storage), storage.nbytes()
        if key not in self._storages:
            watcher = weakref.ref(storage, lambda _: self._forget(key))
            self._storages[key] = None if self.making_host_copies else 0, watcher
        counted, finalizer = self._storages[key]
        if counted is None:
            return
        in_use = self.allocated - self.unmapped + self.foreign
        if size > counted and in_use + size - counted > self.size:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory (rehearsed). Tried to allocate {size / MIB:.2f} MiB, "
                f"with {in_use / MIB:.2f} of {self.size / MIB:.2f} MiB in use."
            )
        self._storages[key] = size, finalizer
        self._add(size - counted)

    def _add(self, size: int) -> None:
        self.allocated += size
        self.peak, self.reserved = max(self.peak, self.allocated), max(self.reserved, self.allocated)
        if self.is_in_trial:
            self.trial_peak = max(self.trial_peak, self.allocated)
        else:
            self.training_peak = max(self.training_peak, self.allocated)
        if self.training_peak > REPORTED_RISE * self._reported_peak:
            self._reported_peak = self.training_peak
            journal.write("peak", peak=self.training_peak)
        if self.free < 0:  # torch gives up its cache before it fails
            self.reserved = self.allocated
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def _forget(self, key: int) -> None:
        self.allocated -= self._storages.pop(key)[0] or 0
