"""Where a Megatron model hands over its logits."""

from typing import Any

from rlpatch.core import Site, UpstreamCall
from rlpatch.seams import Scorer
from rlpatch.trainers.logits_readers import handled_by, reader


def _from_model(call: UpstreamCall, scorer: Scorer) -> object:
    """Labels alone do not mean a fused head: verl passes them for MTP, and still gets logits."""
    model, output = call.args[0], call.proceed()
    if not model.post_process:
        scorer.leave("this pipeline stage makes no logits")
    elif call.argument("output_processor"):
        scorer.leave("a fused head is on")
    elif getattr(output, "shape", ())[2:] == (getattr(model.output_layer, "output_size_per_partition", None),):
        return scorer.take(output)
    elif call.argument("labels") is not None:
        scorer.leave("a fused head is on")
    return output


def _upcast(scorer: Scorer, output: Any) -> Any:
    return output.float() if scorer.holds(output) else None


LOGITS_SITES = [
    Site("megatron.core.models.gpt.gpt_model:GPTModel.forward", takes="labels", read=handled_by(_from_model)),
    # A 16-bit model's logits are cast to fp32 on their way out, which alone would triple them.
    reader("megatron.core.transformer.module:float16_to_fp32", "", "val", _upcast),
]
