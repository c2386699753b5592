"""Two places where verl's vision models fail on a rank or a micro-batch that has a single row."""

import contextlib
import functools
import sys
from typing import Any

from rlpatch import seams
from rlpatch.core import Site, UpstreamCall


def _with_ragged_tokens(call: UpstreamCall) -> object:
    """Positions have several axes. If all rows are equally long, torch takes those for the ragged dimension."""
    rows = call.argument("data")
    positions, ids = rows.get("position_ids", None), rows.get("input_ids", None)
    if positions is not None and positions.is_nested and positions.dim() == 3 and getattr(ids, "is_nested", False):
        values, offsets = positions.values(), ids.offsets()
        if positions.offsets()[-1] == len(values) and not positions.offsets().equal(offsets):
            joined = values.unflatten(0, (len(offsets) - 1, -1)).transpose(0, 1).flatten(1)
            mended = sys.modules["torch"].nested.nested_tensor_from_jagged(joined, offsets, jagged_dim=2)
            with rows.unlock_() if rows.is_locked else contextlib.nullcontext():
                rows["position_ids"] = mended
    return call.proceed()


def _aligned(call: UpstreamCall) -> object:
    """Megatron-Bridge takes a single row for a packed one, which must divide among the ranks. verl 0.9.1 pads it."""
    (ids, mask), state = call.proceed(), sys.modules["megatron.core.parallel_state"]
    ranks = state.get_context_parallel_world_size()
    missing = -ids.shape[1] % (2 * ranks * state.get_tensor_model_parallel_world_size())
    if len(ids) > 1 or ranks == 1 or mask is None or not missing:
        return ids, mask
    pad = sys.modules["torch"].nn.functional.pad
    return pad(ids, (0, missing), value=call.argument("pad_token_id") or 0), pad(mask, (0, missing))


def _site(target: str, releases: str, takes: str, run: Any) -> Site[Any]:
    return Site(target, releases, takes, lambda call: functools.partial(run, call))


SINGLE_ROW_SITES = seams.MEND_ROWS.at(
    _site("verl.utils.tensordict_utils:maybe_fix_3d_position_ids", ">=0.7.1", "data", _with_ragged_tokens),
    _site("verl.models.mcore.util:build_vlm_attn_mask_thd", ">=0.8", "input_ids pad_token_id", _aligned),
)
