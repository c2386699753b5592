"""Megatron's DistributedDataParallel, as the `Replicas` that the overlap patch needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

CHECKSUM_CHUNK = 1 << 24  # bytes


@dataclass(frozen=True)
class MegatronReplicas:
    chunks: Sequence[Any]

    @classmethod
    def of(cls, chunks: Sequence[Any]) -> "MegatronReplicas | None":
        """None for a model that is not trained, and for Megatron's FSDP."""
        return cls(chunks) if type(chunks[0]).__name__ == "DistributedDataParallel" else None

    @property
    def overlaps_grad_reduce(self) -> bool:
        return bool(self.chunks[0].ddp_config.overlap_grad_reduce)

    @property
    def overlaps_param_gather(self) -> bool:
        return bool(self.chunks[0].ddp_config.overlap_param_gather)

    def reduce_only_after_last_micro_batch(self) -> None:
        no_sync = [chunk.no_sync for chunk in self.chunks]
        for config in (chunk.config for chunk in self.chunks):
            if config.no_sync_func is None:
                config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]

    def gather_parameters(self) -> None:
        for chunk in self.chunks:
            chunk.start_param_sync(force_sync=True)

    def agree(self) -> bool:
        import torch
        import torch.distributed as dist

        same = True
        for buffer in (each for chunk in self.chunks for each in (*chunk.buffers, *chunk.expert_parallel_buffers)):
            if buffer.param_data is not None:
                pieces = buffer.param_data.view(torch.uint8).split(CHECKSUM_CHUNK)
                sums = torch.stack([piece.sum() for piece in pieces])
                extremes = torch.stack([sums, -sums])
                dist.all_reduce(extremes, dist.ReduceOp.MAX, buffer.data_parallel_group)
                same &= torch.equal(extremes[0], -extremes[1])
        return same
