"""Megatron's DistributedDataParallel, as the `Replicas` that the overlap patch needs."""

import contextlib
from collections.abc import Iterator, Sequence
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
        # Not the chunks' own methods: verl 0.5 deep-copies the config as it saves, and a model cannot be copied.
        @contextlib.contextmanager
        def no_sync() -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                for chunk in self.chunks:
                    stack.enter_context(chunk.no_sync())
                yield

        for config in (chunk.config for chunk in self.chunks):
            if config.no_sync_func is None:
                config.no_sync_func = no_sync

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
