"""Where SkyRL's Megatron backend reads logits."""

from __future__ import annotations

import contextlib
import functools
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING

from rlpatch.core import Site, UpstreamCall
from rlpatch.core.bindings import swapped
from rlpatch.seams import LogitsOps
from rlpatch.trainers.logits_readers import handled_by, parallel_entropy, reader

if TYPE_CHECKING:
    from torch import Tensor
    from torch.autograd import Function

MEGATRON = "skyrl.backends.skyrl_train.distributed.megatron"
FUNCTIONS = f"{MEGATRON}.model_utils"
PADDING = "result attention_mask original_attention_mask origin_seqlen post_process"


def _log_probs(group: str, call: UpstreamCall, ops: LogitsOps) -> object:
    """Run the call with only its autograd function replaced, so that SkyRL still shifts and gathers the labels."""

    def apply(original: type[Function], logits: Tensor, labels: Tensor, *rest: object) -> Tensor:
        # Unchunked, SkyRL keeps a softmax for backward, and not the logits themselves.
        result = ops.log_probs(logits, labels, call.argument(group), copy=not original.__name__.startswith("Chunked"))
        return original.apply(ops.real(logits), labels, *rest) if result is None else result

    module = sys.modules[FUNCTIONS]
    with contextlib.ExitStack() as stack:
        for name in ("DistributedLogprob", "ChunkedDistributedLogprob"):
            replacement = SimpleNamespace(apply=functools.partial(apply, getattr(module, name)))
            stack.enter_context(swapped(module, name, replacement))
        return call.proceed()


def _weighted_entropy(ops: LogitsOps, logits: Tensor, weights: Tensor) -> Tensor | None:
    entropy = parallel_entropy(ops, logits)
    return None if entropy is None else (entropy * weights).sum()


def _pad_again(call: UpstreamCall, ops: LogitsOps) -> object:
    """Pad lazy logits lazily. Without packing, SkyRL copies the logits into a wider tensor, sample by sample."""
    if not ops.holds(call.argument("result")):
        return call.proceed()
    rest = {name: call.argument(name) for name in PADDING.split()[1:]}
    original = sys.modules[f"{MEGATRON}.megatron_utils"].recover_left_padding
    return ops.padded(call.argument("result"), functools.partial(original, **rest))


READERS = [
    *(
        Site(
            f"{FUNCTIONS}:from_parallel_logits_to_logprobs{suffix}",
            "",
            group,
            handled_by(functools.partial(_log_probs, group)),
        )
        for suffix, group in (("", "tp_group"), ("_packed_sequences", "group"))
    ),
    reader(f"{FUNCTIONS}:vocab_parallel_entropy", "", "vocab_parallel_logits", parallel_entropy),
    reader(
        f"{FUNCTIONS}:vocab_parallel_entropy_weighted_sum", ">=0.4", "vocab_parallel_logits weights", _weighted_entropy
    ),
]
PADDER = Site(f"{MEGATRON}.megatron_utils:recover_left_padding", takes=PADDING, read=handled_by(_pad_again))
