"""verl loads this by its path, under a name that other processes cannot import. They can import the functions."""

from rlpatch.tools.rehearsal.verl.reward import compute_score, compute_score_by_old_key

__all__ = ["compute_score", "compute_score_by_old_key"]
