"""Fix the faults that slow GRPO on verl and SkyRL, and time every rank.

import rlpatch
rlpatch.apply()  # before ray.init
"""

from rlpatch import planning
from rlpatch.bootstrap import apply, setup_worker, status, undo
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
    "phase",
    "planning",
    "setup_worker",
    "status",
    "undo",
]
