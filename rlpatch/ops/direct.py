"""The body of `ops.logprob_entropy`. It is a module of its own because it imports torch."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from rlpatch.ops import arguments
from rlpatch.ops.division import Division
from rlpatch.ops.softmax import Softmax, working_type


# A compiler would trace the node's backward before the labels are known, and leave their term out.
@torch.compiler.disable
def logprob_entropy(
    logits: Tensor, labels: Tensor, temperature: float | Tensor, group: dist.ProcessGroup | None, *, overwrite: bool
) -> tuple[Tensor, Tensor]:
    """Validate the arguments, and return log-probs and entropy as `ops.logprob_entropy` describes."""
    arguments.check(logits, labels)
    temperatures, dtype = arguments.per_row(temperature, labels), working_type(logits.dtype)
    first_column, vocabulary = _place_in_vocabulary(logits, group)
    arguments.check_range(labels, vocabulary)
    divisions = [] if temperatures is None else [Division(temperatures.to(dtype, copy=True), dtype)]
    softmax = Softmax(logits, divisions, overwrite)
    stats = softmax.stats(labels.reshape(-1).long() - first_column).join(group)
    return stats.log_probs(labels.reshape(-1), vocabulary).view(labels.shape), stats.entropy().view(labels.shape)


def _place_in_vocabulary(logits: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor | int, Tensor | int]:
    """Return this rank's first column, and the size of the whole vocabulary. The ranks' shards need not be equal."""
    if group is None or dist.get_world_size(group) == 1:
        return 0, logits.shape[-1]
    widths = logits.new_empty((dist.get_world_size(group), 1), dtype=torch.long)
    dist.all_gather(list(widths), widths.new_full((1,), logits.shape[-1]), group=group)
    return widths[: dist.get_rank(group)].sum(), widths.sum()
