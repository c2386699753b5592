"""Pass objects among the DP ranks, on the host."""

import copyreg
import io
import pickle
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Peers:
    group: Any

    @property
    def rank(self) -> int:
        return int(self.group.rank())

    @property
    def size(self) -> int:
        return int(self.group.size())

    def gather(self, mine: object) -> list[Any]:
        import torch.distributed as dist

        everyone = [mine] * self.size
        if self.size > 1:
            dist.all_gather_object(everyone, mine, self.group)
        return everyone

    def swap(self, parcels: list[bytes]) -> list[bytes]:
        """Send each rank its parcel, and return what each has sent to this one."""
        import torch
        import torch.distributed as dist

        sent, sizes = [len(each) for each in parcels], torch.zeros(self.size, dtype=torch.int64)
        dist.all_to_all_single(sizes, torch.tensor(sent), group=self.group)
        outgoing = torch.frombuffer(bytearray().join(parcels), dtype=torch.uint8)
        incoming = torch.empty(int(sizes.sum()), dtype=torch.uint8)
        dist.all_to_all_single(incoming, outgoing, sizes.tolist(), sent, group=self.group)
        return [each.numpy().tobytes() for each in incoming.split(sizes.tolist())]


def _tensor(data: bytearray, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)


def packed(value: object) -> bytes:
    """A tensor arrives on the host, and without the rest of the storage that it is a view of."""
    import torch

    def reduce(tensor: Any) -> Any:
        flat = tensor.detach().cpu().contiguous().view(-1)
        data = bytearray(flat.view(torch.uint8).numpy()) if len(flat) else bytearray()
        return _tensor, (data, tensor.dtype, tuple(tensor.shape))

    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: reduce}
    pickler.dump(value)
    return file.getvalue()
