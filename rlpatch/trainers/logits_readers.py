"""Helpers for the sites at which a trainer turns logits into log-probs or entropy."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from rlpatch.core import Site, UpstreamCall
from rlpatch.seams import LogitsOps

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

Handler = Callable[[UpstreamCall, LogitsOps], object]


def handled_by(handler: Handler) -> Callable[[UpstreamCall], Callable[[LogitsOps], object]]:
    """Return a site's `read` function that lets the `logits` patch run the call as `handler(call, ops)`."""
    return lambda call: functools.partial(handler, call)


def reader(
    target: str, releases: str, takes: str, compute: Callable[..., Tensor | None]
) -> Site[Callable[[LogitsOps], object]]:
    """Return a site for a function of the logits, whose result `compute` gives instead.

    `compute(ops, *arguments)` gets the arguments in `takes`, the logits first. If it returns None, upstream's function
    runs on the real logits.
    """

    def read(call: UpstreamCall, ops: LogitsOps) -> object:
        names = takes.split()
        result = compute(ops, *map(call.argument, names))
        if result is not None:
            return result
        call.replace(names[0], ops.real(call.argument(names[0])))
        return call.proceed()

    return Site(target, releases, takes, handled_by(read))


def _vocabulary_group() -> ProcessGroup:
    return sys.modules["megatron.core.parallel_state"].get_tensor_model_parallel_group()


def parallel_log_probs(ops: LogitsOps, logits: Tensor, labels: Tensor) -> Tensor | None:
    """Return the log-probs from logits whose vocabulary is split among Megatron's TP ranks."""
    return ops.log_probs(logits, labels, _vocabulary_group())


def parallel_entropy(ops: LogitsOps, logits: Tensor) -> Tensor | None:
    """Return the entropy of logits whose vocabulary is split among Megatron's TP ranks."""
    return ops.entropy(logits, _vocabulary_group())
