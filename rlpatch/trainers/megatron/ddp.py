"""Megatron's DistributedDataParallel, as the `Replicas` that the overlap patch needs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlpatch.core.bindings import swapped
from rlpatch.trainers.megatron import buckets
from rlpatch.trainers.megatron.checkpoints import MARK
from rlpatch.trainers.megatron.settings import DELAYED_WGRAD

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
        config = self.chunks[0].ddp_config
        return bool(config.overlap_param_gather and config.use_distributed_optimizer)

    @property
    def has_late_gradients(self) -> bool:
        """Transformer Engine marks such parameters. Megatron waits for them only if its DDP config says so."""
        if not self.overlaps_grad_reduce or getattr(self.chunks[0].ddp_config, "delay_wgrad_compute", False):
            return False
        parameters = (parameter for chunk in self.chunks for parameter in chunk.parameters())
        is_set = any(getattr(self.chunks[0].config, name, False) for name in DELAYED_WGRAD)
        return is_set or any(getattr(parameter, "skip_backward_post_hook", False) for parameter in parameters)

    @property
    def _buffers(self) -> list[Any]:
        return [each for chunk in self.chunks for each in (*chunk.buffers, *chunk.expert_parallel_buffers)]

    def adopt_buckets(self) -> None:
        for each in (*self.chunks, *self._buffers):  # a pipeline stage that is all frozen has no buffers
            setattr(each, MARK, True)

    def reduce_in_order(self) -> None:
        if vars(self.chunks[0]).get(MARK):
            for chunk in self.chunks:
                buckets.reduce_in_order(chunk)

    @contextlib.contextmanager
    def hiding_overlap(self) -> Iterator[None]:
        """verl sets `no_sync_func` for each chunk and asserts that it was unset, but the chunks share one config."""
        with contextlib.ExitStack() as stack:
            if len({id(chunk.config) for chunk in self.chunks}) < len(self.chunks):
                for chunk in self.chunks:
                    stack.enter_context(swapped(chunk.ddp_config, "overlap_grad_reduce", False))
            yield

    def stop_overlapping(self) -> None:
        for chunk in self.chunks:
            if chunk.remove_forward_pre_hook_handles:
                chunk.disable_forward_pre_hook()  # this gathers
        for chunk in self.chunks:
            chunk.ddp_config.overlap_grad_reduce = chunk.ddp_config.overlap_param_gather = False
            chunk.use_forward_hook = False
            chunk.config.grad_sync_func = chunk.config.param_sync_func = None  # or each would run twice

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

    @property
    def _bucket_groups(self) -> list[Any]:
        return [each for chunk in self.chunks for each in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups)]

    @property
    def has_begun_to_reduce(self) -> bool:
        # Trainers on a Megatron without that flag finish each pass's reduction inside it.
        unfinished = (group for group in self._bucket_groups if not getattr(group, "grad_reduce_finished", True))
        queues = (queue for chunk in self.chunks for queue in buckets.queues_of(chunk))
        return any(queue.seen for queue in queues) or any(group.per_param_grad_ready_counts for group in unfinished)

    def take_back_reduction(self) -> None:
        is_in_order = any(map(buckets.queues_of, self.chunks))
        begun = [group for group in self._bucket_groups if is_in_order or not group.is_first_batch]
        for each in self.chunks if is_in_order else begun:
            each.finish_grad_sync()
        for group in begun:
            _unreduce(group)
        for group in self._bucket_groups:
            group.per_param_grad_ready_counts, group.grad_reduce_finished = {}, False
        for chunk in self.chunks:
            chunk.ddp_config.overlap_grad_reduce, chunk.config.grad_sync_func = False, None

    def gather_parameters(self) -> None:
        for chunk in self.chunks:
            chunk.start_param_sync(force_sync=True)

    def checksums(self) -> list[tuple[Any, Any]]:
        """For each buffer, its DP group and its sums, also negated so that one maximum gives both extremes."""
        import torch

        found = []
        for buffer in self._buffers:
            if buffer.param_data is not None:
                pieces = buffer.param_data.view(torch.uint8).split(CHECKSUM_CHUNK)
                sums = torch.stack([piece.sum() for piece in pieces])
                found.append((buffer.data_parallel_group, torch.stack([sums, -sums])))
        return found

    def agree(self, checksums: list[tuple[Any, Any]]) -> bool:
        import torch.distributed as dist

        for group, extremes in checksums:
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        return all(extremes[0].equal(-extremes[1]) for _, extremes in checksums)


def _unreduce(group: Any) -> None:
    """Leave in each rank's buckets a share whose reduction gives the reduced gradients again."""
    config = group.ddp_config
    if config.use_distributed_optimizer:
        shards, mine = group.intra_distributed_optimizer_instance_size, group.intra_distributed_optimizer_instance_rank
        copies = config.num_distributed_optimizer_instances
    else:
        shards, mine, copies = 1, 0, group.data_parallel_group.size()
    for bucket in group.buckets:
        scale = bucket.gradient_scaling_factor / (shards * copies if config.average_in_collective else 1)
        for number, shard in enumerate(bucket.grad_data.view(shards, -1)):
            if number == mine:
                shard.div_(scale * copies)
            else:
                shard.zero_()
    group._copy_back_extra_main_grads()
