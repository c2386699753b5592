"""Importing this module applies rlpatch, with flags from the environment.

It is for launchers that can name a module but not call a function: `VERL_USE_EXTERNAL_MODULES=rlpatch.auto`.
"""

from rlpatch.bootstrap import apply_quietly

apply_quietly()
