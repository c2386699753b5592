"""The rollout engine's settings that decide its speed, under the same names for each trainer and engine."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlpatch.config.lookup import Config

# The trainers' own names for them, which are vLLM's.
SETTINGS = {
    "memory_share": "gpu_memory_utilization",
    "sample_limit": "max_num_seqs",
    "batched_tokens": "max_num_batched_tokens",
    "eager": "enforce_eager",
}
ENGINES_OWN = {
    "vllm": SETTINGS,
    "sglang": {
        "memory_share": "mem_fraction_static",
        "sample_limit": "max_running_requests",
        "eager": "disable_cuda_graph",
    },
}
CACHE_SIZES = {"vllm": ("kv_cache_memory_bytes", "num_gpu_blocks_override"), "sglang": ("max_total_tokens",)}
USUAL_SAMPLE_LIMIT, MOST_SAMPLE_LIMIT = 1024, 2048
MOST_MEMORY_SHARE = 0.85  # the rest is for the trainer's CUDA context and the weight sync


@dataclass(frozen=True)
class Engine:
    """A job's vLLM or SGLang, and where its config sets each of `SETTINGS`."""

    name: str
    keys: Mapping[str, str]
    values: Mapping[str, Any]
    cache_size_keys: Sequence[str]  # those that are set, and size the cache whatever the memory share
    arguments_key: str  # the section that the trainer hands to the engine as it is, over its own settings
    add_prefix: str  # before an override in that section
    holds_memory_in_training: bool

    @classmethod
    def read(
        cls, config: Config, name: str, section: str, arguments_key: str, add_prefix: str = "", *, sleeps: bool = True
    ) -> "Engine":
        """Return the engine of a trainer that has `SETTINGS` in `section`."""
        keys = {}
        for setting, argument in ENGINES_OWN[name].items():
            is_overruled = config.get(f"{arguments_key}.{argument}") is not None
            keys[setting] = f"{arguments_key}.{argument}" if is_overruled else f"{section}.{SETTINGS[setting]}"
        sizes = [key for size in CACHE_SIZES[name] if config.get(key := f"{arguments_key}.{size}") is not None]
        values = {setting: config.get(key) for setting, key in keys.items()}
        return cls(name, keys, values, sizes, arguments_key, add_prefix, not sleeps)

    def overrides(self, changes: Mapping[str, object]) -> list[str]:
        """Return the command-line overrides that give these keys these values."""
        prefixes = {key: self.add_prefix if key.startswith(self.arguments_key) else "" for key in changes}
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in changes.items()}
        return [f"{prefixes[key]}{key}={texts[key]}" for key in changes]

    @staticmethod
    def limit_for(samples: float) -> int:
        """Return a power of two that lets this many samples run at once, within reason."""
        return min(1 << math.ceil(math.log2(max(samples, 1))), MOST_SAMPLE_LIMIT)

    def with_sample_limit(self, limit: int) -> dict[str, object]:
        """Return the changes that set this limit on samples. vLLM refuses one above its limit on batched tokens."""
        is_too_low = 0 < (self.values.get("batched_tokens") or 0) < limit
        return {self.keys["sample_limit"]: limit} | ({self.keys["batched_tokens"]: limit} if is_too_low else {})

    @property
    def drafts_key(self) -> str:
        """Return the section that sets up vLLM's speculative decoding."""
        return f"{self.arguments_key}.speculative_config"
