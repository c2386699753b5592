"""Plans for dealing rows to ranks and into micro-batches. Pure, deterministic functions."""

from rlpatch.planning.balancing import balance
from rlpatch.planning.packing import pack

__all__ = ["balance", "pack"]
