"""Recompute only as many layers as the device's memory demands. The batch pipeline does the work.

Why: full recomputation is chosen for the longest batch and the fullest rank, and costs a quarter of every update.
Remove when: Megatron sizes its recomputation by the micro-batch.
"""

from dataclasses import replace

from rlpatch.core import Act, Decision, LivePatch, NotNeeded, Options, Outcome, Patch
from rlpatch.job import Job
from rlpatch.patches import batching
from rlpatch.telemetry import device

NOT_RECOMPUTED = NotNeeded("the job does not recompute whole layers")


def decide(job: Job, _: Options) -> Decision:
    """Return whether a job recomputes layers that could be kept."""
    if not job.has_batch_pipeline:
        return batching.FOR_MEGATRON
    if job.recompute_granularity != "full":
        return NOT_RECOMPUTED
    return job.forecast().keep_layers or Act("it recomputes only the layers that the free memory cannot hold")


def describe(live: LivePatch[None], applied: Outcome) -> Outcome:
    """Report the share of the recomputation that the free memory was spent on avoiding, or why none was."""
    histories = batching.histories(live)
    history = histories.get("train") or histories.get("critic")
    if history is None:
        return batching.idle(live, applied, NotNeeded("this process has trained nothing on Megatron"))
    if blocker := history.objections.keep_layers if history.recomputes_layers else NOT_RECOMPUTED:
        return blocker.outcome(applied.calls)
    if not device.allocator():
        return NotNeeded("there is no GPU").outcome(applied.calls)
    if not history.avoided_checkpoints:
        return replace(applied, reason="every layer was recomputed, since no memory was measured to be free")
    share, gib = history.avoided_checkpoints / history.checkpoints, history.most_kept / (1 << 30)
    return replace(applied, reason=f"up to {gib:.3g} GiB of free memory saved {share:.0%} of the recomputation")


PATCH = Patch(
    "recompute",
    "Only as many layers are recomputed as memory demands",
    decide=decide,
    describe=describe,
    host=batching.HOST,
)
