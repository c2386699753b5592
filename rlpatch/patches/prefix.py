"""Compute once the tokens that samples have in common at their start. The batch pipeline does the work.

Why: a prompt is run once for each of its responses, and the turns of a conversation repeat one another.
Remove when: the trainers share prefixes on Megatron (verl#6401).
"""

from dataclasses import replace

from rlpatch import seams
from rlpatch.batching.examination import KEEPS_PADDING
from rlpatch.core import Act, Call, Cause, Decision, LivePatch, Option, Options, Outcome, Patch
from rlpatch.job import Job
from rlpatch.patches import batching
from rlpatch.planning import steps


def decide(job: Job, _: Options) -> Decision:
    """Return whether a job's model and loss allow prefixes to be shared."""
    if not job.has_batch_pipeline:
        return batching.FOR_MEGATRON
    if not job.packs_rows:
        return replace(KEEPS_PADDING, unless=f"{job.packing_key}=True")
    acts = Act("it computes once the tokens that samples share")
    return replace(job.forecast().share_prefixes or acts, doubt=job.router_doubt)


def request_log_probs(call: Call[seams.LogProbRequest, None]) -> object:
    """Tell the workers whether the driver may read the prompts' log-probs. If not, the head can skip those tokens."""
    with call.facts.tell_workers(call.facts.unknown_reader):
        return call.proceed()


def keep_prompts_together(call: Call[seams.Partition, None]) -> object:
    """Under `prefix.regroup`, reorder the batch so that each prompt's samples share a mini-batch."""
    if not call.live.options["regroup"]:
        return call.proceed()
    batch = call.facts.batch()
    return call.answer(batch.reorder(steps.by_prompt(batch.prompts(), batch.steps)))


def describe(live: LivePatch[None], applied: Outcome) -> Outcome:
    """Report the fraction of tokens that sharing saved, or why none was shared."""
    histories = batching.histories(live).values()
    tokens, computed = sum(history.tokens for history in histories), sum(history.computed for history in histories)
    if blocker := batching.blocker_in(live, lambda objections: objections.share_prefixes):
        rest = "; log-prob passes share their prefixes" if tokens else ""
        return replace(blocker.outcome(applied.calls), reason=blocker.reason + rest)
    if not tokens:
        return batching.idle(live, applied, batching.FOR_MEGATRON)
    reason = f"{1 - computed / tokens:.1%} of the tokens were not computed again"
    readers = (history.objections.trim_head for history in histories)
    if reader := next((reader for reader in readers if reader and reader.cause is not Cause.SETTINGS), None):
        reason += f"; the head ran on every token, since {reader.reason}"
    return replace(applied, reason=reason)


PATCH = Patch(
    "prefix",
    "Tokens that samples share are computed once",
    options={"regroup": Option(False, "keep a prompt's samples in one mini-batch, which changes the optimizer steps")},
    wraps=seams.PARTITION.to(keep_prompts_together) | seams.REQUEST_LOG_PROBS.to(request_log_probs),
    decide=decide,
    describe=describe,
    host=batching.HOST,
)
