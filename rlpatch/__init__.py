"""Fix the faults that slow GRPO on verl and SkyRL, and time every rank.

import rlpatch
rlpatch.apply()  # before ray.init

Only the names in `__all__` are public. Any other module may change in any commit.
"""

from rlpatch import ops, options, planning
from rlpatch.bootstrap import apply, setup_worker, status, step, undo
from rlpatch.core.errors import (
    DisagreementError,
    LaunchError,
    RlpatchError,
    SettingsError,
    TooLateError,
    UnsupportedError,
)
from rlpatch.core.outcome import Outcome, State
from rlpatch.telemetry.recorder import phase
from rlpatch.version import __version__

__all__ = [
    "DisagreementError",
    "LaunchError",
    "Outcome",
    "RlpatchError",
    "SettingsError",
    "State",
    "TooLateError",
    "UnsupportedError",
    "__version__",
    "apply",
    "ops",
    "options",
    "phase",
    "planning",
    "setup_worker",
    "status",
    "step",
    "undo",
]
