"""Count a model's parameters by layer, from its config or its name. Mamba and other layers count as attention."""

import re
from dataclasses import dataclass

from rlpatch.config.lookup import UnknownError
from rlpatch.config.model import EXPERT_KEYS, Model

_SIZE = re.compile(r"(?<![a-z\d])(?<!\d\.)(?:(\d{1,2})x)?(\d{1,4}(?:\.\d{1,2})?)b(?![a-z\d])", re.I)
_HALF = re.compile(r"(?<=[-_][01])_(?=\d{1,2}b)", re.I)  # qwen2.5-1_5b
ROUNDED_UP, SHARED_BY_EXPERTS = 0.95, 0.8  # the true size is at least these fractions of the name's


@dataclass(frozen=True)
class Architecture:
    """The sizes of a transformer that decide its parameters and activations."""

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
    expert_width: float = 0.0  # of one routed expert, as a mean over the layers
    experts_per_token: int = 0

    @property
    def dense_layer(self) -> float:
        """Return one layer's parameters outside its routed experts: attention, MLP, router and norms."""
        return self.attention + self.hidden * (3 * self.dense_width + self.experts + 2)

    @property
    def expert_layer(self) -> float:
        """Return the parameters of one layer's routed experts."""
        return 3 * self.hidden * self.expert_width * self.experts

    @property
    def embedding(self) -> int:
        """Return the parameters of the embedding table, which the output head equals."""
        return self.vocabulary * self.hidden

    @property
    def tables(self) -> int:
        """Return the number of vocabulary-sized matrices: 1 if the head is tied to the embedding, otherwise 2."""
        return 1 if self.is_tied else 2

    @property
    def parameters(self) -> float:
        """Return the parameters of the whole model."""
        return self.layers * (self.dense_layer + self.expert_layer) + self.embedding * self.tables


def architecture_of(model: Model) -> Architecture:
    """Return the architecture of a model's language model. Raise `UnknownError` if its config lacks a size."""
    outer = model.config.get("thinker_config") or model.config
    text = (outer.get("text_config") or outer.get("llm_config") or outer) if isinstance(outer, dict) else None
    if not isinstance(text, dict):
        raise UnknownError("the model's config")

    def size(*names: str, otherwise: int | None = None) -> int:
        value = next(filter(None, map(text.get, names)), otherwise)
        if type(value) is not int or not 0 <= value < 1 << 24:
            raise UnknownError(f"the model's {names[0]}")
        return value

    layers, hidden, heads = size("num_hidden_layers"), size("hidden_size"), size("num_attention_heads")
    kv_heads, width = size("num_key_value_heads", otherwise=heads), size("head_dim", otherwise=hidden // heads)
    attention = 2 * hidden * width * (heads + kv_heads)
    if latent := size("kv_lora_rank", otherwise=0):  # multi-head latent attention
        nope, rope, value = size("qk_nope_head_dim"), size("qk_rope_head_dim"), size("v_head_dim")
        width, kv_heads, q_rank = nope + rope, heads, size("q_lora_rank", otherwise=0)
        attention = (hidden + heads * width) * q_rank if q_rank else hidden * heads * width
        attention += hidden * (latent + rope) + latent * heads * (nope + value) + heads * value * hidden

    experts = size(*EXPERT_KEYS[:4], otherwise=0)
    moe_fraction, expert_width, experts_per_token = 0.0, 0, 0  # the first is of the layers
    if experts:
        moe_fraction = 1 - min(size("first_k_dense_replace", otherwise=0) / layers, 1)
        if isinstance(pattern := text.get("hybrid_override_pattern"), str):
            moe_fraction = pattern.count("E") / layers * 2 / 3  # Nemotron's experts have two matrices
        expert_width = size("moe_intermediate_size", "intermediate_size")
        experts_per_token = size("num_experts_per_tok", otherwise=1)
    shared_width = size(
        "shared_expert_intermediate_size", otherwise=expert_width * size("n_shared_experts", otherwise=0)
    )
    mlp_width = size("intermediate_size", otherwise=0 if experts else None)
    return Architecture(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_width=width,
        vocabulary=size("vocab_size"),
        is_tied=bool(model.config.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
        attention=attention,
        dense_width=moe_fraction * shared_width + (1 - moe_fraction) * mlp_width,
        experts=experts,
        expert_width=moe_fraction * expert_width,
        experts_per_token=experts_per_token,
    )


def least_parameters(model: Model) -> float:
    """Return a lower bound on the parameters, from a name such as Qwen3-30B-A3B.

    In a path, the last part that has a size counts.
    """
    for part in reversed(_HALF.sub(".", model.name).split("/")):
        if sizes := _SIZE.findall(part):
            least = min(float(size) * (int(times) * SHARED_BY_EXPERTS if times else 1) for times, size in sizes)
            return ROUNDED_UP * least * 1e9
    raise UnknownError("the model's size")
