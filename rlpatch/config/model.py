"""The model's Hugging Face config, read from disk without running any of its code."""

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
    name: str
    config: Mapping[str, Any]  # empty if config.json is not on this machine

    @property
    def has_experts(self) -> bool:
        return any(part.get(key) for part in (self.config, self.config.get("text_config") or {}) for key in EXPERT_KEYS)

    @property
    def has_tower(self) -> bool:
        """For vision or audio."""
        parts = (value for key, value in self.config.items() if key.endswith("_config"))
        return any(isinstance(part, dict) and "hidden_size" in part for part in parts)

    @property
    def has_deepstack(self) -> bool:
        """Whether the vision tower also feeds the first layers, as in Qwen3-VL."""
        return bool((self.config.get("vision_config") or {}).get("deepstack_visual_indexes"))

    @property
    def has_mamba(self) -> bool:
        return "mamba_num_heads" in self.config

    @property
    def router(self) -> dict[str, Any]:
        """Megatron's settings that the bridges derive from the config."""
        has_bias = self.config.get("topk_method") == "noaux_tc" or self.config.get("model_type") in WITH_EXPERT_BIAS
        return {"moe_router_enable_expert_bias": has_bias, "attention_dropout": self.config.get("attention_dropout")}

    @property
    def is_named_as_moe(self) -> bool:
        return bool(re.search(r"-A\d+B|moe|mixtral|moonlight|deepseek-v[2-4]", self.name, re.I))


@functools.cache
def read_model(name: str) -> Model:
    """From a folder, or from the Hub's local cache."""
    file = Path(os.path.expanduser(name)) / "config.json"
    try:
        if not file.is_file():
            from huggingface_hub import try_to_load_from_cache

            file = Path(str(try_to_load_from_cache(name, "config.json")))
        config = dict(json.loads(file.read_bytes())) if name else {}
        return Model(name, {key: each for key, each in config.items() if key not in PARTS or isinstance(each, dict)})
    except (ImportError, OSError, ValueError, TypeError, RecursionError):
        return Model(name, {})
