"""Keep every micro-batch within the token budget, and make as few as can be.

Why: before 0.9.1 verl treats the budget as an average, and neither trainer counts TP or CP padding,
so micro-batches overflow it. verl 0.9.1 makes more than it needs, and SkyRL evens out the count with dummy
micro-batches. A fixed number of samples per micro-batch leaves the device idle when they are short.
Remove when: the trainers pack to a hard budget.

On Megatron the batch pipeline does this. On FSDP it takes the place of verl's own partitioner.
"""

import functools
from dataclasses import asdict, dataclass, replace

from rlpatch import seams
from rlpatch.batching.pipeline import repack_blocker, warn_if_oversize
from rlpatch.core import Act, Call, Decision, LivePatch, NotNeeded, Option, Options, Outcome, Patch
from rlpatch.core.messages import warn_once
from rlpatch.core.votes import Max
from rlpatch.job import Job
from rlpatch.patches import batching
from rlpatch.planning.padding import PaddedRows, rounded_up


@dataclass
class Presplit:
    """What packing did in passes that the batch pipeline could not take."""

    blocker: Decision | None = None
    fullest: float = 0.0  # as a share of the budget


def decide(job: Job, options: Options) -> Decision:
    """Return whether a job's training passes can be packed."""
    if blocker := batching.budget_blocker(job, "pack", options):
        return blocker
    if job.has_batch_pipeline and not job.by_tokens:
        return Act("it packs samples by tokens, within the memory of stock's micro-batches", doubt=job.router_doubt)
    return Act("it holds micro-batches to the budget", doubt=job.router_doubt)


def split_batch(call: Call[seams.Split | None, Presplit]) -> object:
    """Pack verl's micro-batches here if the batch pipeline cannot take the pass, and admit any oversize sample."""
    if (split := call.facts) is None:
        return call.proceed()
    if context := batching.presplit_context():
        if (blocker := batching.presplit_blocker(context, "pack", call.live.options)) is None:
            return _pack(call, split, PaddedRows(split.lengths, **asdict(context.padding)))
        call.state.blocker = blocker
    if max(split.lengths) <= split.budget:
        return call.proceed()
    # verl would stop the job. The pipeline holds the other samples to the real budget afterwards.
    warn_if_oversize(max(split.lengths), split.budget)
    return split.run_with_budget(split.min_budget)


def _pack(call: Call[seams.Split | None, Presplit], split: seams.Split, padded: PaddedRows) -> object:
    """Agree on the fewest micro-batches that keep every rank within the budget, and have verl make those."""
    budget = split.budget
    warn_if_oversize(max(padded.aligned), budget)
    tightest = padded.fewest(budget)

    @functools.cache
    def plan_for(count: int) -> seams.Plan:
        if count < len(tightest):
            warn_once(
                "pack too few", f"the virtual pipeline allows only {count} micro-batches, so some exceed the budget"
            )
        return padded.spread(tightest, count, budget)

    count = rounded_up(call.agree(count=Max(min(len(tightest), split.max_count)))["count"], split.multiple)
    fullest = max(padded.sizes(plan_for(min(count, len(padded.lengths))))) / budget
    with call.commit():
        call.state.fullest = max(call.state.fullest, fullest)
        return split.run_with_plan(count, plan_for)


def describe(live: LivePatch[Presplit], applied: Outcome) -> Outcome:
    """Report how full the micro-batches were and how many were saved, or why none was packed."""
    histories = [history for history in batching.histories(live).values() if history.may_be_packed]
    fullest = max([live.state.fullest, *(history.fullest for history in histories)])
    before = sum(history.stock_micro_batches for history in histories)
    parts = [f"the fullest micro-batch held {fullest:.1%} of its budget"] if fullest else []
    if before:
        after = sum(history.micro_batches for history in histories)
        parts.append(f"{before} micro-batches that were set by rows ran as {after}")
    is_forced = bool(live.options["force"])
    in_pipeline = (
        batching.blocker_in(live, lambda limits: repack_blocker(limits, "pack", is_forced)) if histories else None
    )
    if blocker := live.state.blocker or in_pipeline:
        rest = "; other passes are packed" if parts else ""
        return replace(blocker.outcome(applied.calls), reason=blocker.reason + rest)
    if parts:
        return replace(applied, reason="; ".join(parts))
    return batching.idle(live, applied, NotNeeded(batching.NO_BUDGET))


PATCH = Patch(
    "pack",
    "Micro-batches never exceed the token budget, and are as few as can be",
    options={"force": Option(False, "pack even if the loss or its logged means depend on the micro-batches")},
    wraps=seams.SPLIT.to(split_batch),
    decide=decide,
    state=Presplit,
    describe=describe,
    is_collective=True,
    host=batching.HOST,
)
