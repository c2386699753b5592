"""verl's vision models fail on a rank that has a single row."""

import contextlib
import functools
import sys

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


SINGLE_ROW_SITES = seams.MEND_ROWS.at(
    Site(
        "verl.utils.tensordict_utils:maybe_fix_3d_position_ids",
        ">=0.7.1",
        "data",
        lambda call: functools.partial(_with_ragged_tokens, call),
    )
)
