"""Estimate the bytes on the fullest GPU in the rollout, the log-prob passes and training."""

from dataclasses import dataclass

from rlpatch.tools.architecture import Architecture
from rlpatch.tools.check.memory.footprint import Footprint

Parts = dict[str, float]
STATE = ("weights", "gradients", "optimizer")
PARTS = (*STATE, "reference", "critic", "activations", "logits", "rollout")
PHASE_NAMES = {"training": "training", "log_prob": "the log-prob passes", "rollout": "the rollout"}
ENTROPY_COPIES = 4  # two in fp32
LORA_MATRICES = 7  # in a layer


@dataclass(frozen=True)
class _Stage:
    """The parameters and layers that one GPU of a pipeline stage holds."""

    dense: float
    experts: float
    adapters: float = 0.0
    layers: float = 0.0
    in_flight: float = 1.0  # micro-batches
    is_last: bool = True


def phases_of(footprint: Footprint, model: Architecture | float, device: float | None) -> dict[str, Parts]:
    """Return the parts of each phase's peak, on the pipeline stage where it is highest.

    If `model` is only a number of parameters, the result is a lower bound. `device` is the GPU's size in bytes; without
    it, the rollout engine is counted with its weights alone.
    """
    by_stage = [_phases(footprint, model, stage, device) for stage in _stages(footprint, model)]
    return {name: max((phases[name] for phases in by_stage), key=total) for name in by_stage[0]}


def total(parts: Parts) -> float:
    """Return the bytes of all the parts together."""
    return sum(parts.values())


def _stages(footprint: Footprint, model: Architecture | float) -> list[_Stage]:
    """Return the first and the last pipeline stage, one of which is the fullest."""
    expert_split = footprint.ep * (footprint.expert_tp or footprint.tp)
    if not isinstance(model, Architecture):
        if expert_split > footprint.tp:  # a lower bound takes all the parameters for experts
            return [_Stage(dense=0.0, experts=model / expert_split / footprint.pp)]
        return [_Stage(dense=model / footprint.tp / footprint.pp, experts=0.0)]
    layers, stages = model.layers / footprint.pp, []
    adapters = layers * footprint.lora_rank * (2 * LORA_MATRICES * model.hidden + 3 * model.dense_width) / footprint.tp
    for is_first, is_last in {(True, footprint.pp == 1), (footprint.pp == 1, True)}:
        tables = model.tables if is_first and is_last else 1
        dense = (layers * model.dense_layer + tables * model.embedding) / footprint.tp
        # A stage holds a micro-batch until it has been through the later stages and back.
        ahead = footprint.pp if is_first else 1
        ahead_if_interleaved = footprint.pp + (footprint.pp - 1) * (1 if is_first else -1) / footprint.chunks
        in_flight = min(ahead if footprint.chunks == 1 else ahead_if_interleaved, footprint.micro_batches)
        stages.append(_Stage(dense, layers * model.expert_layer / expert_split, adapters, layers, in_flight, is_last))
    return stages


def _state(footprint: Footprint, stage: _Stage) -> Parts:
    """Return the bytes of a stage's weights, gradients and optimizer state on one GPU."""
    if footprint.streams_state:
        return dict.fromkeys(STATE, 0.0)
    held = (stage.dense + stage.experts) / (footprint.shards or (1 if footprint.megatron else footprint.gpus))
    trained = stage.adapters / (1 if footprint.megatron else footprint.gpus) if footprint.lora_rank else held
    optimized = trained
    if footprint.megatron and footprint.shards_optimizer and not footprint.shards:
        replica_counts = (
            footprint.gpus / footprint.pp / split
            for split in (footprint.tp, footprint.ep * (footprint.expert_tp or footprint.tp))
        )
        counts = (trained, 0.0) if footprint.lora_rank else (stage.dense, stage.experts)
        optimized = sum(count / max(replicas, 1) for count, replicas in zip(counts, replica_counts, strict=True))
    sizes = (footprint.weight_bytes * held, footprint.gradient_bytes * trained, footprint.optimizer_bytes * optimized)
    return dict(zip(STATE, sizes, strict=True))


def _phases(footprint: Footprint, model: Architecture | float, stage: _Stage, device: float | None) -> dict[str, Parts]:
    """Return the parts of each phase's peak on one stage."""
    state = _state(footprint, stage)
    other_models = {
        "reference": state["weights"] if footprint.reference == "resident" else 0,
        "critic": total(state) if footprint.has_critic else 0,
    }
    keeps_gradients = footprint.megatron and not footprint.offloads_weights  # FSDP frees them
    unmoved = footprint.unmoved_optimizer_bytes / (footprint.optimizer_bytes or 1)
    between_updates = other_models | {
        "weights": 0 if footprint.offloads_weights else state["weights"],
        "gradients": state["gradients"] if keeps_gradients else 0,
        "optimizer": state["optimizer"] * (unmoved if footprint.offloads_optimizer else 1),
    }
    engine = 0.0
    if footprint.engine_share:
        parameters = model.parameters if isinstance(model, Architecture) else model
        engine = max(2 * parameters / footprint.engine_tp, footprint.engine_share * (device or 0))
    idle_engine = {"rollout": 0 if footprint.engine_sleeps else engine}
    loaded = {"weights": state["weights"], "reference": state["weights"] if footprint.reference else 0}
    log_prob = between_updates | idle_engine | loaded
    training = state | other_models | idle_engine
    if isinstance(model, Architecture):
        log_prob = _with_log_probs(footprint, model, stage, log_prob)
        training = _with_training(footprint, model, stage, training)
    return {"rollout": between_updates | {"rollout": engine}, "log_prob": log_prob, "training": training}


def _layer(footprint: Footprint, model: Architecture) -> float:
    """Return the bytes that one layer saves of each token for its backward pass."""
    queries, keys = model.heads * model.head_width, model.kv_heads * model.head_width
    width = model.dense_width + model.experts_per_token * model.expert_width
    if not footprint.megatron:  # Hugging Face's norms work in fp32, and its activation is not fused
        return footprint.compute_bytes * (
            8 * model.hidden + 4 * queries + 4 * width + 2 * model.experts_per_token * model.hidden
        )
    around = (4 + 2 * model.experts_per_token) * model.hidden
    return _split(footprint, around, 3 * queries + 4 * keys + _mlp_copies(footprint) * width)


def _mlp_copies(footprint: Footprint) -> int:
    """Return how many tensors of its width a gated MLP saves: two from its projection, the rest from the gate."""
    return 3 if footprint.fuses_activation else 5


def _split(footprint: Footprint, around: float, inside: float) -> float:
    """Return one GPU's bytes of some values: those around the TP regions of a layer, and those inside them."""
    around /= footprint.tp if footprint.sequence_parallel else 1
    return footprint.compute_bytes * (around + inside / footprint.tp)


def _freed(footprint: Footprint, model: Architecture) -> float:
    """Return the bytes of `_layer` that Megatron's selective recomputation does not keep.

    A recomputed module keeps its input. So `core_attn` frees nothing, since a fused attention saves only its inputs
    and an output that the next projection keeps. Transformer Engine fuses a layer's norms into its projections, all
    but the one before the experts, so `layernorm` frees only that one's output.
    """
    modules, copies = footprint.recomputed_modules, _mlp_copies(footprint)
    routed = model.experts_per_token * model.expert_width
    around, inside = 0.0, 0.0
    if "mla_up_proj" in modules:  # the queries, keys and values
        inside += (model.heads + 2 * model.kv_heads) * model.head_width
    if not model.experts and "mlp" in modules:  # with its fused norm
        around += model.hidden
        inside += copies * model.dense_width
    if model.experts and "layernorm" in modules:
        around += model.hidden
    if model.experts and modules & {"moe", "shared_experts"}:  # a few dense layers count as shared experts
        inside += copies * model.dense_width
    if "moe" in modules:  # also each token's copies on their way to the experts and back
        around += 2 * model.experts_per_token * model.hidden
        inside += copies * routed
    elif "moe_act" in modules:  # all but the first projection's output
        inside += (copies - 2) * routed
    return _split(footprint, around, inside)


def _logits(footprint: Footprint, model: Architecture, stage: _Stage, tokens: int, copies: float) -> float:
    return copies * 2 * tokens * model.vocabulary / footprint.tp if stage.is_last else 0


def _gathered(footprint: Footprint, model: Architecture) -> float:
    """Return the bytes that FSDP holds unsharded during a pass: the embedding, the head, and two layers at a time."""
    if footprint.megatron:
        return 0
    return footprint.compute_bytes * (model.embedding * model.tables + 2 * (model.dense_layer + model.expert_layer))


def _with_log_probs(footprint: Footprint, model: Architecture, stage: _Stage, parts: Parts) -> Parts:
    """Add the activations and logits of a forward pass without gradients."""
    logits, layer = (
        _logits(footprint, model, stage, footprint.log_prob_tokens, footprint.log_prob_copies),
        _layer(footprint, model),
    )
    busiest = {"activations": max(layer * footprint.log_prob_tokens - logits, 0), "logits": logits}
    return parts | busiest | {"weights": parts["weights"] + _gathered(footprint, model)}


def _with_training(footprint: Footprint, model: Architecture, stage: _Stage, parts: Parts) -> Parts:
    """Add training's activations and logits. They peak at the logits, or as backward recomputes its first layer."""
    layer = _layer(footprint, model) * footprint.tokens
    hidden = (
        footprint.compute_bytes * model.hidden * footprint.tokens / (footprint.tp if footprint.sequence_parallel else 1)
    )
    freed = _freed(footprint, model) * footprint.tokens
    kept = stage.in_flight * (
        stage.layers * (footprint.recomputed * hidden + (1 - footprint.recomputed) * (layer - freed))
        + (2 * hidden if stage.is_last else 0)
    )
    logits, working = (
        _logits(footprint, model, stage, footprint.tokens, footprint.logits_copies),
        layer * (0.5 + footprint.recomputed) + (1 - footprint.recomputed) * freed,
    )
    logits += min(footprint.entropy_scratch, _logits(footprint, model, stage, footprint.tokens, ENTROPY_COPIES))
    busiest = {"activations": kept + max(working - logits, 0), "logits": logits}
    return parts | busiest | {"weights": parts["weights"] + _gathered(footprint, model)}
