"""The model's Hugging Face config, read from disk without running any of its code."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

EXPERT_KEYS = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts", "num_experts_per_tok")


@functools.cache
def read(model: str) -> Mapping[str, Any]:
    """From a folder, or from the Hub's local cache. Empty if it is in neither."""
    file = Path(os.path.expanduser(model)) / "config.json"
    try:
        if not file.is_file():
            from huggingface_hub import try_to_load_from_cache

            file = Path(str(try_to_load_from_cache(model, "config.json")))
        return dict(json.loads(file.read_bytes()))
    except (ImportError, OSError, ValueError):
        return {}


def has_experts(config: Mapping[str, Any]) -> bool:
    return any(part.get(key) for part in (config, config.get("text_config") or {}) for key in EXPERT_KEYS)


def why_not_dense_text(config: Mapping[str, Any]) -> str | None:
    if not config:
        return "the model's config.json is not on this node, so its kind is unknown"
    if has_experts(config):
        return "an expert may get no gradient"
    if any(
        key.endswith("_config") and isinstance(value, dict) and "hidden_size" in value for key, value in config.items()
    ):
        return "a vision or audio tower may get no gradient"
    return None
