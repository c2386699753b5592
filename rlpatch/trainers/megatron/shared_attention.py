"""Run attention only for the queries that a micro-batch computes, each against all the keys of its sample.

The computed tokens of a sample are always its last ones. That is the bottom-right causal mask, which Transformer Engine
has and Megatron has no name for. The queries are picked after the rotary embedding, which counts from a sample's start.
"""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from rlpatch.planning.padding import rounded_up

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

REFUSED = "rlpatch_refuses_shared_queries"  # set on a module whose backends lack the mask
NO_BACKEND = "No dot product attention backend"
LENGTH_MULTIPLE = 64  # cuDNN 9.6 takes the mask only if the longest query and key are multiples of this
NEEDS_EVERY_QUERY = ("qk_clip", "log_max_attention_logit", "fp8_dot_product_attention", "fp8_multi_head_attention")


class MaskType(enum.Enum):
    """Megatron's wrapper passes on only a mask type's name."""

    padding_causal_bottom_right = enum.auto()


class Segments(NamedTuple):
    """What `prefix_tree.segments_of` gives, on the device."""

    keys: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    longest_query: int
    longest_key: int


def takes_shared_queries(core_attention: Module) -> bool:
    """Return whether this is Megatron's own wrapper of Transformer Engine. A subclass may count positions itself."""
    wrappers = sys.modules.get("megatron.core.extensions.transformer_engine")
    return (
        type(core_attention) is getattr(wrappers, "TEDotProductAttention", None)
        and not vars(core_attention).get(REFUSED)
        and core_attention.config.context_parallel_size == 1  # every backend refuses the mask under CP
        and not any(getattr(core_attention.config, name, None) for name in NEEDS_EVERY_QUERY)
    )


def attend(
    core_attention: Module,
    forward: Callable[..., Tensor],
    computed: Tensor,
    segments: Segments,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Tensor | None:
    """Return the computed tokens' attention, given `forward`'s arguments for whole samples. None if that is refused."""
    is_causal = getattr(kwargs.get("attn_mask_type"), "name", None) in ("causal", "padding_causal")
    if not (is_causal and len(args) >= 3 and kwargs.get("attention_bias") is None):
        return None
    query, key, value, *rest = args
    packed = dataclasses.replace(
        kwargs["packed_seq_params"],
        cu_seqlens_q=segments.query_bounds,
        cu_seqlens_kv=segments.key_bounds,
        cu_seqlens_q_padded=None,  # any tensor here would be taken for gaps, which FlashAttention 2 cannot have
        cu_seqlens_kv_padded=None,
        max_seqlen_q=rounded_up(segments.longest_query, LENGTH_MULTIPLE),
        max_seqlen_kv=rounded_up(segments.longest_key, LENGTH_MULTIPLE),
        **{name: None for name in ("total_tokens", "pad_between_seqs") if name in vars(kwargs["packed_seq_params"])},
    )
    picked = query.index_select(0, computed), key.index_select(0, segments.keys), value.index_select(0, segments.keys)
    changes = {"attn_mask_type": MaskType.padding_causal_bottom_right, "packed_seq_params": packed}
    try:
        output = forward(*picked, *rest, **kwargs | changes)
    except ValueError as error:
        if NO_BACKEND not in str(error):
            raise
        output = None
    if output is None or _has_run_unfused(core_attention):
        vars(core_attention)[REFUSED] = True
        return None
    return output


def _has_run_unfused(core_attention: Module) -> bool:
    """Return whether Transformer Engine fell back on its plain attention, whose memory is quadratic in the length."""
    base = next(kind for kind in type(core_attention).__mro__ if kind.__name__ == "DotProductAttention")
    return bool(getattr(sys.modules[base.__module__], "_attention_backends", {}).get("use_unfused_attention"))
