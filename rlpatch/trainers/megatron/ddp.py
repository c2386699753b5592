"""Megatron's DistributedDataParallel, as the `Replicas` that the overlap patch needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlpatch.seams import OWN_BUCKETS
from rlpatch.trainers.megatron import buckets
from rlpatch.trainers.megatron.settings import DELAYED_WGRAD

if TYPE_CHECKING:
    from megatron.core.distributed import DistributedDataParallel
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup, _ParamAndGradBuffer
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.nn import Module

CHECKSUM_CHUNK = 1 << 24  # bytes


@dataclass(frozen=True)
class MegatronReplicas:
    """A model's chunks on this rank, each wrapped in Megatron's DDP. It implements `rlpatch.seams.Replicas`."""

    chunks: Sequence[DistributedDataParallel]

    @classmethod
    def of(cls, chunks: Sequence[Module]) -> MegatronReplicas | None:
        """Return the replicas, or None for a model that is not trained or is under Megatron's FSDP."""
        return cls(chunks) if type(chunks[0]).__name__ == "DistributedDataParallel" else None

    @property
    def overlaps_grad_reduce(self) -> bool:
        """Return whether Megatron's `overlap_grad_reduce` is on."""
        return bool(self.chunks[0].ddp_config.overlap_grad_reduce)

    @property
    def overlaps_param_gather(self) -> bool:
        """Return whether `overlap_param_gather` is on, which takes the distributed optimizer."""
        config = self.chunks[0].ddp_config
        return bool(config.overlap_param_gather and config.use_distributed_optimizer)

    @property
    def has_late_gradients(self) -> bool:
        """Return whether Transformer Engine delays weight gradients that Megatron's DDP will not wait for."""
        if not self.overlaps_grad_reduce or getattr(self.chunks[0].ddp_config, "delay_wgrad_compute", False):
            return False
        parameters = (parameter for chunk in self.chunks for parameter in chunk.parameters())
        is_set = any(getattr(self.chunks[0].config, name, False) for name in DELAYED_WGRAD)
        return is_set or any(getattr(parameter, "skip_backward_post_hook", False) for parameter in parameters)

    @property
    def _buffers(self) -> list[_ParamAndGradBuffer]:
        return [buffer for chunk in self.chunks for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers)]

    def adopt_buckets(self) -> None:
        """Mark each chunk and buffer as bucketed by rlpatch."""
        for owner in (*self.chunks, *self._buffers):  # a pipeline stage that is all frozen has no buffers
            setattr(owner, OWN_BUCKETS, True)

    def reduce_in_order(self) -> None:
        """Put the buckets in ordered queues, if rlpatch made them."""
        if vars(self.chunks[0]).get(OWN_BUCKETS):
            for chunk in self.chunks:
                buckets.reduce_in_order(chunk)

    def stop_overlapping(self) -> None:
        """Gather any stale weights, and turn both kinds of overlap off in every chunk."""
        for chunk in self.chunks:
            if chunk.remove_forward_pre_hook_handles:
                chunk.disable_forward_pre_hook()  # this gathers
        for chunk in self.chunks:
            chunk.ddp_config.overlap_grad_reduce = chunk.ddp_config.overlap_param_gather = False
            chunk.use_forward_hook = False
            chunk.config.grad_sync_func = chunk.config.param_sync_func = None  # or each would run twice

    def reduce_only_after_last_micro_batch(self) -> None:
        """Set Megatron's `no_sync_func`, if the trainer has not."""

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

    @property
    def _bucket_groups(self) -> list[_ParamAndGradBucketGroup]:
        return [
            group for chunk in self.chunks for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups)
        ]

    @property
    def has_begun_to_reduce(self) -> bool:
        """Return whether any bucket has counted a gradient for a reduction that is not finished."""
        # Trainers on a Megatron without that flag finish each pass's reduction inside it.
        unfinished = (group for group in self._bucket_groups if not getattr(group, "grad_reduce_finished", True))
        queues = (queue for chunk in self.chunks for queue in buckets.queues_of(chunk))
        return any(queue.seen for queue in queues) or any(group.per_param_grad_ready_counts for group in unfinished)

    def take_back_reduction(self) -> None:
        """Finish and then undo the reductions that have begun, and turn `overlap_grad_reduce` off."""
        is_in_order = any(map(buckets.queues_of, self.chunks))
        begun = [group for group in self._bucket_groups if is_in_order or not group.is_first_batch]
        for reducer in self.chunks if is_in_order else begun:
            reducer.finish_grad_sync()
        for group in begun:
            _unreduce(group)
        for group in self._bucket_groups:
            group.per_param_grad_ready_counts, group.grad_reduce_finished = {}, False
        for chunk in self.chunks:
            chunk.ddp_config.overlap_grad_reduce, chunk.config.grad_sync_func = False, None

    def gather_parameters(self) -> None:
        """Run each chunk's parameter all-gather, and wait for it."""
        for chunk in self.chunks:
            chunk.start_param_sync(force_sync=True)

    def checksums(self) -> list[tuple[ProcessGroup, Tensor]]:
        """Return each buffer's DP group and byte sums, also negated so that one all-reduce gives both extremes."""
        import torch

        by_buffer = []
        for buffer in self._buffers:
            if buffer.param_data is not None:
                pieces = buffer.param_data.view(torch.uint8).split(CHECKSUM_CHUNK)
                sums = torch.stack([piece.sum() for piece in pieces])
                by_buffer.append((buffer.data_parallel_group, torch.stack([sums, -sums])))
        return by_buffer

    def agree(self, checksums: list[tuple[ProcessGroup, Tensor]]) -> bool:
        """Return whether each checksum's maximum over the DP ranks equals its minimum."""
        import torch.distributed as dist

        for group, extremes in checksums:
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        return all(extremes[0].equal(-extremes[1]) for _, extremes in checksums)


def _unreduce(group: _ParamAndGradBucketGroup) -> None:
    """Rewrite this rank's buckets so that reducing them again gives the gradients that were already reduced."""
    config = group.ddp_config
    if config.use_distributed_optimizer:
        shards, shard_index = (
            group.intra_distributed_optimizer_instance_size,
            group.intra_distributed_optimizer_instance_rank,
        )
        copies = config.num_distributed_optimizer_instances
    else:
        shards, shard_index, copies = 1, 0, group.data_parallel_group.size()
    for bucket in group.buckets:
        scale = bucket.gradient_scaling_factor / (shards * copies if config.average_in_collective else 1)
        for number, shard in enumerate(bucket.grad_data.view(shards, -1)):
            if number == shard_index:
                shard.div_(scale * copies)
            else:
                shard.zero_()
    group._copy_back_extra_main_grads()
