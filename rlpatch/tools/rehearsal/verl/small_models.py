"""Adapt the code in verl and mbridge that takes a full-size bf16 model for granted."""

import json
import zlib
from collections.abc import Callable
from typing import Any

from rlpatch.core.bindings import rebind_functions
from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.launch import plan
from rlpatch.tools.rehearsal.shrink.architecture import VISION, VISION_TOKENS


def _draw_converted_weights(module: Any) -> None:
    import torch

    @torch.no_grad()
    def draw(chunks: Any, *_: object, **__: object) -> None:
        journal.left_out("The weights in Megatron's format are not loaded. Random ones are used.")
        for name, weight in (pair for chunk in chunks for pair in chunk.named_parameters()):
            seed = zlib.crc32(name.rpartition("module.")[2].encode())
            if weight.dim() > 1:
                weight.normal_(0, 0.1, generator=torch.Generator().manual_seed(seed))

    if hasattr(module, "load_mcore_dist_weights"):
        rebind_functions({id(module.load_mcore_dist_weights): draw})


def _shrink_vision_tower(module: Any) -> None:
    """Shrink Qwen2.5-VL's vision tower, whose full sizes are written into verl's and mbridge's code."""
    full_size = module.get_vision_model_config

    def shrunk(config: Any) -> Any:
        tower, heads = full_size(config), VISION["num_heads"]
        tower.num_layers = VISION["depth"] * (tower.virtual_pipeline_model_parallel_size or 1)
        tower.hidden_size, tower.ffn_hidden_size = VISION["hidden_size"], VISION["intermediate_size"]
        tower.num_attention_heads, tower.num_query_groups, tower.kv_channels = heads, heads, tower.hidden_size // heads
        tower.fullatt_block_indexes = VISION["fullatt_block_indexes"]
        return tower

    module.get_vision_model_config = shrunk


def _use_the_small_vocabulary(model_class: Any) -> None:
    """Give mbridge's vision models the small tokenizer's image token ids, in place of those in their code."""
    build = model_class.__init__

    def build_then_mark(model: Any, *args: Any, **kwargs: Any) -> None:
        build(model, *args, **kwargs)
        for file in plan.current().shared.glob("model/config.json"):
            vars(model).update(
                {key: value for key, value in json.loads(file.read_text()).items() if key in VISION_TOKENS}
            )

    model_class.__init__ = build_then_mark


def _shrink_rotary_sections(module: Any) -> None:
    """Fit Qwen2.5-VL's rotary sections to the small head. Megatron-Bridge assumes 64 pairs of channels."""
    provider = module.Qwen25VLModelProvider
    provide = provider.provide

    def shrink_then_provide(config: Any, *args: Any, **kwargs: Any) -> Any:
        config.mrope_section = [config.kv_channels * eighths // 16 for eighths in (2, 3, 3)]
        return provide(config, *args, **kwargs)

    provider.provide = shrink_then_provide


def _gather_images_in_fp32(module: Any) -> None:
    """Gather image embeddings in fp32. In mbridge, a rank with no image always joins with an empty bf16 tensor."""
    if gather := getattr(module, "AllGatherVisionEmbeddings", None):
        forward = gather.forward
        gather.forward = staticmethod(
            lambda context, shard, *rest: forward(context, shard if plan.current().bf16 else shard.float(), *rest)
        )


ADAPTERS: dict[str, Callable[[Any], object]] = {
    "verl.models.mcore.qwen2_5_vl.vision_config": _shrink_vision_tower,
    "megatron.bridge.models.qwen_vl.qwen25_vl_provider": _shrink_rotary_sections,
    "mbridge.core.util": _gather_images_in_fp32,
    "mbridge.models.qwen2_5_vl.transformer_config": _shrink_vision_tower,
    "mbridge.models.qwen2_5_vl.model": lambda module: _use_the_small_vocabulary(module.Qwen2_5VLModel),
    "mbridge.models.qwen3_vl.model": lambda module: _use_the_small_vocabulary(module.Qwen3VLModel),
    "verl.utils.model": _draw_converted_weights,
}
