"""Plain-torch layers in place of Transformer Engine's. They accept packed sequences, as Megatron's own do not."""

from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch.nn import functional


def _norm_weight(config: Any, size: int) -> torch.nn.Parameter:
    weight = torch.nn.Parameter(torch.ones(size, dtype=config.params_dtype))
    vars(weight)["sequence_parallel"] = config.sequence_parallel  # Megatron then sums its gradient over TP
    return weight


class RMSNorm(torch.nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: object) -> None:
        super().__init__()
        self.weight, self.eps = _norm_weight(config, hidden_size), eps

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(hidden, self.weight.shape, self.weight, self.eps)


class LayerNormColumnParallelLinear(ColumnParallelLinear):
    def __init__(self, input_size: int, output_size: int, *, config: Any, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = _norm_weight(config, input_size)

    def forward(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        weight = self.layer_norm_weight
        normed = functional.rms_norm(hidden, weight.shape, weight, self.config.layernorm_epsilon)
        return super().forward(normed, *args, **kwargs)


class GroupedLinear(torch.nn.Module):
    """One weight for each local expert. Experts are not split across TP ranks here."""

    def __init__(self, experts: int, input_size: int, output_size: int, *, config: Any, **_: object) -> None:
        super().__init__()
        for expert in range(experts):
            weight = torch.nn.Parameter(torch.zeros(output_size, input_size, dtype=config.params_dtype))
            vars(weight)["allreduce"] = config.expert_model_parallel_size == 1
            self.register_parameter(f"weight{expert}", weight)

    def forward(self, tokens: torch.Tensor, tokens_per_expert: list[int]) -> tuple[torch.Tensor, None]:
        return torch.cat(list(map(functional.linear, tokens.split(tokens_per_expert), self.parameters()))), None


class CausalAttention(torch.nn.Module):
    """Padded rows are padded on the right, so the causal mask is the only one needed."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, **options: Any
    ) -> torch.Tensor:
        packing = options.get("packed_seq_params")
        if packing is None:
            return self._attend(query, key, value)
        bounds = packing.cu_seqlens_q if packing.cu_seqlens_q_padded is None else packing.cu_seqlens_q_padded
        sequences = (tensor.unsqueeze(1).split(bounds.diff().tolist()) for tensor in (query, key, value))
        return torch.cat([self._attend(*each) for each in zip(*sequences, strict=True)]).squeeze(1)

    @staticmethod
    def _attend(*inputs: torch.Tensor) -> torch.Tensor:
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in inputs)  # from [seq, batch, head, dim]
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return mixed.permute(2, 0, 1, 3).flatten(2)


def plain_layer(config: Any) -> Any:
    """With Megatron's own parameter names, which Megatron-Bridge maps."""
    layer = get_gpt_layer_local_spec(
        num_experts=config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
    )
    layer.submodules.self_attention.submodules.core_attention = CausalAttention
    return layer


def fused_block(config: Any, vp_stage: int | None) -> Any:
    """With Transformer Engine's parameter names, the only ones that mbridge and verl's own exporter map."""
    layer = plain_layer(config)
    parts, attention = layer.submodules, layer.submodules.self_attention.submodules
    parts.sharded_state_dict_keys_map = {}
    parts.input_layernorm, attention.linear_qkv = IdentityOp, LayerNormColumnParallelLinear
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    mlp = getattr(parts.mlp, "submodules", None) or parts.mlp.keywords["submodules"]  # a partial from 0.19
    if config.num_moe_experts:
        grouped = MLPSubmodules(linear_fc1=GroupedLinear, linear_fc2=GroupedLinear)
        parts.pre_mlp_layernorm, mlp.experts = RMSNorm, ModuleSpec(TEGroupedMLP, submodules=grouped)
    else:
        parts.pre_mlp_layernorm, mlp.linear_fc1 = IdentityOp, LayerNormColumnParallelLinear
    count = get_num_layers_to_build(config) if vp_stage is None else get_num_layers_to_build(config, vp_stage)
    return TransformerBlockSubmodules([layer] * count, layer_norm=RMSNorm)
