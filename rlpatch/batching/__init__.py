"""The batch pipeline, which rearranges a pass's micro-batches on Megatron.

`balance`, `pack`, `skip`, `prefix` and `autotune` are its options. Start with `pipeline.forward_backward`.
docs/batching.md follows one batch through it.
"""
