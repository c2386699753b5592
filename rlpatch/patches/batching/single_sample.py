"""Fix upstream code for vision models that fails on a batch of one sample.

Such a batch is rare in stock, but repacking makes it common.
"""

import contextlib
import sys

from rlpatch.core import Site, UpstreamCall, raising_errors

QWEN3_VL_FORWARD: Site[None] = Site(
    "megatron.bridge.models.qwen_vl.modelling_qwen3_vl.model:Qwen3VLModel.forward",
    releases=">=0.6",
    takes="input_ids position_ids attention_mask packed_seq_params",
)


@raising_errors
def pad_single_sample(call: UpstreamCall) -> object:
    """Pad a single sample, as Megatron-Bridge does itself when there are several.

    Version 0.6 takes a single sample for a packed sequence, whose length must divide among the ranks.
    """
    ids, mask, packed = map(call.argument, ("input_ids", "attention_mask", "packed_seq_params"))
    is_unpacked = ids is not None and mask is not None and mask.shape == ids.shape
    if is_unpacked and len(ids) == 1 and packed is not None and call.argument("position_ids") is None:
        missing, pad = max(int(packed.max_seqlen_q) - ids.shape[1], 0), sys.modules["torch"].nn.functional.pad
        call.replace("input_ids", pad(ids, (0, missing)))
        call.replace("attention_mask", pad(mask, (0, missing)))
    return call.proceed()


VERLS_POSITION_FIX: Site[None] = Site(
    "verl.utils.tensordict_utils:maybe_fix_3d_position_ids", releases=">=0.7.1", takes="data"
)


@raising_errors
def make_tokens_ragged(call: UpstreamCall) -> object:
    """Rebuild nested position ids so that their ragged dimension is the tokens.

    Each position has several axes. If all samples are equally long, torch takes the axes for the ragged dimension.
    """
    batch = call.argument("data")
    positions, ids = batch.get("position_ids", None), batch.get("input_ids", None)
    if positions is not None and positions.is_nested and positions.dim() == 3 and getattr(ids, "is_nested", False):
        values, offsets = positions.values(), ids.offsets()
        if positions.offsets()[-1] == len(values) and not positions.offsets().equal(offsets):
            joined = values.unflatten(0, (len(offsets) - 1, -1)).transpose(0, 1).flatten(1)
            fixed = sys.modules["torch"].nested.nested_tensor_from_jagged(joined, offsets, jagged_dim=2)
            with batch.unlock_() if batch.is_locked else contextlib.nullcontext():
                batch["position_ids"] = fixed
    return call.proceed()


FIXES = QWEN3_VL_FORWARD.to(pad_single_sample) | VERLS_POSITION_FIX.to(make_tokens_ragged)
