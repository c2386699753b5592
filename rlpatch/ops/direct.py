"""The body of `logprob_entropy`, apart because it imports torch."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlpatch.ops import arguments
from rlpatch.ops.division import Division
from rlpatch.ops.softmax import Softmax, working_type


# A compiler would trace the node's backward before the labels are known, and leave their term out.
@torch.compiler.disable
def logprob_entropy(
    logits: Tensor, labels: Tensor, temperature: float | Tensor, group: Any, overwrite: bool
) -> tuple[Tensor, Tensor]:
    arguments.check(logits, labels)
    each, dtype = arguments.per_row(temperature, labels), working_type(logits.dtype)
    first_column, vocabulary = _place_in_vocabulary(logits, group)
    arguments.check_range(labels, vocabulary)
    softmax = Softmax(logits, [] if each is None else [Division(each.to(dtype, copy=True), dtype)], overwrite)
    whole = softmax.share(labels.reshape(-1).long() - first_column).join(group)
    return whole.log_probs(labels.reshape(-1), vocabulary).view(labels.shape), whole.entropy().view(labels.shape)


def _place_in_vocabulary(logits: Tensor, group: Any) -> tuple[Tensor | int, Tensor | int]:
    """This rank's first column, and the whole width. The ranks' slices need not be equal."""
    if group is None or dist.get_world_size(group) == 1:
        return 0, logits.shape[-1]
    widths = logits.new_empty((dist.get_world_size(group), 1), dtype=torch.long)
    dist.all_gather(list(widths), widths.new_full((1,), logits.shape[-1]), group=group)
    return widths[: dist.get_rank(group)].sum(), widths.sum()
