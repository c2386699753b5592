"""Code in verl and mbridge that takes a full-size bf16 model for granted."""

import json
import zlib
from collections.abc import Callable
from typing import Any

from rlpatch.core.bindings import rebind_functions
from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.launch import plan
from rlpatch.tools.rehearsal.shrink.architecture import MARKS, VISION


def _draw_converted_weights(module: Any) -> None:
    import torch

    @torch.no_grad()
    def draw(chunks: Any, *_: object, **__: object) -> None:
        journal.left_out("The weights in Megatron's format are not loaded. Random ones stand in.")
        for name, weight in (each for chunk in chunks for each in chunk.named_parameters()):
            seed = zlib.crc32(name.rpartition("module.")[2].encode())
            if weight.dim() > 1:
                weight.normal_(0, 0.1, generator=torch.Generator().manual_seed(seed))

    if hasattr(module, "load_mcore_dist_weights"):
        rebind_functions({id(module.load_mcore_dist_weights): draw})


def _shrink_vision_tower(module: Any) -> None:
    """verl's and mbridge's Qwen2.5-VL have the tower's full sizes written into their code."""
    full_size = module.get_vision_model_config

    def shrunk(config: Any) -> Any:
        tower, heads = full_size(config), VISION["num_heads"]
        tower.num_layers = VISION["depth"] * (tower.virtual_pipeline_model_parallel_size or 1)
        tower.hidden_size, tower.ffn_hidden_size = VISION["hidden_size"], VISION["intermediate_size"]
        tower.num_attention_heads, tower.num_query_groups, tower.kv_channels = heads, heads, tower.hidden_size // heads
        tower.fullatt_block_indexes = VISION["fullatt_block_indexes"]
        return tower

    module.get_vision_model_config = shrunk


def _use_the_small_vocabulary(kind: Any) -> None:
    """mbridge's vision models have the ids of their image tokens written into their code."""
    build = kind.__init__

    def build_then_mark(model: Any, *args: Any, **kwargs: Any) -> None:
        build(model, *args, **kwargs)
        for file in plan.current().shared.glob("model/config.json"):
            vars(model).update({key: value for key, value in json.loads(file.read_text()).items() if key in MARKS})

    kind.__init__ = build_then_mark


def _shrink_rotary_sections(module: Any) -> None:
    """Megatron-Bridge's Qwen2.5-VL divides a head's pairs of channels as if there were always 64."""
    provider = module.Qwen25VLModelProvider
    provide = provider.provide

    def shrink_then_provide(config: Any, *args: Any, **kwargs: Any) -> Any:
        config.mrope_section = [config.kv_channels * eighths // 16 for eighths in (2, 3, 3)]
        return provide(config, *args, **kwargs)

    provider.provide = shrink_then_provide


def _gather_images_in_fp32(module: Any) -> None:
    """In mbridge, a rank that has no image joins the gather with an empty tensor that is always bf16."""
    if gather := getattr(module, "AllGatherVisionEmbeddings", None):
        forward = gather.forward
        gather.forward = staticmethod(
            lambda context, share, *rest: forward(context, share if plan.current().bf16 else share.float(), *rest)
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
