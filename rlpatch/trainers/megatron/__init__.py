"""megatron-core, which both trainers build on, and Megatron-LM's own training scripts."""
