"""Start each gradient bucket's reduction at the same place in the order on every rank, whichever gradients come.

Megatron starts a bucket once all its parameters have a gradient, and asserts that this happens. A tower on a text
batch, an idle adapter or an untrained head breaks that, perhaps on one rank only.
"""

import functools
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from rlpatch.core.errors import UnsupportedError
from rlpatch.trainers.megatron.logits import language_model

QUEUES = "rlpatch_queues"  # an attribute of the model chunk


class Queue:
    """The bucket groups that share a communicator. The first step only counts each parameter's gradients."""

    def __init__(self, groups: list[Any], communicator: Any, irregular: set[Any]) -> None:
        self._groups, self._communicator, self._irregular = groups, communicator, irregular
        self._starts = {group: group.start_grad_sync for group in groups}
        self._expected: Counter[Any] | None = None
        self.early: list[Any] = []  # those whose gradients all came, on every rank
        self._reset()
        for group in groups:
            group.register_grad_ready = functools.partial(self._note, group)
            group.start_grad_sync = functools.partial(self._start, group)

    def _reset(self) -> None:
        self.seen: Counter[Any] = Counter()
        self._started: set[Any] = set()
        self._waiting = deque(self.early)
        self._missing = {group: len(group.params) for group in self._groups}

    def _note(self, group: Any, parameter: Any, *args: Any) -> None:
        if not group.is_last_microbatch:
            return
        if group in self._started:
            raise UnsupportedError("a gradient came after its bucket was reduced. Set overlap.grad_reduce=False.")
        self.seen[parameter] += 1
        if self._expected and (beyond := self.seen[parameter] - self._expected[parameter]) >= 0:
            self._missing[group] += len(group.params) if beyond else -1
            while self._waiting and not self._missing[self._waiting[0]]:
                self._start(self._waiting.popleft(), *args)

    def _start(self, group: Any, *args: Any, **kwargs: Any) -> None:
        if not group.ddp_config.overlap_grad_reduce:
            self._starts[group](*args, **kwargs)
        elif group not in self._started and not getattr(group, "grad_reduce_finished", False):
            self._started.add(group)
            self._starts[group](*args, **kwargs)

    def start_the_rest(self, *args: Any, **kwargs: Any) -> None:
        for group in (*self.early, *self._groups):
            self._start(group, *args, **kwargs)

    def end_step(self) -> None:
        if self._expected is None:
            self._expected, self.early = self.seen, self._regular_everywhere()
        self._reset()

    def _regular_everywhere(self) -> list[Any]:
        import torch
        import torch.distributed as dist

        def gradients(group: Any) -> int:
            counts = [0 if each in self._irregular else self.seen[each] for each in group.params]
            return sum(counts) if all(counts) else 0

        counts = torch.tensor(list(map(gradients, self._groups)), device=self._groups[0].buckets[0].grad_data.device)
        extremes = torch.stack([counts, -counts])
        dist.all_reduce(extremes, dist.ReduceOp.MIN, self._communicator)
        pairs = zip(self._groups, *extremes.tolist(), strict=True)
        return [group for group, least, minus_most in pairs if 0 < least == -minus_most]


def queues_of(chunk: Any) -> list[Queue]:
    return list(vars(chunk).get(QUEUES, ()))


def reduce_in_order(chunk: Any) -> None:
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


def _finishing(config: Any, queues: list[Queue], finish: Callable[..., None]) -> Callable[..., None]:
    def finish_grad_sync(*args: Any, **kwargs: Any) -> None:
        overlapping = queues if config.overlap_grad_reduce else []
        for queue in overlapping:
            queue.start_the_rest(*args, **kwargs)
        finish(*args, **kwargs)
        for queue in overlapping:
            queue.end_step()

    return finish_grad_sync


def _zero_if_absent(parameter: Any, gradients: tuple[Any, ...]) -> None:
    """A backward function may return None, which Megatron refuses under overlap."""
    if gradients[0] is None and parameter.grad is None:
        parameter.grad = parameter.new_zeros(parameter.shape)
