"""Shrink a Hugging Face config to small sizes, and keep its kinds of layer."""

import copy
import re
from collections.abc import Mapping
from typing import Any

Config = dict[str, Any]
VOCABULARY = 512
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": VOCABULARY,
    "head_dim": 16,
    "num_attention_heads": 4,
    "sliding_window": 32,
    "max_position_embeddings": 8192,
    "initializer_range": 0.1,
    # Experts
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    "moe_shared_expert_intermediate_size": 32,
    # Latent attention
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "qk_head_dim": 24,
    # Linear attention and Mamba
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 4,
    "full_attention_interval": 2,
    "num_nextn_predict_layers": 1,
    "mtp_num_hidden_layers": 1,
}
VISION: Config = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 4,
    "embed_dim": 64,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [1],
}
VISION_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "vision_token_id": "<|vision_pad|>",
}


def text_part(config: Config) -> Config:
    """Return the language model's settings, which a multimodal config nests under `text_config`."""
    return config | (config.get("text_config") or {})


def kinds_of_layer(config: Config) -> int:
    """Return how many different kinds of layer the model has."""
    text = text_part(config)
    return max(len(set(text.get(key) or "")) for key in ("layer_types", "hybrid_override_pattern")) or 1


def shrunk(config: Config, layers: int, tp: int, token_ids: Mapping[str, int]) -> Config:
    """Return a small copy of the config, in fp32 and without dropout, whose special tokens have these ids."""
    small = copy.deepcopy(config)
    small.pop("quantization_config", None)
    for text in filter(None, (small, small.get("text_config"))):
        text |= {key: size for key, size in TEXT.items() if text.get(key) and key != "vocab_size" and text[key] > size}
        text |= {key: token_ids.get(VISION_TOKENS.get(key, ""), 0) for key in text if key.endswith("_token_id")}
        text |= {key: 0.0 for key in text if re.search("dropout$|pdrop$", key)}
        text |= {key: "float32" for key in ("dtype", "torch_dtype") if key in text}
        if "num_hidden_layers" in text:
            _shrink_layers(text, text_part(config), layers, tp)
    if vision := small.get("vision_config"):
        vision |= {key: size for key, size in VISION.items() if vision.get(key)}
    return small


def _shrink_layers(text: Config, old: Config, layers: int, tp: int) -> None:
    text |= {key: TEXT[key] for key in ("vocab_size", "hidden_size", "initializer_range")}
    text |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0) | {"num_hidden_layers": layers}
    is_grouped = old.get("num_key_value_heads", old["num_attention_heads"]) < old["num_attention_heads"]
    text["num_key_value_heads"] = max(2, tp) if is_grouped else text["num_attention_heads"]
    if "max_window_layers" in text:
        text["max_window_layers"] = layers if old["max_window_layers"] >= old["num_hidden_layers"] else 1
    for key in filter(old.get, ("layer_types", "mlp_layer_types", "hybrid_override_pattern", "layers_block_type")):
        kinds = list(dict.fromkeys(old[key]))
        cycle = [kinds[min(i, len(kinds) - 1) if key == "mlp_layer_types" else i % len(kinds)] for i in range(layers)]
        text[key] = "".join(cycle) if isinstance(old[key], str) else cycle
    for rope in filter(None, map(text.get, ("rope_scaling", "rope_parameters"))):
        if "mrope_section" in rope:
            if "partial_rotary_factor" in rope:
                rope["partial_rotary_factor"] = 0.5
            pairs = int(TEXT["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
            rope["mrope_section"] = [pairs // 2, pairs // 4, pairs // 4]
