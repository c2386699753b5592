"""Count the bytes of the tensors that are alive, and refuse to pass a size.

It sees every tensor that a torch operation returns, in the threads that have entered it. It does not see
scratch space inside an operation, and "reserved" is only the most that was in use since the last flush.
"""

import weakref
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

MIB = 1 << 20
PLAIN = (torch.Tensor, torch.nn.Parameter)


class LiveBytes(TorchDispatchMode):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.allocated = self.peak = self.reserved = self.peak_reserved = 0
        self._storages: dict[int, tuple[int, object]] = {}  # by id: its bytes, and what watches for its end

    def enter_once(self) -> None:
        if self not in _get_current_dispatch_mode_stack():
            self.__enter__()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (*PLAIN, FakeTensor) for kind in types):
            return NotImplemented  # the subclass comes back here with plain tensors
        result = operation(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, list | tuple) else (result,):
            if type(tensor) in PLAIN and tensor.device.type == "cpu" and tensor.layout == torch.strided:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: Any) -> None:
        key, size = id(storage), storage.nbytes()
        known, watcher = self._storages.get(key) or (0, weakref.ref(storage, lambda _: self._forget(key)))
        if size > known and self.allocated + size - known > self.size:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory (rehearsed). Tried to allocate {size / MIB:.2f} MiB, "
                f"with {self.allocated / MIB:.2f} of {self.size / MIB:.2f} MiB in use."
            )
        self._storages[key] = size, watcher
        self.allocated += size - known
        self.peak, self.reserved = max(self.peak, self.allocated), max(self.reserved, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def _forget(self, key: int) -> None:
        self.allocated -= self._storages.pop(key)[0]
