"""The bytes on the fullest GPU in each phase, part by part."""

from dataclasses import dataclass

from rlpatch.tools.architecture import Architecture
from rlpatch.tools.check.memory.footprint import Footprint

Parts = dict[str, float]
STATE = ("weights", "gradients", "optimizer")
PARTS = (*STATE, "reference", "critic", "activations", "logits", "rollout")
ENTROPY_COPIES = 4  # two in fp32
LORA_MATRICES = 7  # in a layer


@dataclass(frozen=True)
class _Stage:
    """What one GPU holds, in parameters."""

    dense: float
    experts: float
    adapters: float = 0.0
    layers: float = 0.0
    in_flight: float = 1.0  # micro-batches
    is_last: bool = True


def phases_of(job: Footprint, model: Architecture | float, device: float | None) -> dict[str, Parts]:
    """With only a number of parameters, this is a floor. Without the device's size, the engine has only its weights."""
    by_stage = [_phases(job, model, stage, device) for stage in _stages(job, model)]
    return {name: max((each[name] for each in by_stage), key=total) for name in by_stage[0]}


def total(parts: Parts) -> float:
    return sum(parts.values())


def _stages(job: Footprint, model: Architecture | float) -> list[_Stage]:
    expert_split = job.ep * (job.expert_tp or job.tp)
    if not isinstance(model, Architecture):
        is_sparse = expert_split > job.tp
        return [_Stage(model / job.tp / job.pp * (not is_sparse), model / expert_split / job.pp * is_sparse)]
    layers, stages = model.layers / job.pp, []
    adapters = layers * job.lora_rank * (2 * LORA_MATRICES * model.hidden + 3 * model.dense_width) / job.tp
    for is_first, is_last in {(True, job.pp == 1), (job.pp == 1, True)}:
        tables = is_first + is_last - (is_first and is_last and model.is_tied)
        dense = (layers * model.dense_layer + tables * model.embedding) / job.tp
        # A stage holds a micro-batch until it has been through the later stages and back.
        ahead = job.pp if is_first else 1
        ahead_if_interleaved = job.pp + (job.pp - 1) * (1 if is_first else -1) / job.chunks
        in_flight = min(ahead if job.chunks == 1 else ahead_if_interleaved, job.micro_batches)
        stages.append(_Stage(dense, layers * model.expert_layer / expert_split, adapters, layers, in_flight, is_last))
    return stages


def _state(job: Footprint, stage: _Stage) -> Parts:
    held = (stage.dense + stage.experts) / (job.shards or (1 if job.megatron else job.gpus))
    trained = stage.adapters / (1 if job.megatron else job.gpus) if job.lora_rank else held
    optimized = trained
    if job.megatron and job.shards_optimizer and not job.shards:
        copies = (job.gpus / job.pp / split for split in (job.tp, job.ep * (job.expert_tp or job.tp)))
        own = (trained, 0.0) if job.lora_rank else (stage.dense, stage.experts)
        optimized = sum(count / max(each, 1) for count, each in zip(own, copies, strict=True))
    sizes = (job.weight_bytes * held, job.gradient_bytes * trained, job.optimizer_bytes * optimized)
    return {name: size * (not job.streams_state) for name, size in zip(STATE, sizes, strict=True)}


def _phases(job: Footprint, model: Architecture | float, stage: _Stage, device: float | None) -> dict[str, Parts]:
    state = _state(job, stage)
    others = {"reference": state["weights"] * (job.reference == "stays"), "critic": total(state) * job.has_critic}
    resting = others | {
        "weights": state["weights"] * (not job.offloads_weights),
        "gradients": state["gradients"] * (job.megatron and not job.offloads_weights),  # FSDP frees them
        "optimizer": state["optimizer"] * (not job.offloads_optimizer),
    }
    parameters = model.parameters if isinstance(model, Architecture) else model
    engine = max(2 * parameters / job.engine_tp, job.engine_share * (device or 0)) * bool(job.engine_share)
    awake = {"rollout": engine * (not job.engine_sleeps)}
    scoring = resting | awake | {"weights": state["weights"], "reference": state["weights"] * bool(job.reference)}
    training = state | others | awake
    if isinstance(model, Architecture):
        scoring, training = _with_log_probs(job, model, stage, scoring), _with_training(job, model, stage, training)
    return {"rollout": resting | {"rollout": engine}, "log_prob": scoring, "training": training}


def _layer(job: Footprint, model: Architecture) -> float:
    """The bytes that one layer keeps of each token, for its backward pass."""
    queries, keys = model.heads * model.head_width, model.kv_heads * model.head_width
    width = model.dense_width + model.chosen * model.expert_width
    if not job.megatron:  # Hugging Face's norms work in fp32, and its activation is not fused
        return job.compute_bytes * (8 * model.hidden + 4 * queries + 4 * width + 2 * model.chosen * model.hidden)
    around = (4 + 2 * model.chosen) * model.hidden / (job.tp if job.sequence_parallel else 1)
    return job.compute_bytes * (around + (3 * queries + 4 * keys + (3 if job.fuses_activation else 5) * width) / job.tp)


def _logits(job: Footprint, model: Architecture, stage: _Stage, tokens: int, copies: float) -> float:
    return copies * 2 * tokens * model.vocabulary / job.tp * stage.is_last


def _gathered(job: Footprint, model: Architecture) -> float:
    """FSDP holds its tables whole throughout a pass, and two layers at a time."""
    whole = model.embedding * (2 - model.is_tied) + 2 * (model.dense_layer + model.expert_layer)
    return job.compute_bytes * whole * (not job.megatron)


def _with_log_probs(job: Footprint, model: Architecture, stage: _Stage, parts: Parts) -> Parts:
    logits, layer = _logits(job, model, stage, job.log_prob_tokens, job.log_prob_copies), _layer(job, model)
    busiest = {"activations": max(layer * job.log_prob_tokens - logits, 0), "logits": logits}
    return parts | busiest | {"weights": parts["weights"] + _gathered(job, model)}


def _with_training(job: Footprint, model: Architecture, stage: _Stage, parts: Parts) -> Parts:
    """The peak comes at the logits, or else as the first layer of backward is recomputed."""
    layer = _layer(job, model) * job.tokens
    hidden = job.compute_bytes * model.hidden * job.tokens / (job.tp if job.sequence_parallel else 1)
    kept = stage.in_flight * (
        stage.layers * (job.recomputed * hidden + (1 - job.recomputed) * layer) + 2 * hidden * stage.is_last
    )
    logits, working = _logits(job, model, stage, job.tokens, job.logits_copies), layer * (0.5 + job.recomputed)
    logits += min(job.entropy_scratch, _logits(job, model, stage, job.tokens, ENTROPY_COPIES))
    busiest = {"activations": kept + max(working - logits, 0), "logits": logits}
    return parts | busiest | {"weights": parts["weights"] + _gathered(job, model)}
