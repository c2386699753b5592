"""The reward file that verl loads by its path. The functions are defined where other processes can import them."""

from rlpatch.tools.rehearsal.verl.reward import compute_score, compute_score_by_old_key

__all__ = ["compute_score", "compute_score_by_old_key"]
