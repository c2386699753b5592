"""Declare a patch, install it, undo it and record its outcome. Knows no upstream names."""

from rlpatch.core.outcome import Outcome, State
from rlpatch.core.patch import Call, LivePatch, Option, Patch
from rlpatch.core.seams import Seam
from rlpatch.core.sites import Site, Upstream

__all__ = ["Call", "LivePatch", "Option", "Outcome", "Patch", "Seam", "Site", "State", "Upstream"]
