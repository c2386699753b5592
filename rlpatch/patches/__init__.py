"""One file per patch, each written against the seams in `rlpatch.core.seams`."""

from rlpatch.patches import allocator, autograd_leak, autotune, balance, gc, logits, overlap, pack, timing

# On a shared function the last one is outermost, so `timing` also measures the others.
PATCHES = tuple(each.PATCH for each in (autograd_leak, overlap, balance, pack, logits, gc, allocator, autotune, timing))
