"""Findings about sizes that do not divide, for each trainer's rules."""

from collections.abc import Iterator

from rlpatch.config.launch import Finding, Severity
from rlpatch.job import Job

PARALLEL_STATE = "megatron/core/parallel_state.py, initialize_model_parallel"
SCHEDULES = "megatron/core/pipeline_parallel/schedules.py, forward_backward_pipelining_with_interleaving"


def _factors(job: Job, keys: tuple[str, ...]) -> str:
    """Return "name value x name value" for the keys whose size is above 1."""
    factors = [f"{key.rpartition('.')[2]} {size}" for key in keys if (size := job.size(key, 1)) > 1]
    return " x ".join(factors) or "1"


def uneven_gpus(job: Job, gpus: int, keys: tuple[str, ...], source: str) -> Iterator[Finding]:
    """Yield an error if the product of the parallel sizes in `keys` does not divide `gpus`."""
    if gpus % (group := job.product(keys, 1)):
        yield Finding(
            "parallel-sizes",
            "error",
            (*(key for key in keys if job.size(key, 1) > 1), *job.gpu_keys[:1]),
            f"{gpus} GPUs cannot be divided into groups of {group} ({_factors(job, keys)}), so the job stops "
            "before it trains.",
            f"Make that product divide {gpus}, or use a multiple of {group} GPUs.",
            source,
        )


def indivisible(keys: tuple[str, ...], what: str, outcome: str, source: str, severity: Severity = "error") -> Finding:
    """Return a `batch-sizes` finding that says `what` does not divide, and with what `outcome`."""
    fix = f"Change {' or '.join(key.rpartition('.')[2] for key in keys[:2])} so that it divides evenly."
    return Finding("batch-sizes", severity, keys, f"{what}, so {outcome}.", fix, source)


def interleaved(job: Job, key: str) -> Iterator[Finding]:
    """Yield an error if the virtual pipeline that `key` turns on has one stage or the wrong micro-batch count."""
    pp_key = job.split_keys[1]
    if (pp := job.size(pp_key, 1)) == 1:
        message = "A virtual pipeline needs more than one pipeline stage, so the job stops at start."
        yield Finding("virtual-pipeline", "error", (key,), message, f"Remove {key}.", PARALLEL_STATE)
        return
    samples = job.step // job.dp
    count = samples if job.by_tokens else -(-samples // job.micro)
    if count < pp or (count % pp and not job.by_tokens):
        yield Finding(
            "virtual-pipeline",
            "error",
            (key, pp_key, job.step_keys[0]),
            f"A virtual pipeline runs micro-batches in groups of {pp}, one for each stage, but a rank has "
            f"{'at most ' if job.by_tokens else ''}{count} in an optimizer step, so the first update crashes.",
            f"Give each rank a multiple of {pp} micro-batches, or remove {key}.",
            SCHEDULES,
        )
