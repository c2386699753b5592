"""Keep every micro-batch within the token budget, and make as few as can be.

Why: before 0.9.1 verl treats the budget as an average, and neither trainer counts TP or CP padding,
so micro-batches overflow it. verl 0.9.1 makes more than it needs, and SkyRL evens out the count with dummy
micro-batches. Micro-batches that are set by rows leave most of the device idle while the rows are short.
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
    blocker: Decision | None = None
    fullest: float = 0.0  # as a share of the budget


def decide(job: Job, options: Options) -> Decision:
    if blocker := batching.budget_blocker(job, "pack", bool(options["force"])):
        return blocker
    if job.has_batch_pipeline and not job.by_tokens:
        return Act("it packs samples by tokens, within the memory of stock's micro-batches", doubt=job.router_doubt)
    return Act("it holds micro-batches to the budget", doubt=job.router_doubt)


def admit_longest(call: Call[seams.Budget | None, Presplit]) -> object:
    """verl stops the job if a sequence exceeds the budget. The pipeline holds the others to it afterwards."""
    if (budget := call.facts) is None or max(budget.lengths) <= budget.tokens:
        return call.proceed()
    context = batching.presplit_context()
    if context and not batching.presplit_blocker(context, "pack", bool(call.live.options["force"])):
        return call.proceed()  # `split` takes it
    warn_if_oversize(max(budget.lengths), budget.tokens)
    return budget.run(budget.least)


def split(call: Call[seams.Split | None, Presplit]) -> object:
    context = batching.presplit_context()
    if context is None or (splitting := call.facts) is None:
        return call.proceed()
    if blocker := batching.presplit_blocker(context, "pack", bool(call.live.options["force"])):
        call.state.blocker = blocker
        return call.proceed()
    rows, budget = PaddedRows(splitting.lengths, **asdict(context.padding)), splitting.budget
    warn_if_oversize(max(rows.aligned), budget)
    tightest = rows.fewest(budget)

    @functools.cache
    def plan_for(count: int) -> seams.Plan:
        if count < len(tightest):
            warn_once(
                "pack too few", f"the virtual pipeline allows only {count} micro-batches, so some exceed the budget"
            )
        return rows.spread(tightest, count, budget)

    count = rounded_up(call.agree(count=Max(min(len(tightest), splitting.most)))["count"], splitting.multiple)
    fullest = max(rows.sizes(plan_for(min(count, len(rows.lengths))))) / budget
    with call.commit():
        call.state.fullest = max(call.state.fullest, fullest)
        return splitting.run(count, plan_for)


def describe(live: LivePatch[Presplit], applied: Outcome) -> Outcome:
    histories = [history for history in batching.histories(live).values() if history.may_be_packed]
    fullest = max([live.state.fullest, *(history.fullest for history in histories)])
    before = sum(history.stock_micro_batches for history in histories)
    parts = [f"the fullest micro-batch held {fullest:.1%} of its budget"] if fullest else []
    if before:
        after = sum(history.micro_batches for history in histories)
        parts.append(f"{before} micro-batches that were set by rows ran as {after}")
    is_forced = bool(live.options["force"])
    in_pipeline = (
        batching.blocker_in(live, lambda found: repack_blocker(found, "pack", is_forced)) if histories else None
    )
    if blocker := live.state.blocker or in_pipeline:
        rest = "; other passes are packed" if parts else ""
        return replace(blocker.outcome(applied.calls), reason=blocker.reason + rest)
    return (
        replace(applied, reason="; ".join(parts))
        if parts
        else batching.idle(live, applied, NotNeeded(batching.BY_ROWS))
    )


PATCH = Patch(
    "pack",
    "Micro-batches never exceed the token budget, and are as few as can be",
    options={"force": Option(False, "pack even if the loss or its logged means depend on the micro-batches")},
    wraps=seams.SPLIT.to(split) | seams.BUDGET.to(admit_longest),
    decide=decide,
    state=Presplit,
    describe=describe,
    together=True,
    host=batching.HOST,
)
