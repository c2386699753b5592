"""vLLM's attention over a paged cache of keys and values, each of which is [block, head, slot, channel]."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlpatch.tools.rehearsal.cpu.kernels import refuse


def _refuse_quantized(kernel: str, k_scale: float = 1.0, v_scale: float = 1.0, kv_cache_dtype: str = "auto") -> None:
    refuse(kernel, k_scale=k_scale != 1, v_scale=v_scale != 1, kv_cache_dtype=kv_cache_dtype != "auto")


def compute_slot_mapping_kernel_impl(
    bounds: Tensor, positions: Tensor, blocks: Tensor, slots: Tensor, size: int
) -> None:
    """Write each new token's place in the cache. `blocks` has a row for each request, and `size` is a block's."""
    count = int(bounds[-1])
    request, position = torch.bucketize(torch.arange(count), bounds[1:], right=True), positions[:count]
    slots[:count] = size * blocks[request, position // size] + position % size


def cpu_attn_reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    _instruction_set: str,
    **scales: Any,
) -> None:
    """Put the new keys and values in their slots. Padding has a negative one."""
    _refuse_quantized("vLLM's cache", **scales)
    is_real, size = slots >= 0, key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[is_real] // size, :, slots[is_real] % size] = new[: len(slots)][is_real]


def cpu_attn_get_scheduler_metadata(**_: object) -> None:
    """Return no plan for the threads, since torch makes its own."""


def cpu_attention_with_kv_cache(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    causal: bool,
    sliding_window: int,
    **options: Any,
) -> None:
    """Write the attention of each request's new tokens over all of its cached ones."""
    unused = {name: options.pop(name, None) for name in ("alibi_slopes", "softcap", "s_aux", "dynamic_causal")}
    refuse("vLLM's attention", bidirectional=not causal, scheduler_metadata=options.pop("scheduler_metadata"), **unused)
    _refuse_quantized("vLLM's attention", **options)
    # Every request is padded to the most new tokens, with copies of its last one.
    new_tokens, longest = query_start_loc.diff()[:, None], int(seq_lens.max())
    steps = torch.minimum(torch.arange(int(new_tokens.max())), new_tokens - 1)
    tokens = query_start_loc[:-1, None] + steps
    distance = (seq_lens[:, None] - new_tokens + steps)[..., None] - torch.arange(longest)
    is_seen = (distance >= 0) & (distance < (sliding_window if sliding_window > 0 else longest))
    places = torch.arange(longest)
    blocks, slots = block_table[:, places // key_cache.shape[2]], places % key_cache.shape[2]
    inputs = (query[tokens], key_cache[blocks, :, slots], value_cache[blocks, :, slots])
    mixed = functional.scaled_dot_product_attention(
        *(tensor.transpose(1, 2) for tensor in inputs), attn_mask=is_seen[:, None], scale=scale, enable_gqa=True
    )
    output[tokens] = mixed.transpose(1, 2)
