"""Run the real trainers, megatron-core and Ray on a CPU, for `rlpatch rehearse` and `rlpatch demo`.

Only what needs a GPU is replaced: CUDA, NCCL, the GPU kernels and the rollout engine (`cpu`, `verl`, `skyrl`). `shrink`
makes a launch small, and `launch` trains it stock and patched. `rlpatch.apply()` never loads this package.
"""
