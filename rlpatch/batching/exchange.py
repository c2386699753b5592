"""Pass samples and their results among the DP ranks, on the host."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.distributed import ProcessGroup

LARGE = 1 << 16  # elements; only such tensors, which are images, are compared to find equal ones


@dataclass
class DistinctTensors:
    """Finds tensors with equal contents. Each sample of a prompt has a copy of that prompt's images."""

    _seen: dict[object, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    def first_like(self, tensor: Tensor) -> Tensor:
        """Return the first tensor given here that equals this one."""
        if tensor.numel() < LARGE:
            return tensor
        alike = self._seen[tensor.shape, tensor.dtype, tensor.device]
        for other in alike:
            if other is tensor or other.equal(tensor):
                return other
        alike.append(tensor)
        return tensor


@dataclass
class Exchange:
    """The collectives of one pass among the DP ranks."""

    group: ProcessGroup | None  # None for a job with one DP rank
    bytes_sent: int = 0

    @property
    def rank(self) -> int:
        """Return this process's DP rank."""
        return int(self.group.rank()) if self.group else 0

    @property
    def size(self) -> int:
        """Return the number of DP ranks."""
        return int(self.group.size()) if self.group else 1

    def gather(self, local: object) -> list[Any]:
        """Return every DP rank's object, in the order of the ranks."""
        import torch.distributed as dist

        gathered = [local] * self.size
        if self.size > 1:
            dist.all_gather_object(gathered, local, self.group)
        return gathered

    def pack(self, items: Mapping[int, object], destinations: Mapping[int, int]) -> list[bytes]:
        """Return a buffer for each rank, with the items that go to it. Those that stay here are left out."""
        by_rank: list[dict[int, object]] = [{} for _ in range(self.size)]
        for number, item in items.items():
            if (rank := destinations.get(number, self.rank)) != self.rank:
                by_rank[rank][number] = item
        return [_pickled(outgoing) if outgoing else b"" for outgoing in by_rank]

    def swap(self, buffers: list[bytes] | None) -> list[bytes] | None:
        """Send each rank its buffer, and return what each has sent here.

        A rank that could not make its buffers gives None. Then nothing is sent, and every rank gets None.
        """
        import torch
        import torch.distributed as dist

        if self.size == 1:
            return buffers
        sizes = [-1] * self.size if buffers is None else list(map(len, buffers))
        sent, received = torch.tensor([[size, max(sizes)] for size in sizes]), torch.zeros(self.size, 2).long()
        dist.all_to_all_single(received, sent, group=self.group)
        incoming_sizes, largest = received.T.tolist()
        if buffers is None or min(incoming_sizes) < 0:
            return None
        if not any(largest):
            return buffers
        outgoing = _tensor(bytearray().join(buffers), torch.uint8, (sum(sizes),))
        incoming = torch.empty(sum(incoming_sizes), dtype=torch.uint8)
        dist.all_to_all_single(incoming, outgoing, incoming_sizes, sizes, group=self.group)
        self.bytes_sent += sum(sizes)
        return [part.numpy().tobytes() for part in incoming.split(incoming_sizes)]


def unpack(buffers: list[bytes]) -> dict[int, Any]:
    """Return the items that `Exchange.pack` put in these buffers, by number."""
    return {number: item for buffer in buffers if buffer for number, item in pickle.loads(buffer).items()}


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    import torch

    return torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)


def _nested(values: Tensor, offsets: Tensor, ragged: int) -> Tensor:
    import torch

    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=ragged)


def _pickled(value: object) -> bytes:
    """Pickle a value so that each tensor arrives on the host, without the rest of the storage that it views."""
    import torch
    from torch.nested._internal.nested_tensor import NestedTensor

    distinct, contents = DistinctTensors(), dict[int, tuple["Tensor", bytearray]]()

    def reduce(tensor: Tensor) -> tuple[Callable[..., Tensor], tuple[object, ...]]:
        tensor = distinct.first_like(tensor)
        if id(tensor) not in contents:  # pickle writes one object only once
            flat = tensor.detach().cpu().contiguous().view(-1)
            contents[id(tensor)] = tensor, bytearray(flat.view(torch.uint8).numpy()) if len(flat) else bytearray()
        return _tensor, (contents[id(tensor)][1], tensor.dtype, tuple(tensor.shape))

    def reduce_nested(tensor: NestedTensor) -> tuple[Callable[..., Tensor], tuple[object, ...]]:
        return _nested, (tensor.values(), tensor.offsets(), tensor._ragged_idx)

    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: reduce, NestedTensor: reduce_nested}
    pickler.dump(value)
    return file.getvalue()
