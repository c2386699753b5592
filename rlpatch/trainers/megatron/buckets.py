"""Start each gradient bucket's reduction at the same place in the order on every rank, whichever gradients come.

Megatron starts a bucket once all its parameters have a gradient, and asserts that this happens. A tower on a text
batch, an idle adapter or an untrained head breaks that, perhaps on one rank only.
"""

from __future__ import annotations

import functools
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rlpatch.core.errors import UnsupportedError
from rlpatch.trainers.megatron.logits import language_model

if TYPE_CHECKING:
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as BucketGroup
    from torch import Tensor
    from torch.distributed import ProcessGroup

QUEUES = "rlpatch_queues"  # an attribute of the model chunk


class Queue:
    """Starts the reductions of the bucket groups that share a communicator, in the same order on every rank.

    The first step only counts each parameter's gradients. Later steps start a group once it has that many.
    """

    def __init__(self, groups: list[BucketGroup], communicator: ProcessGroup, irregular: set[Tensor]) -> None:
        self._groups, self._communicator, self._irregular = groups, communicator, irregular
        self._starts = {group: group.start_grad_sync for group in groups}
        self._expected: Counter[Tensor] | None = None
        self.early: list[
            BucketGroup
        ] = []  # groups that may start during backward: all their gradients came, on every rank
        self._reset()
        for group in groups:
            group.register_grad_ready = functools.partial(self._count_gradient, group)
            group.start_grad_sync = functools.partial(self._start, group)

    def _reset(self) -> None:
        self.seen: Counter[Tensor] = Counter()
        self._started: set[BucketGroup] = set()
        self._waiting = deque(self.early)
        self._missing = {group: len(group.params) for group in self._groups}

    def _count_gradient(self, group: BucketGroup, parameter: Tensor, *args: Any) -> None:
        if not group.is_last_microbatch:
            return
        if group in self._started:
            raise UnsupportedError("a gradient came after its bucket was reduced. Set overlap.grad_reduce=False.")
        self.seen[parameter] += 1
        if self._expected and (beyond := self.seen[parameter] - self._expected[parameter]) >= 0:
            if beyond:  # more gradients than in the first step, so the group waits for the end of backward
                self._missing[group] += len(group.params)
            else:
                self._missing[group] -= 1
            while self._waiting and not self._missing[self._waiting[0]]:
                self._start(self._waiting.popleft(), *args)

    def _start(self, group: BucketGroup, *args: Any, **kwargs: Any) -> None:
        if not group.ddp_config.overlap_grad_reduce:
            self._starts[group](*args, **kwargs)
        elif group not in self._started and not getattr(group, "grad_reduce_finished", False):
            self._started.add(group)
            self._starts[group](*args, **kwargs)

    def start_the_rest(self, *args: Any, **kwargs: Any) -> None:
        """Start every group that has not started, at the end of the backward pass."""
        for group in (*self.early, *self._groups):
            self._start(group, *args, **kwargs)

    def end_step(self) -> None:
        """Reset the counts. After the first step, agree with the other ranks on which groups may start early."""
        if self._expected is None:
            self._expected, self.early = self.seen, self._regular_everywhere()
        self._reset()

    def _regular_everywhere(self) -> list[BucketGroup]:
        """Return the groups in which every parameter got a gradient, and all ranks counted the same number."""
        import torch
        import torch.distributed as dist

        def gradients(group: BucketGroup) -> int:
            counts = [0 if parameter in self._irregular else self.seen[parameter] for parameter in group.params]
            return sum(counts) if all(counts) else 0

        counts = torch.tensor(list(map(gradients, self._groups)), device=self._groups[0].buckets[0].grad_data.device)
        extremes = torch.stack([counts, -counts])
        dist.all_reduce(extremes, dist.ReduceOp.MIN, self._communicator)
        pairs = zip(self._groups, *extremes.tolist(), strict=True)
        return [group for group, least, minus_most in pairs if 0 < least == -minus_most]


def queues_of(chunk: DistributedDataParallel) -> list[Queue]:
    """Return the queues that `reduce_in_order` gave this chunk, if any."""
    return list(vars(chunk).get(QUEUES, ()))


def reduce_in_order(chunk: DistributedDataParallel) -> None:
    """Put a chunk's dense and expert buckets in a queue each. A second call does nothing."""
    if QUEUES in vars(chunk):
        return
    # Whether a tower runs depends on each micro-batch, so one step says nothing about the next.
    towers = set(chunk.parameters()) - set((language_model(chunk) or chunk).parameters())
    kinds = ((chunk.bucket_groups, chunk.buffers), (chunk.expert_parallel_bucket_groups, chunk.expert_parallel_buffers))
    queues = [Queue(groups, buffers[0].data_parallel_group, towers) for groups, buffers in kinds if groups]
    vars(chunk).update(
        {QUEUES: queues, "finish_grad_sync": _finishing(chunk.ddp_config, queues, chunk.finish_grad_sync)}
    )
    for accumulator in chunk.grad_accs:
        accumulator.register_prehook(functools.partial(_zero_if_absent, accumulator.variable))


def _finishing(
    config: DistributedDataParallelConfig, queues: list[Queue], finish: Callable[..., None]
) -> Callable[..., None]:
    def finish_grad_sync(*args: Any, **kwargs: Any) -> None:
        overlapping = queues if config.overlap_grad_reduce else []
        for queue in overlapping:
            queue.start_the_rest(*args, **kwargs)
        finish(*args, **kwargs)
        for queue in overlapping:
            queue.end_step()

    return finish_grad_sync


def _zero_if_absent(parameter: Tensor, gradients: tuple[Tensor | None, ...]) -> None:
    """Give a parameter a zero gradient if backward returned None, which Megatron refuses under overlap."""
    if gradients[0] is None and parameter.grad is None:
        parameter.grad = parameter.new_zeros(parameter.shape)
