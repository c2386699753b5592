"""Where a Megatron model's logits are wrapped in a lazy tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rlpatch.core import Site, UpstreamCall
from rlpatch.seams import LogitsOps
from rlpatch.trainers.logits_readers import handled_by, reader

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

INNER_MODULES = ("module", "language_model", "thinker")


def language_model(chunk: Module | None) -> Module | None:
    """Return the language model inside Megatron's wrappers or a multimodal model, or None if it is not Megatron's."""
    while chunk is not None and "decoder" not in chunk._modules:
        chunk = next((chunk._modules[name] for name in INNER_MODULES if name in chunk._modules), None)
    return chunk if hasattr(chunk, "post_process") else None


def _is_logits(model: Module, output: object) -> bool:
    width = getattr(getattr(model, "output_layer", None), "output_size_per_partition", None)
    return bool(model.post_process and getattr(output, "shape", ())[2:] == (width,))


def _from_model(call: UpstreamCall, ops: LogitsOps) -> object:
    """Run `GPTModel.forward`, and make its logits lazy.

    Labels alone do not mean a fused head: verl passes them for MTP, and still gets logits.
    """
    model, output = call.args[0], call.proceed()
    if not model.post_process:
        ops.leave("this pipeline stage makes no logits")
    elif call.argument("output_processor"):
        ops.leave("a fused head is on")
    elif _is_logits(model, output):
        return ops.take(output)
    elif call.argument("labels") is not None:
        ops.leave("a fused head is on")
    return output


@contextlib.contextmanager
def hook_logits(modules: Sequence[Module], ops: LogitsOps) -> Iterator[None]:
    """Make the logits lazy in language models with a `forward` of their own, such as Qwen3-VL and Nemotron-H."""
    is_sharded = any(getattr(getattr(module, "ddp_config", None), "use_megatron_fsdp", False) for module in modules)

    def take_logits(model: Module, _: object, kwargs: dict[str, Any], output: Tensor) -> Tensor | None:
        # Taking them twice would keep a gradient hook that stock's division drops. Only Megatron-FSDP's is to stay.
        if ops.holds(output) or (ops.real(output) is not output and not is_sharded):
            return None
        return ops.take(output) if _is_logits(model, output) and not kwargs.get("output_processor") else None

    with contextlib.ExitStack() as stack:
        for model in filter(None, map(language_model, modules)):
            stack.callback(model.register_forward_hook(take_logits, with_kwargs=True).remove)
        yield


def _upcast(ops: LogitsOps, output: Tensor) -> Tensor | None:
    return output.float() if ops.holds(output) else None


LOGITS_SITES = [
    Site("megatron.core.models.gpt.gpt_model:GPTModel.forward", takes="labels", read=handled_by(_from_model)),
    # A 16-bit model's logits are cast to fp32 on their way out, which alone would triple them.
    reader("megatron.core.transformer.module:float16_to_fp32", "", "val", _upcast),
]
