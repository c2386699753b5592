"""Where a Megatron model hands over its logits."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from rlpatch.core import Site, UpstreamCall
from rlpatch.seams import Scorer
from rlpatch.trainers.logits_readers import handled_by, reader

INSIDE = ("module", "language_model", "thinker")


def language_model(chunk: Any) -> Any:
    """Inside Megatron's wrappers and a multimodal model. None for a model that is not Megatron's."""
    while chunk is not None and "decoder" not in chunk._modules:
        chunk = next((chunk._modules[name] for name in INSIDE if name in chunk._modules), None)
    return chunk if hasattr(chunk, "post_process") else None


def _is_logits(model: Any, output: Any) -> bool:
    width = getattr(getattr(model, "output_layer", None), "output_size_per_partition", None)
    return bool(model.post_process and getattr(output, "shape", ())[2:] == (width,))


def _from_model(call: UpstreamCall, scorer: Scorer) -> object:
    """Labels alone do not mean a fused head: verl passes them for MTP, and still gets logits."""
    model, output = call.args[0], call.proceed()
    if not model.post_process:
        scorer.leave("this pipeline stage makes no logits")
    elif call.argument("output_processor"):
        scorer.leave("a fused head is on")
    elif _is_logits(model, output):
        return scorer.take(output)
    elif call.argument("labels") is not None:
        scorer.leave("a fused head is on")
    return output


@contextlib.contextmanager
def handing_over(modules: Sequence[Any], scorer: Scorer) -> Iterator[None]:
    """For language models whose `forward` is their own, as in Qwen3-VL, Qwen3.5 and Nemotron-H."""
    is_sharded = any(getattr(getattr(each, "ddp_config", None), "use_megatron_fsdp", False) for each in modules)

    def hand_over(model: Any, _: object, kwargs: dict[str, Any], output: Any) -> Any:
        # Taking them twice would keep a gradient hook that stock's division drops. Only Megatron-FSDP's is to stay.
        if scorer.holds(output) or (scorer.real(output) is not output and not is_sharded):
            return None
        return scorer.take(output) if _is_logits(model, output) and not kwargs.get("output_processor") else None

    with contextlib.ExitStack() as stack:
        for model in filter(None, map(language_model, modules)):
            stack.callback(model.register_forward_hook(hand_over, with_kwargs=True).remove)
        yield


def _upcast(scorer: Scorer, output: Any) -> Any:
    return output.float() if scorer.holds(output) else None


LOGITS_SITES = [
    Site("megatron.core.models.gpt.gpt_model:GPTModel.forward", takes="labels", read=handled_by(_from_model)),
    # A 16-bit model's logits are cast to fp32 on their way out, which alone would triple them.
    reader("megatron.core.transformer.module:float16_to_fp32", "", "val", _upcast),
]
