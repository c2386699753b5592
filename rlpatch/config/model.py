"""Read the model's Hugging Face config from disk, without running any of its code."""

import functools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

EXPERT_KEYS = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts", "num_experts_per_tok")
PARTS = ("text_config", "vision_config", "llm_config", "thinker_config")
WITH_EXPERT_BIAS = ("deepseek_v3", "glm4_moe", "glm4_moe_lite", "nemotron_h")


@dataclass(frozen=True)
class Model:
    """A model's name or path, and its Hugging Face config."""

    name: str
    config: Mapping[str, Any]  # empty if config.json is not on this machine

    @property
    def has_experts(self) -> bool:
        """Return whether the config is that of a mixture of experts."""
        return any(part.get(key) for part in (self.config, self.config.get("text_config") or {}) for key in EXPERT_KEYS)

    @property
    def has_tower(self) -> bool:
        """Return whether the model has a vision or audio encoder."""
        parts = (value for key, value in self.config.items() if key.endswith("_config"))
        return any(isinstance(part, dict) and "hidden_size" in part for part in parts)

    @property
    def has_deepstack(self) -> bool:
        """Return whether the vision tower also feeds the first layers, as in Qwen3-VL."""
        return bool((self.config.get("vision_config") or {}).get("deepstack_visual_indexes"))

    @property
    def has_mamba(self) -> bool:
        """Return whether some of the layers are Mamba mixers."""
        return "mamba_num_heads" in self.config

    @property
    def has_recurrent_layers(self) -> bool:
        """Return whether some layers keep a state in place of keys and values, as Mamba and linear attention do."""
        keys = (*self.config, *(self.config.get("text_config") or ()))
        return any(key.startswith(("mamba_", "ssm_", "linear_", "conv_", "attn_type_list")) for key in keys)

    @property
    def router(self) -> dict[str, Any]:
        """Return the Megatron settings for expert bias and dropout that the bridges derive from the config."""
        has_bias = self.config.get("topk_method") == "noaux_tc" or self.config.get("model_type") in WITH_EXPERT_BIAS
        return {"moe_router_enable_expert_bias": has_bias, "attention_dropout": self.config.get("attention_dropout")}

    @property
    def is_named_as_moe(self) -> bool:
        """Return whether the name suggests a mixture of experts. This serves where there is no config."""
        return bool(re.search(r"-A\d+B|moe|mixtral|moonlight|deepseek-v[2-4]", self.name, re.I))


@functools.cache
def read_model(name: str) -> Model:
    """Return the model in a folder or in the Hub's local cache. Its config is empty if that cannot be read."""
    file = Path(os.path.expanduser(name)) / "config.json"
    try:
        if not file.is_file():
            from huggingface_hub import try_to_load_from_cache

            file = Path(str(try_to_load_from_cache(name, "config.json")))
        config = dict(json.loads(file.read_bytes())) if name else {}
        return Model(name, {key: value for key, value in config.items() if key not in PARTS or isinstance(value, dict)})
    except (ImportError, OSError, ValueError, TypeError, RecursionError):
        return Model(name, {})
