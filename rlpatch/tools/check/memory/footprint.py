"""The settings that decide what a job keeps on each GPU, in terms that both trainers have."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Footprint:
    """A job's parallel layout, precisions, recomputation and offloading, in terms that fit both trainers."""

    megatron: bool  # otherwise FSDP
    nodes: int
    gpus_per_node: int
    tokens: int  # on one GPU, in the fullest micro-batch of training. With 0 they are not known
    log_prob_tokens: int
    micro_batches: int = 1 << 20  # in an optimizer step
    tp: int = 1
    pp: int = 1
    cp: int = 1  # context parallel, or Ulysses sequence parallel
    ep: int = 1
    expert_tp: int | None = None  # None follows `tp`
    chunks: int = 1  # virtual pipeline chunks in each stage
    sequence_parallel: bool = True
    shards: int | None = None  # the GPUs that FSDP divides its state among; None is all
    weight_bytes: int = 2  # for each parameter, as the weights are stored
    compute_bytes: int = 2
    gradient_bytes: int = 4
    optimizer_bytes: float = 12  # on the GPU, with any master weights
    unmoved_optimizer_bytes: float = 0  # the part of those that an offload leaves on the GPU
    shards_optimizer: bool = True
    lora_rank: int = 0
    recomputed: float = 0.0  # the fraction of the layers that keep only their input
    recomputed_modules: frozenset[str] = frozenset()  # Megatron's selective recomputation, in the other layers
    logits_copies: float = 0.0  # 0 for a fused head
    log_prob_copies: float = 0.0
    entropy_scratch: float = 0.0  # the most bytes that an entropy which is only logged adds to those copies
    fuses_activation: bool = False
    streams_state: bool = False  # FSDP keeps all its shards on the host, also while it trains
    offloads_weights: bool = False  # between phases, with their gradients
    offloads_optimizer: bool = False
    reference: Literal["resident", "offloaded"] | None = None  # the reference model, if it runs on these GPUs
    has_critic: bool = False  # that stays on these GPUs
    engine_share: float = 0.0  # gpu_memory_utilization; 0 if the engine has GPUs of its own
    engine_tp: int = 1
    engine_sleeps: bool = True
    keys: Mapping[str, str] = field(default_factory=dict)  # the trainer's setting for each field that may be advised

    @property
    def gpus(self) -> int:
        """Return the number of GPUs on all nodes."""
        return self.nodes * self.gpus_per_node
