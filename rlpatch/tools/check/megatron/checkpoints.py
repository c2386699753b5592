"""Findings about Megatron's optimizer checkpoints, which hold whichever trainer hands on the settings."""

from collections.abc import Iterator

from rlpatch.config.launch import Finding
from rlpatch.job import Job
from rlpatch.tools.architecture import Architecture
from rlpatch.tools.check.logits import GB
from rlpatch.tools.check.memory.estimate import estimate

RESHARDABLE = "dist_ckpt_optim_fully_reshardable"
CPU_OPTIMIZER_REPORT = "https://github.com/NovaSky-AI/SkyRL/pull/1403"
GATHERED_BYTES = 12  # for each parameter: its master weight and Adam's two moments, in fp32
LARGE_GATHER_GB = 300  # on one node, where 1,000 is usual and offloaded state needs room too


def gathered_save(job: Job, layout: str) -> Iterator[Finding]:
    """Flag a fully reshardable save that gathers much of the optimizer's state in a node's host memory.

    Every rank gets the whole state of the parameters that it holds. In the memory-efficient form only the first
    data-parallel ranks do, so a node has at most one copy of its pipeline stage.
    """
    key = f"{layout}.{RESHARDABLE}"
    if not job.get(key):
        return
    memory = estimate(job)
    footprint = memory.footprint
    if footprint.shards or not footprint.shards_optimizer:
        return
    gathered = memory.phases["training"]["gradients"] / footprint.gradient_bytes * footprint.gpus_per_node
    if job.get(f"{layout}.distrib_optim_fully_reshardable_mem_efficient"):
        parameters = memory.model.parameters if isinstance(memory.model, Architecture) else memory.model
        gathered = min(gathered, parameters / footprint.pp)
    if (size := gathered * GATHERED_BYTES / GB) >= LARGE_GATHER_GB:
        yield Finding(
            "gathered-save",
            "warning",
            (key,),
            f"With {RESHARDABLE}{'' if job.chosen(key) else ', which is on by default'}, each save gathers the "
            f"optimizer's state in host memory: about {size:,.0f} GB more on a node. That can kill the job.",
            f"Set {key}=false. A checkpoint then resumes only with the same model-parallel sizes.",
            "https://github.com/verl-project/verl/issues/5670",
        )


def unloadable_cpu_optimizer(job: Job, layout: str, optimizer: str) -> Iterator[Finding]:
    """Flag a CPU optimizer whose fully reshardable checkpoints megatron-core cannot load."""
    keys = (f"{optimizer}.optimizer_cpu_offload", f"{layout}.{RESHARDABLE}")
    precision_aware = f"{optimizer}.use_precision_aware_optimizer"
    if all(map(job.get, keys)) and not job.get(precision_aware):
        message = "The CPU optimizer cannot load a fully reshardable checkpoint, so a resume stops with a KeyError."
        fix = f"Set {precision_aware}=true."
        yield Finding("cpu-optimizer-resume", "warning", keys, message, fix, CPU_OPTIMIZER_REPORT, "checkpoint")
