"""Model the work of a sequence: its tokens through the weights, plus attention among them. The unit is one token."""

from collections.abc import Iterable, Mapping
from typing import Any

USUAL_CROSSOVER = 12 * 4096.0  # a dense model of about 7B parameters
TRAINING_PASSES = 3  # a backward pass costs about two forward passes
PER_IMAGE_PATCH_SENT = 0.25  # tokens: 5 KB from each of a node's eight ranks at 25 Gbit/s, beside a 7B model
PER_MICRO_BATCH = 256.0  # tokens: every layer is launched, and every weight's gradient is added up, once more
LARGE_ENOUGH = 50 * PER_MICRO_BATCH  # tokens; a larger micro-batch would save under 2%
RECOMPUTED_WORK = 0.25  # of a training pass that recomputes every layer


def work(lengths: Iterable[int], crossover: float) -> list[float]:
    """Return the work of each sequence. `crossover` is the length at which attention costs as much as all else."""
    return [length * (1 + length / crossover) for length in lengths]


def patch_cost_of(config: Mapping[str, Any]) -> float:
    """Return the work of one image patch in the vision tower, or 0 if the Hugging Face config has no tower."""
    text, tower = config.get("text_config") or config, config.get("vision_config") or {}
    try:
        layers = tower.get("depth") or tower["num_hidden_layers"]
        return float(layers * tower["hidden_size"] ** 2 / (text["num_hidden_layers"] * text["hidden_size"] ** 2))
    except (KeyError, TypeError, ZeroDivisionError):
        return 0.0


def crossover_of(config: Mapping[str, Any]) -> float | None:
    """Return the length at which attention costs as much as all else, or None if the config does not tell.

    `config` is a Hugging Face config. A token costs 2 operations per active weight, and causal attention costs 2 x
    length x attention width per layer.
    """
    text = config.get("text_config") or config
    try:
        hidden, heads, layers = text["hidden_size"], text["num_attention_heads"], text["num_hidden_layers"]
        head = text.get("head_dim") or hidden // heads
        attention = 2 * hidden * head * (heads + (text.get("num_key_value_heads") or heads))
        width = text["intermediate_size"]
        if top_k := text.get("num_experts_per_tok"):
            experts = top_k + (text.get("n_shared_experts") or 0)
            width = experts * text.get("moe_intermediate_size", width) + text.get("shared_expert_intermediate_size", 0)
        weights = layers * (attention + 3 * hidden * width) + hidden * text["vocab_size"]
        return float(weights / (layers * heads * head))
    except (KeyError, TypeError, ZeroDivisionError):
        return None
