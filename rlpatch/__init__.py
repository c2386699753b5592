"""Fix the faults that slow GRPO on verl and SkyRL, and time every rank.

import rlpatch
rlpatch.apply()  # before ray.init
"""

from rlpatch import ops, planning
from rlpatch.bootstrap import apply, setup_worker, status, step, undo
from rlpatch.core.errors import DisagreementError, RlpatchError, SettingsError, TooLateError, UnsupportedError
from rlpatch.core.outcome import Outcome, State
from rlpatch.telemetry.recorder import phase
from rlpatch.version import __version__

__all__ = [
    "DisagreementError",
    "Outcome",
    "RlpatchError",
    "SettingsError",
    "State",
    "TooLateError",
    "UnsupportedError",
    "__version__",
    "apply",
    "ops",
    "phase",
    "planning",
    "setup_worker",
    "status",
    "step",
    "undo",
]
