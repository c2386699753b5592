"""The checks that need a GPU, on megatron-core alone. `scripts/gpu` runs them, and bundles them."""
