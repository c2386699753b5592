"""The mark on a model whose optimizer checkpoints keep the layout without buckets."""

from rlpatch.seams import OWN_BUCKETS as MARK

__all__ = ["MARK"]
