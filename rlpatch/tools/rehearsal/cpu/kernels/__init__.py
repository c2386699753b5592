"""Plain torch in place of the GPU kernels that megatron-core and the trainers import. `packages` offers them."""
