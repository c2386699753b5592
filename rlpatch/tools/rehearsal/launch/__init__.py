"""`rlpatch rehearse`: a user's own launch, shrunk, and trained stock and then patched on the same batches."""
