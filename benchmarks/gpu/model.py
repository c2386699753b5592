"""A megatron-core GPT model, with Transformer Engine's layers where that is installed."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor
from torch.nn import functional

FULL_RECOMPUTATION = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    vocabulary: int
    response: int  # tokens
    groups: int
    repeats: int
    prompt_factor: int = 4  # times the response
    recomputes: bool = False


class PackedAttention(torch.nn.Module):
    """Megatron's own attention takes no packed rows, so this gives each row to torch's kernel."""

    def __init__(self, **_: object) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any) -> Tensor:
        lengths = options["packed_seq_params"].cu_seqlens_q.diff().tolist()
        rows = zip(*(tensor.transpose(0, 1)[None].split(lengths, 2) for tensor in (query, key, value)), strict=True)
        mixed = [functional.scaled_dot_product_attention(*row, is_causal=True, enable_gqa=True) for row in rows]
        return torch.cat([output[0].transpose(0, 1) for output in mixed])


def uses_transformer_engine(dtype: torch.dtype) -> bool:
    """Not in fp32, where its products are TF32 and its attention takes no packed rows."""
    return dtype is torch.bfloat16 and importlib.util.find_spec("transformer_engine") is not None


def join_group() -> None:
    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def build(size: Size, dtype: torch.dtype) -> DistributedDataParallel:
    config = TransformerConfig(
        num_layers=size.layers,
        hidden_size=size.width,
        ffn_hidden_size=3 * size.width,
        num_attention_heads=size.heads,
        num_query_groups=size.heads // 2,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=dtype is torch.bfloat16,
        params_dtype=dtype,
        **(FULL_RECOMPUTATION if size.recomputes else {}),
    )
    if uses_transformer_engine(dtype):
        layer = get_gpt_layer_with_transformer_engine_spec()
    else:
        layer = get_gpt_layer_local_spec(normalization="RMSNorm")
        layer.submodules.self_attention.submodules.core_attention = PackedAttention
    model = GPTModel(config, layer, size.vocabulary, 8 * size.response, position_embedding_type="rope").cuda()
    settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    return DistributedDataParallel(config, settings, Float16Module(config, model) if config.bf16 else model)
