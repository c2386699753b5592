"""How many parameters a model has, and where. Layers of other kinds, such as Mamba's, are counted as attention."""

import re
from dataclasses import dataclass
from typing import Any

from rlpatch.config.lookup import UnknownError
from rlpatch.config.model import EXPERT_KEYS, Model

_SIZE = re.compile(r"(?<![a-z\d])(?<!\d\.)(?:(\d{1,2})x)?(\d{1,4}(?:\.\d{1,2})?)b(?![a-z\d])", re.I)
_HALF = re.compile(r"(?<=[-_][01])_(?=\d{1,2}b)", re.I)  # qwen2.5-1_5b
ROUNDED_UP, SHARED_BY_EXPERTS = 0.95, 0.8  # a name's size against the true one, at the most


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_width: int
    vocabulary: int
    is_tied: bool
    attention: float  # parameters in a layer
    dense_width: float  # of the MLP, as a mean over the layers, with any shared experts
    experts: int = 0
    expert_width: float = 0.0  # likewise
    chosen: int = 0  # experts for each token

    @property
    def dense_layer(self) -> float:
        return self.attention + self.hidden * (3 * self.dense_width + self.experts + 2)

    @property
    def expert_layer(self) -> float:
        return 3 * self.hidden * self.expert_width * self.experts

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> float:
        return self.layers * (self.dense_layer + self.expert_layer) + self.embedding * (2 - self.is_tied)


def architecture_of(model: Model) -> Architecture:
    """Of its language model."""
    outer = model.config.get("thinker_config") or model.config
    text = (outer.get("text_config") or outer.get("llm_config") or outer) if isinstance(outer, dict) else None

    def size(*names: str, otherwise: int | None = None) -> int:
        value: Any = next(filter(None, map(text.get, names)), otherwise) if isinstance(text, dict) else None
        if type(value) is not int or not 0 <= value < 1 << 24:
            raise UnknownError(f"the model's {names[0]}")
        return value

    layers, hidden, heads = size("num_hidden_layers"), size("hidden_size"), size("num_attention_heads")
    kv_heads, width = size("num_key_value_heads", otherwise=heads), size("head_dim", otherwise=hidden // heads)
    attention = 2 * hidden * width * (heads + kv_heads)
    if latent := size("kv_lora_rank", otherwise=0):
        plain, turned, value = size("qk_nope_head_dim"), size("qk_rope_head_dim"), size("v_head_dim")
        width, kv_heads, rank = plain + turned, heads, size("q_lora_rank", otherwise=0)
        attention = (hidden + heads * width) * rank or hidden * heads * width
        attention += hidden * (latent + turned) + latent * heads * (plain + value) + heads * value * hidden
    experts = size(*EXPERT_KEYS[:4], otherwise=0)
    sparse = (1 - min(size("first_k_dense_replace", otherwise=0) / layers, 1)) * bool(experts)
    if isinstance(text, dict) and isinstance(pattern := text.get("hybrid_override_pattern"), str) and experts:
        sparse = pattern.count("E") / layers * 2 / 3  # Nemotron's experts have two matrices
    expert = size("moe_intermediate_size", "intermediate_size") if experts else 0
    shared = size("shared_expert_intermediate_size", otherwise=expert * size("n_shared_experts", otherwise=0))
    dense = sparse * shared + (1 - sparse) * size("intermediate_size", otherwise=0 if experts else None)
    is_tied = bool(model.config.get("tie_word_embeddings", isinstance(text, dict) and text.get("tie_word_embeddings")))
    whole = (layers, hidden, heads, kv_heads, width, size("vocab_size"), is_tied, attention, dense)
    return Architecture(*whole, experts, sparse * expert, size("num_experts_per_tok", otherwise=1) * bool(experts))


def least_parameters(model: Model) -> float:
    """From a name such as Qwen3-30B-A3B. In a path, the last part that has a size counts."""
    for part in reversed(_HALF.sub(".", model.name).split("/")):
        if sizes := _SIZE.findall(part):
            least = min(float(size) * (int(times) * SHARED_BY_EXPERTS if times else 1) for times, size in sizes)
            return ROUNDED_UP * least * 1e9
    raise UnknownError("the model's size")
