"""Run the real trainers, megatron-core and Ray on a CPU, for the demo and the tests.

Only the hardware is replaced: CUDA, NCCL, Transformer Engine's layers and the rollout engine.
`rlpatch.apply()` never loads this package.
"""
