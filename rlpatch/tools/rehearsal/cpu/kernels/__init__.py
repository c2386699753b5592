"""Plain-torch implementations of the GPU kernels that megatron-core and the trainers import, through `packages`.

Each has the name and signature of the kernel that it replaces.
"""
