"""Declare a patch, install it, undo it and record its outcome. Knows no upstream names."""

from rlpatch.core.call import Call, UpstreamCall
from rlpatch.core.decision import Act, CannotTell, Decision, Incompatible, NotNeeded
from rlpatch.core.outcome import Cause, Outcome, State
from rlpatch.core.patch import LivePatch, Option, Options, Patch
from rlpatch.core.sites import Seam, Site, Upstream

__all__ = ["Act", "Call", "CannotTell", "Cause", "Decision", "LivePatch", "NotNeeded", "Option", "Options", "Outcome"]
__all__ += ["Incompatible", "Patch", "Seam", "Site", "State", "Upstream", "UpstreamCall"]
