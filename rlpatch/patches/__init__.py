"""One file per patch, each written against the seams in `rlpatch.core.seams`."""

from rlpatch.patches import autograd_leak, timing

# On a shared function the last one is outermost, so `timing` also measures the others.
PATCHES = (autograd_leak.PATCH, timing.PATCH)
