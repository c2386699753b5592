"""Say what bound generation, from the engine's own figures, and which setting changes that."""

from collections import defaultdict
from dataclasses import dataclass

from rlpatch.telemetry.generation.figures import BOUNDS, Figures

LEAST_SHARE, LEAST_FURTHER_SHARE = 0.1, 0.25  # of generation's time: for the largest bound, and for the others
TUNE = "`rlpatch tune` times that on your job."
# Each bound's name, its evidence, and its fix. Both trainers call these settings the same.
WORDS = {
    "cache": (
        "the cache",
        "Samples wait for room in the KV cache for {share:.0%} of generation. It is up to {cache_max:.0%} full, and "
        "{preemptions:,.0f} samples are preempted in a step.",
        f"Raise `gpu_memory_utilization`. {TUNE}",
    ),
    "sample_limit": (
        "the limit on samples",
        "Samples wait at the engine's limit of {sample_limit:,.0f} for {share:.0%} of generation, while its cache is "
        "at most {cache_max:.0%} full.",
        f"Raise `max_num_seqs`. {TUNE}",
    ),
    "batched_tokens": (
        "the limit on batched tokens",
        "Samples wait for their prompts' turn for {share:.0%} of generation.",
        f"Raise `max_num_batched_tokens`, or on SGLang `chunked_prefill_size`. {TUNE}",
    ),
    "host": (
        "the host",
        "The engine has no CUDA graphs, and its decode steps get no quicker as samples finish. So the host likely sets "
        "their pace, for {share:.0%} of generation.",
        f"Set `enforce_eager=False`. {TUNE}",
    ),
    "tail": (
        "the long tail",
        "For {share:.0%} of generation, a replica runs a quarter of its samples or fewer.",
        "Only a lower `max_response_length` (SkyRL's `max_generate_length`) or `drafts` shortens the longest samples, "
        "and a larger `train_batch_size` hides them. `rlpatch tune` says whether `drafts` pays.",
    ),
    "uneven": (
        "an uneven split",
        "A replica is idle for {share:.0%} of generation, as a mean over {replicas:,.0f} of them.",
        "Use fewer and larger replicas, with the engine's `tensor_model_parallel_size` (SkyRL's "
        "`tensor_parallel_size`). SkyRL routes samples by a hash, unless `router_init_kwargs.policy=round_robin`.",
    ),
}


@dataclass(frozen=True)
class Bound:
    """One thing that held generation back."""

    cause: str  # one of `BOUNDS`
    title: str
    share: float  # of generation's time
    evidence: str
    fix: str


def bounds_of(figures: Figures) -> list[Bound]:
    """Return what bound generation in a usual step, the largest first. A full and busy engine has nothing."""
    known, bounds = defaultdict(float, figures), list[Bound]()
    for cause in sorted(BOUNDS, key=lambda cause: -known[f"{cause}_share"]):
        (title, evidence, fix), share = WORDS[cause], known[f"{cause}_share"]
        if share >= (LEAST_FURTHER_SHARE if bounds else LEAST_SHARE):
            if cause == "uneven" and known["replicas"] < 2:
                continue
            bounds.append(Bound(cause, title, share, evidence.format_map(known | {"share": share}), fix))
    return bounds
