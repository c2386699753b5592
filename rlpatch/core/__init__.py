"""Declare a patch, install it, undo it and record its outcome. This package knows no upstream names."""

from rlpatch.core.call import Call, UpstreamCall, raising_errors
from rlpatch.core.decision import Act, CannotTell, Decision, Incompatible, NotNeeded
from rlpatch.core.outcome import Cause, Outcome, State
from rlpatch.core.patch import LivePatch, Option, Options, Patch
from rlpatch.core.sites import HookPoint, Seam, Site, Upstream

__all__ = [
    "Act",
    "Call",
    "CannotTell",
    "Cause",
    "Decision",
    "HookPoint",
    "Incompatible",
    "LivePatch",
    "NotNeeded",
    "Option",
    "Options",
    "Outcome",
    "Patch",
    "Seam",
    "Site",
    "State",
    "Upstream",
    "UpstreamCall",
    "raising_errors",
]
