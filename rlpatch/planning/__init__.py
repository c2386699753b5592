"""Partition samples across ranks and into micro-batches. Every function here is pure and deterministic."""

from rlpatch.planning.balancing import balance
from rlpatch.planning.packing import pack

__all__ = ["balance", "pack"]
