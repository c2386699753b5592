"""Transformer Engine's norms and linear layers: the same parameters and attributes, and Megatron's collectives."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, functional
from torch.utils.checkpoint import checkpoint

from rlpatch.tools.rehearsal.cpu import memory

_dummy_wgrads: dict[object, Tensor] = {}  # verl empties this cache as it offloads


class TransformerEngineBaseModule(torch.nn.Module):
    """The attributes and checkpoint entries that Megatron expects of every Transformer Engine layer."""

    fp8 = fp8_calibration = False

    def __init__(self) -> None:
        super().__init__()
        self.fp8_meta = {"fp8_checkpoint": False}

    def init_fp8_metadata(self, **_: object) -> None:
        """Do nothing, since FP8 is off."""

    def need_backward_dw(self) -> bool:
        """Return False: weight gradients are never delayed."""
        return False

    def get_extra_state(self) -> Tensor:
        """Return an empty tensor. Checkpoints have an entry for each layer's FP8 scales, even when there are none."""
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, _: object) -> None:
        """Ignore a checkpoint's FP8 scales."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.setdefault(f"{prefix}_extra_state", None)
        super()._load_from_state_dict(state, prefix, *rest)


def _parameter(shape: tuple[int, ...], fill: float, options: dict[str, Any], **attributes: object) -> Parameter:
    device = "meta" if str(options.get("device")) == "meta" else "cpu"
    parameter = Parameter(torch.full(shape, fill, dtype=options.get("params_dtype"), device=device))
    vars(parameter).update(attributes)
    return parameter


def _split_along(dimension: int) -> dict[str, object]:
    return {"tensor_model_parallel": True, "partition_dim": dimension, "partition_stride": 1}


def _normalize(*arguments: Any) -> Tensor:
    """Apply a norm. Where bytes are counted, keep only its input for backward, as Transformer Engine does."""
    if memory.counter() and torch.is_grad_enabled():
        return checkpoint(_in_fp32, *arguments, use_reentrant=False, preserve_rng_state=False)
    return _in_fp32(*arguments)


def _in_fp32(hidden: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool) -> Tensor:
    scale = weight.float() + 1 if zero_centered else weight.float()
    if bias is None:
        return functional.rms_norm(hidden.float(), scale.shape, scale, eps).to(hidden.dtype)
    return functional.layer_norm(hidden.float(), scale.shape, scale, bias.float(), eps).to(hidden.dtype)


class RMSNorm(TransformerEngineBaseModule):
    """Root-mean-square normalization, computed in fp32."""

    has_bias = False

    def __init__(self, normalized_shape: int = 0, eps: float = 1e-5, **options: Any) -> None:
        super().__init__()
        shape = (normalized_shape or options["hidden_size"],)
        self.eps, self.zero_centered_gamma = eps, options.get("zero_centered_gamma", False)
        shared = {"sequence_parallel": options.get("sequence_parallel", False)}  # Megatron then sums over TP
        self.weight = _parameter(shape, 1.0 - self.zero_centered_gamma, options, **shared)
        if self.has_bias:
            self.bias = _parameter(shape, 0.0, options, **shared)

    def forward(self, hidden: Tensor) -> Tensor:
        """Return the normalized hidden states."""
        return _normalize(hidden, self.weight, self.bias if self.has_bias else None, self.eps, self.zero_centered_gamma)


class LayerNorm(RMSNorm):
    """Layer normalization with a bias, computed in fp32."""

    has_bias = True


class _Projection(TransformerEngineBaseModule):
    ub_overlap_ag = False

    def __init__(self, in_features: int, out_features: int, options: dict[str, Any]) -> None:
        super().__init__()
        self.parallel_mode, self.tp_group = options.get("parallel_mode"), options.get("tp_group")
        self.tp_size = options.get("tp_size", 1) if self.tp_group is None else self.tp_group.size()
        self.sequence_parallel = self.tp_size > 1 and options.get("sequence_parallel", False)
        self.in_features = in_features // (self.tp_size if self.parallel_mode == "row" else 1)
        self.out_features = out_features // (self.tp_size if self.parallel_mode == "column" else 1)
        self.use_bias, self.return_bias = options.get("bias", True), options.get("return_bias", False)
        self.apply_bias = self.use_bias and not self.return_bias

    def _add_weight_and_bias(self, suffix: str, options: dict[str, Any]) -> None:
        is_row = self.parallel_mode == "row"
        weight = _parameter((self.out_features, self.in_features), 0.0, options, **_split_along(int(is_row)))
        initialize: Callable[[Tensor], object] = options.get("init_method") or (lambda tensor: tensor.normal_(0, 0.023))
        tracker, name = options.get("get_rng_state_tracker"), options.get("rng_tracker_name")
        with torch.no_grad(), tracker().fork(*filter(None, [name])) if tracker else contextlib.nullcontext():
            initialize(weight)
        setattr(self, f"weight{suffix}", weight)
        shared: dict[str, object] = {"sequence_parallel": self.sequence_parallel} if is_row else {}
        shared = _split_along(0) if self.parallel_mode == "column" else shared
        bias = _parameter((self.out_features,), 0.0, options, **shared)
        setattr(self, f"bias{suffix}", bias if self.use_bias else torch.empty(0))

    def _spread(self, hidden: Tensor) -> Tensor:
        """Return the input that a column-parallel layer needs on each tensor-parallel rank."""
        from megatron.core.tensor_parallel import mappings

        if self.parallel_mode != "column" or self.tp_size == 1:
            return hidden
        if self.sequence_parallel:
            return mappings.gather_from_sequence_parallel_region(hidden, group=self.tp_group)
        return mappings.copy_to_tensor_model_parallel_region(hidden, group=self.tp_group)

    def _saving_local_tokens(self, spread: Tensor) -> contextlib.AbstractContextManager[object]:
        """Save only this rank's tokens for backward, and gather them again there, as Transformer Engine does."""
        if not (self.parallel_mode == "column" and self.sequence_parallel and memory.counter()):
            return contextlib.nullcontext()
        address = spread.data_ptr()
        group: Any = self.tp_group

        def keep(saved: Tensor) -> Any:
            return [saved.chunk(group.size())[group.rank()].clone()] if saved.data_ptr() == address else saved

        def gather(kept: Any) -> Tensor:
            if not isinstance(kept, list):
                return kept
            parts = [torch.empty_like(kept[0]) for _ in range(group.size())]
            torch.distributed.all_gather(parts, kept[0], group=group)
            return torch.cat(parts)

        hooks: contextlib.AbstractContextManager[object] = torch.autograd.graph.saved_tensors_hooks(keep, gather)
        return hooks

    def _project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        from megatron.core.tensor_parallel import mappings

        with self._saving_local_tokens(hidden):
            output = functional.linear(hidden, self.weight)
        if self.parallel_mode == "row" and self.sequence_parallel:
            output = mappings.reduce_scatter_to_sequence_parallel_region(output, group=self.tp_group)
        elif self.parallel_mode == "row" and self.tp_size > 1:
            output = mappings.reduce_from_tensor_model_parallel_region(output, group=self.tp_group)
        return (output, self.bias) if self.return_bias else (output + self.bias if self.use_bias else output,)


class Linear(_Projection):
    """A linear layer, which may be split by columns or by rows over the tensor-parallel ranks."""

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, options)
        self._add_weight_and_bias("", options)

    def forward(self, hidden: Tensor, **_: object) -> Any:
        """Return the output, and the bias too if `return_bias` is set."""
        outputs = self._project(self._spread(hidden))
        return outputs if outputs[1:] else outputs[0]


class LayerNormLinear(_Projection):
    """A norm followed by a linear layer."""

    def __init__(self, in_features: int, out_features: int, eps: float = 1e-5, **options: Any) -> None:
        super().__init__(in_features, out_features, options)
        self.eps, self.normalization = eps, options.get("normalization", "LayerNorm")
        self.zero_centered_gamma = options.get("zero_centered_gamma", False)
        # LoRA sets these two, to give its adapter the same input.
        self.return_layernorm_output = self.return_layernorm_output_gathered = False
        shape, shared = (in_features,), {"sequence_parallel": self.sequence_parallel}
        self.layer_norm_weight = _parameter(shape, 1.0 - self.zero_centered_gamma, options, **shared)
        self.layer_norm_bias = None if self.normalization == "RMSNorm" else _parameter(shape, 0.0, options, **shared)
        self._add_weight_and_bias("", options)

    def forward(self, hidden: Tensor, **_: object) -> Any:
        """Return the output, then the bias and the normalized input if they are asked for."""
        normed = _normalize(hidden, self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)
        spread = self._spread(normed)
        outputs = self._project(spread)
        if self.return_layernorm_output:
            outputs += (spread if self.return_layernorm_output_gathered else normed,)
        return outputs if outputs[1:] else outputs[0]


class GroupedLinear(_Projection):
    """A linear layer for each local expert. An expert with no tokens gets a gradient of zeros."""

    def __init__(self, num_gemms: int, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, options)
        self.num_gemms = num_gemms
        for expert in range(num_gemms):
            self._add_weight_and_bias(str(expert), options)

    def _get_weight_tensors(self) -> list[Tensor]:  # SkyRL wraps this to quantize them
        return [getattr(self, f"weight{expert}") for expert in range(self.num_gemms)]

    def forward(self, tokens: Tensor, m_splits: Any, **_: object) -> Any:
        """Return each expert's output for its tokens, which are consecutive and counted by `m_splits`."""
        weights, biases = self._get_weight_tensors(), [getattr(self, f"bias{i}") for i in range(self.num_gemms)]
        by_expert = tokens.split([int(count) for count in m_splits])
        output = torch.cat([*map(functional.linear, by_expert, weights, *([biases] if self.apply_bias else []))])
        return (output, biases) if self.return_bias else output
