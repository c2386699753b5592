"""The patches, one file or package module. docs/development.md shows how to add one."""

from typing import Any

from rlpatch.core import Patch
from rlpatch.patches import (
    allocator,
    autograd_leak,
    autotune,
    backports,
    balance,
    checkpoint,
    drafts,
    gc,
    logits,
    overlap,
    pack,
    prefix,
    recompute,
    skip,
    timing,
    verify,
)

# Where they share a seam or a site, the last one is outermost, so `timing` also measures the others.
PATCHES: tuple[Patch[Any], ...] = tuple(
    module.PATCH
    for module in (
        *(autograd_leak, overlap, verify, prefix, skip, recompute, balance, pack, logits),
        *(gc, allocator, autotune, backports, checkpoint, drafts, timing),
    )
)
