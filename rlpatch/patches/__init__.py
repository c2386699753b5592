"""One file per patch, each written against the seams in `rlpatch.core.seams`."""

from rlpatch.patches import autograd_leak, balance, overlap, pack, timing

# On a shared function the last one is outermost, so `timing` also measures the others.
PATCHES = (autograd_leak.PATCH, overlap.PATCH, balance.PATCH, pack.PATCH, timing.PATCH)
