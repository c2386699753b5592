"""One GPU's training memory, as each recipe's header gives it. It is the sum of these bytes:

- Weights and gradients: 6 for each parameter on the GPU, and 2 more if the reference model stays there.
- The optimizer: 12 for each parameter, divided by the number of GPUs.
- Activations: 12 x hidden + 6 x ffn for each token and layer, divided by TP. With full recomputation, 2 x hidden, plus
  one whole layer.
- Logits: what `rlpatch check` gives.
"""

import math
from dataclasses import dataclass


@dataclass
class Model:
    """The published sizes of a recipe's model."""

    parameters: float
    layers: int
    hidden: int
    ffn: int  # of all the experts that one token meets
    kv_heads: int
    positions: int
    experts: int = 1
    expert_parameters: float = 0


MODELS = {
    "Qwen/Qwen2.5-1.5B-Instruct": Model(1.54e9, 28, 1536, 8960, kv_heads=2, positions=32_768),
    "Qwen/Qwen2.5-3B-Instruct": Model(3.09e9, 36, 2048, 11_008, kv_heads=2, positions=32_768),
    "Qwen/Qwen3-30B-A3B": Model(
        30.5e9, 48, 2048, 8 * 768, kv_heads=4, positions=40_960, experts=128, expert_parameters=29.0e9
    ),
    "deepseek-ai/DeepSeek-V2-Lite-Chat": Model(
        15.7e9, 27, 2048, 8 * 1408, 16, positions=163_840, experts=64, expert_parameters=14.4e9
    ),
}


@dataclass
class Shape:
    """A recipe's layout and batch sizes, in terms that fit both trainers."""

    model: str
    nodes: int
    gpus_per_node: int
    tp: int
    ep: int
    engine_tp: int
    samples_per_update: int
    longest: int
    budget: int  # tokens in the fullest micro-batch
    recomputes: bool
    reference_stays: bool
    fsdp: bool = False


def training_gb(shape):
    """Return the GB of model state and of activations on one GPU, each rounded up."""
    model, gpus = MODELS[shape.model], shape.nodes * shape.gpus_per_node
    dense = (model.parameters - model.expert_parameters) / (gpus if shape.fsdp else shape.tp)
    held = dense + model.expert_parameters / shape.ep
    state = held * (8 if shape.reference_stays else 6) + 12 * model.parameters / gpus
    layer, tokens = 12 * model.hidden + 6 * model.ffn, shape.budget / shape.tp
    activations = tokens * (2 * model.hidden * model.layers + layer if shape.recomputes else layer * model.layers)
    return [math.ceil(size / 1e9) for size in (state, activations)]
