"""Megatron-Bridge's vision models fail on a micro-batch that has a single row."""

import functools
import sys

from rlpatch import seams
from rlpatch.core import Site, Upstream, UpstreamCall


def _with_a_lone_row_padded(call: UpstreamCall) -> object:
    """Version 0.6 takes one row for a packed one, which must divide among the ranks. Several rows it pads itself."""
    ids, mask, packed = map(call.argument, ("input_ids", "attention_mask", "packed_seq_params"))
    is_unpacked = ids is not None and mask is not None and mask.shape == ids.shape
    if is_unpacked and len(ids) == 1 and packed is not None and call.argument("position_ids") is None:
        missing, pad = max(int(packed.max_seqlen_q) - ids.shape[1], 0), sys.modules["torch"].nn.functional.pad
        call.replace("input_ids", pad(ids, (0, missing)))
        call.replace("attention_mask", pad(mask, (0, missing)))
    return call.proceed()


BRIDGE = Upstream(
    "megatron-bridge",
    "megatron.bridge",
    seams.MEND_ROWS.at(
        Site(
            "megatron.bridge.models.qwen_vl.modelling_qwen3_vl.model:Qwen3VLModel.forward",
            ">=0.6",
            "input_ids position_ids attention_mask packed_seq_params",
            lambda call: functools.partial(_with_a_lone_row_padded, call),
        )
    ),
)
