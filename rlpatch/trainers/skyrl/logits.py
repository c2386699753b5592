"""Where SkyRL's Megatron backend reads logits."""

import contextlib
import functools
import sys
from types import SimpleNamespace
from typing import Any

from rlpatch.core import Site, UpstreamCall
from rlpatch.core.bindings import swapped
from rlpatch.seams import Scorer
from rlpatch.trainers.logits_readers import handled_by, parallel_entropy, reader

MEGATRON = "skyrl.backends.skyrl_train.distributed.megatron"
FUNCTIONS = f"{MEGATRON}.model_utils"
PADDING = "result attention_mask original_attention_mask origin_seqlen post_process"


def _log_probs(group: str, call: UpstreamCall, scorer: Scorer) -> object:
    """SkyRL shifts, splits and gathers the labels around one autograd function, and only that is replaced."""

    def apply(own: Any, logits: Any, labels: Any, *rest: object) -> Any:
        # Unchunked, SkyRL keeps a softmax for backward, and not the logits themselves.
        result = scorer.log_probs(logits, labels, call.argument(group), copy=not own.__name__.startswith("Chunked"))
        return own.apply(scorer.real(logits), labels, *rest) if result is None else result

    module = sys.modules[FUNCTIONS]
    with contextlib.ExitStack() as stack:
        for name in ("DistributedLogprob", "ChunkedDistributedLogprob"):
            stand_in = SimpleNamespace(apply=functools.partial(apply, getattr(module, name)))
            stack.enter_context(swapped(module, name, stand_in))
        return call.proceed()


def _weighted_entropy(scorer: Scorer, logits: Any, weights: Any) -> Any:
    each = parallel_entropy(scorer, logits)
    return None if each is None else (each * weights).sum()


def _pad_again(call: UpstreamCall, scorer: Scorer) -> object:
    """Without packing, SkyRL copies the logits into a wider tensor, row by row."""
    if not scorer.holds(call.argument("result")):
        return call.proceed()
    rest = {name: call.argument(name) for name in PADDING.split()[1:]}
    own = sys.modules[f"{MEGATRON}.megatron_utils"].recover_left_padding
    return scorer.padded(call.argument("result"), functools.partial(own, **rest))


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
