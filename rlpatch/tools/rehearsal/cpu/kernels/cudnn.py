"""cuDNN's attention, which Transformer Engine calls fused. Its parameters differ by release, so they come by name."""

from typing import Any

import torch
from torch import Tensor

from rlpatch.tools.rehearsal.cpu.kernels import attention, refuse
from rlpatch.tools.rehearsal.cpu.kernels.attention import Pattern, spans

VERSION = 91500
# They only choose among kernels, or say what the tensors themselves do.
HINTS = (
    *("is_training", "fake_dtype", "dqkv_dtype", "fused_attention_backend", "fast_zero_fill", "rng_gen"),
    *("deterministic", "cuda_graph", "max_seqlen_q", "max_seqlen_kv"),
)
PLAIN = {"attn_bias_type": "no_bias", "softmax_type": "vanilla"}


class _Call:
    """The arguments that forward and backward share, with the tensors flattened to [token, head, channel]."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        layout, mask = arguments.pop("qkv_layout"), arguments.pop("attn_mask_type")
        self.format = _format_of(layout)
        for name in ("o_format", "do_format", "dqkv_layout"):
            refuse("cuDNN's attention", **{name: _format_of(arguments.pop(name, layout)) != self.format})
        self.given = [arguments.pop(name) for name in "qkv"]
        self.inputs = [self.flat(tensor) for tensor in self.given]
        queries, keys = (
            self._spans(tensor, arguments.pop(f"cu_seqlens_{name}"), arguments.pop(f"cu_seqlens_{name}_padded"), mask)
            for tensor, name in zip(self.given, ("q", "kv"), strict=False)
        )
        before, after = arguments.pop("window_size")
        aligns_ends = arguments.pop("bottom_right_diagonal", None) or "bottom_right" in mask
        after = 0 if "causal" in mask else after
        self.pattern = Pattern(queries, keys, before, after, aligns_ends, arguments.pop("attn_scale"))
        unused = {name: value for name, value in arguments.items() if name not in HINTS}
        refuse("cuDNN's attention", **{name: unused.pop(name, plain) != plain for name, plain in PLAIN.items()})
        refuse("cuDNN's attention", **unused)

    def _spans(self, tensor: Tensor, bounds: Tensor, starts: Tensor | None, mask: str) -> list[slice]:
        if self.format == "thd":
            return spans(bounds, starts)
        rows = tensor if self.format == "bshd" else tensor.transpose(0, 1)
        if "padding" not in mask:
            return attention.rows_of(rows)
        return spans(bounds, torch.arange(len(rows) + 1) * rows.shape[1])

    def flat(self, tensor: Tensor) -> Tensor:
        """Return a tensor in the call's format with one row's tokens after another's."""
        return (
            tensor
            if self.format == "thd"
            else (tensor if self.format == "bshd" else tensor.transpose(0, 1)).flatten(0, 1)
        )

    def shaped(self, flat: Tensor, like: Tensor) -> Tensor:
        """Undo `flat`."""
        if self.format == "thd":
            return flat
        if self.format == "bshd":
            return flat.unflatten(0, like.shape[:2]).detach()
        return flat.unflatten(0, like.shape[1::-1]).transpose(0, 1).clone(memory_format=torch.contiguous_format)


def _format_of(layout: str) -> str:
    formats = {"".join(filter(str.isalpha, part)) for part in layout.split("_")}
    refuse("cuDNN's attention", qkv_layout=len(formats) > 1)
    return formats.pop()


def fused_attn_fwd(**arguments: Any) -> tuple[Tensor, list[Tensor]]:
    """Return the output, with the log-sum-exp and the random state that backward takes."""
    call = _Call(arguments)
    output, log_sum = attention.forward(*call.inputs, call.pattern)  # type: ignore[call-arg]
    if call.format != "thd":
        log_sum = log_sum.unflatten(1, (len(call.pattern.queries), -1))
    state = torch.zeros(2, dtype=torch.int64)
    return call.shaped(output, call.given[0]), [log_sum.transpose(0, 1)[..., None].contiguous(), state]


def fused_attn_bwd(*, o: Tensor, d_o: Tensor, aux_ctx_tensors: list[Tensor], **arguments: Any) -> list[Tensor | None]:
    """Return the gradients of the query, key and value, and None for the bias. Only with sinks is there a fifth."""
    is_packed = arguments["qkv_layout"].endswith("2hd")
    call, log_sum = _Call(arguments), aux_ctx_tensors[0].transpose(0, 1).flatten(1)
    gradients = attention.backward(call.flat(d_o), call.inputs, call.flat(o), log_sum, call.pattern)
    query, key, value = map(call.shaped, gradients, call.given)
    if is_packed:  # CP in Transformer Engine 2.2 counts on one buffer for the two
        key, value = torch.stack([key, value], -3).unbind(-3)
    return [query, key, value, None]
