"""One file or package for each patch, written against `rlpatch.seams` and `rlpatch.job`."""

from typing import Any

from rlpatch.core import Patch
from rlpatch.patches import (
    allocator,
    autograd_leak,
    autotune,
    balance,
    gc,
    logits,
    overlap,
    pack,
    prefix,
    skip,
    timing,
    verify,
)

# At a shared seam the last one is outermost, so `timing` also measures the others.
PATCHES: tuple[Patch[Any], ...] = tuple(
    each.PATCH
    for each in (autograd_leak, overlap, verify, prefix, skip, balance, pack, logits, gc, allocator, autotune, timing)
)
