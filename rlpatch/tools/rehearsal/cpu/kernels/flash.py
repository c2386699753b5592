"""FlashAttention 2's interface. Context parallelism calls the functions whose names start with an underscore."""

from typing import Any

from torch import Tensor

from rlpatch.tools.rehearsal.cpu.kernels import attention, refuse
from rlpatch.tools.rehearsal.cpu.kernels.attention import UNLIMITED, Pattern, rows_of, spans


def _pattern(
    queries: list[slice],
    keys: list[slice],
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (UNLIMITED, UNLIMITED),
    **options: Any,
) -> Pattern:
    before, after = options.pop("window_size_left", window_size[0]), options.pop("window_size_right", window_size[1])
    for name in ("deterministic", "rng_state"):  # it always is, and without dropout there is none
        options.pop(name, None)
    refuse("FlashAttention", **options)
    return Pattern(queries, keys, before, 0 if causal else after, aligns_ends=True, scale=softmax_scale)


def _packed_pattern(bounds_q: Tensor, bounds_k: Tensor, longest_q: int, longest_k: int, **options: Any) -> Pattern:
    for bounds, longest in ((bounds_q, longest_q), (bounds_k, longest_k)):
        if bounds.diff().max() > longest:  # the real kernel would leave the later tokens out
            raise ValueError(f"max_seqlen is {int(longest)}, but a sequence has {int(bounds.diff().max())} tokens")
    return _pattern(spans(bounds_q), spans(bounds_k), **options)


def _flat(*batches: Tensor) -> list[Tensor]:
    return [batch.flatten(0, 1) for batch in batches]


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, **options: Any) -> Tensor:
    """Return attention within each row of a batch."""
    pattern = _pattern(rows_of(q), rows_of(k), **options)
    return attention.attend(*_flat(q, k, v), pattern, dropout_p).unflatten(0, q.shape[:2])  # type: ignore[call-arg]


def flash_attn_varlen_func(q: Tensor, k: Tensor, v: Tensor, *layout: Any, **options: Any) -> Tensor:
    """Return attention within each packed sequence. `layout` has both bounds, both maxima, and maybe the dropout."""
    (dropout,) = layout[4:] or [options.pop("dropout_p", 0.0)]
    return attention.attend(q, k, v, _packed_pattern(*layout[:4], **options), dropout)


def _flash_attn_forward(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor, None, None]:
    output, log_sum = attention.forward(*_flat(q, k, v), _pattern(rows_of(q), rows_of(k), **options))  # type: ignore[call-arg]
    return output.unflatten(0, q.shape[:2]), log_sum.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous(), None, None


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, *layout: Any, **options: Any
) -> tuple[Tensor, Tensor, None, None]:
    return *attention.forward(q, k, v, _packed_pattern(*layout, **options)), None, None


def _flash_attn_backward(gradient: Tensor, *tensors: Tensor, **options: Any) -> None:
    q, k, v, output, log_sum, *results = tensors
    pattern, log_sum = _pattern(rows_of(q), rows_of(k), **options), log_sum.transpose(0, 1).flatten(1)
    gradients = attention.backward(gradient.flatten(0, 1), _flat(q, k, v), output.flatten(0, 1), log_sum, pattern)
    for result, computed in zip(results, gradients, strict=True):
        result.copy_(computed.view(result.shape))


def _flash_attn_varlen_backward(gradient: Tensor, *arguments: Any, **options: Any) -> None:
    (*inputs, output, log_sum), results, layout = arguments[:5], arguments[5:8], arguments[8:]
    gradients = attention.backward(gradient, inputs, output, log_sum, _packed_pattern(*layout, **options))
    for result, computed in zip(results, gradients, strict=True):
        result.copy_(computed)
