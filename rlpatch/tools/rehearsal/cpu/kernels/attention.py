"""Transformer Engine's attention: packed or padded sequences, whole or split over context-parallel ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from rlpatch.tools.rehearsal.cpu.kernels.linear import TransformerEngineBaseModule


class _GatherShards(torch.autograd.Function):
    """An all-gather that autograd can differentiate."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: dist.ProcessGroup) -> Tensor:
        """Return every rank's tensor, stacked."""
        ctx.group, shards = group, shard.new_empty((group.size(), *shard.shape))
        dist.all_gather(list(shards), shard.contiguous(), group=group)
        return shards

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Return this rank's part of the gradient, summed over the ranks."""
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[ctx.group.rank()], None


def _positions(length: int, ranks: int) -> Tensor:
    """Return each rank's token positions. Of twice as many parts as ranks, each rank takes one from either end."""
    if ranks == 1:
        return torch.arange(length)[None]
    parts = torch.arange(length * ranks).view(2 * ranks, -1)
    return torch.cat([parts[:ranks], parts[ranks:].flip(0)], dim=1)


def thd_get_partitioned_indices(bounds: Tensor, total: int, ranks: int, rank: int) -> Tensor:
    """Return the indices of one context-parallel rank's tokens among packed sequences."""
    if total % (2 * ranks):
        raise RuntimeError(f"{total} tokens cannot be cut into {2 * ranks} parts")
    spans = zip(bounds[:-1].tolist(), bounds.diff().tolist(), strict=True)
    return torch.cat([start + _positions(length // ranks, ranks)[rank] for start, length in spans]).int()


class DotProductAttention(TransformerEngineBaseModule):
    """Attention through torch's `scaled_dot_product_attention`, with grouped queries and a sliding window."""

    def __init__(self, num_attention_heads: int, kv_channels: object, **options: Any) -> None:
        super().__init__()
        self.attention_dropout, self.softmax_scale = options.get("attention_dropout", 0.0), options.get("softmax_scale")
        self.attn_mask_type, self.window_size = options.get("attn_mask_type", "causal"), options.get("window_size")
        self.cp_group: Any = options.get("cp_group")
        self.cp_comm_type = options.get("cp_comm_type", "p2p")
        if options.get("softmax_type", "vanilla") != "vanilla":
            raise NotImplementedError("the rehearsal's attention has no sinks")

    def set_context_parallel_group(self, cp_group: dist.ProcessGroup, *_: object, **__: object) -> None:
        """Set the ranks over which each sequence is split."""
        self.cp_group = cp_group

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Return the attention output. Inputs are [token, batch, head, dim], without the batch if they are packed."""
        mask_type, packed = options.get("attn_mask_type") or self.attn_mask_type, query.dim() == 3
        is_split = self.cp_group is not None and self.cp_group.size() > 1
        key, value = (
            _GatherShards.apply(tensor, self.cp_group) if is_split else tensor[None] for tensor in (key, value)
        )
        if not packed:  # Transformer Engine reads the mask only for the types that say so
            is_masked = "padding" in mask_type or mask_type == "arbitrary"
            return self._attend(
                query, key, value, causal="causal" in mask_type, masked=attention_mask if is_masked else None
            )
        bounds = options.get("cu_seqlens_q_padded")
        lengths = ((options["cu_seqlens_q"] if bounds is None else bounds).diff() // len(key)).tolist()
        lengths.append(len(query) - sum(lengths))  # padding after the last sequence
        queries, keys, values = query.split(lengths), key.split(lengths, 1), value.split(lengths, 1)
        outputs = [
            self._attend(q[:, None], k[:, :, None], v[:, :, None], causal="causal" in mask_type, masked=None)
            for q, k, v in zip(queries, keys, values, strict=True)
            if len(q)
        ]
        return torch.cat(outputs).squeeze(1)

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, *, causal: bool, masked: Tensor | None) -> Tensor:
        """Attend within unpacked sequences. `keys` and `values` have a shard for each context-parallel rank."""
        ranks, window = len(keys), (self.window_size or (-1, 0))[0]
        visible = None if masked is None else ~masked
        if causal and (ranks > 1 or window >= 0 or visible is not None):
            positions = _positions(len(query), ranks)
            distance = positions[self.cp_group.rank() if ranks > 1 else 0, :, None] - positions.flatten()
            allowed = (distance >= 0) & (distance <= window if window >= 0 else True)
            visible = allowed if visible is None else visible & allowed
        mixed = functional.scaled_dot_product_attention(
            *(tensor.permute(1, 2, 0, 3) for tensor in (query, keys.flatten(0, 1), values.flatten(0, 1))),
            attn_mask=visible,
            dropout_p=self.attention_dropout if self.training else 0.0,
            is_causal=causal and visible is None,
            scale=self.softmax_scale,
            enable_gqa=True,
        )
        return mixed.permute(2, 0, 1, 3).flatten(2)
