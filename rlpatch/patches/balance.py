"""Give every DP rank the same work in each optimizer step.

Why: ranks meet at every optimizer step, so each step takes as long as its slowest rank. verl evens
out the whole batch but not its mini-batches, and SkyRL dispatches contiguous chunks.
Remove when: the trainers balance each mini-batch.

On Megatron the batch pipeline does this. On FSDP the driver can reorder the batch, which shifts some logged means.
"""

from dataclasses import dataclass, replace

from rlpatch import seams
from rlpatch.core import (
    Act,
    Call,
    Decision,
    Incompatible,
    LivePatch,
    NotNeeded,
    Option,
    Options,
    Outcome,
    Patch,
    Site,
    State,
)
from rlpatch.core.messages import warn_once_for_job
from rlpatch.job import Job
from rlpatch.patches import batching
from rlpatch.planning import cost, steps
from rlpatch.telemetry import savings

ONE_RANK = NotNeeded("there is one DP rank")


@dataclass
class InDriver:
    """What the driver's reordering did, on a backend without the batch pipeline."""

    blocker: Decision | None = None
    imbalance: tuple[float, float] | None = None  # of the last batch, before and after


def decide(job: Job, options: Options) -> Decision:
    """Return whether a job's work can be balanced, by the ranks or else by the driver."""
    if job.dp == 1:
        return ONE_RANK
    if job.has_batch_pipeline:
        return job.forecast().rebalance or Act("the ranks even out each optimizer step's work")
    if not (job.dispatch_blocker or options["force"]):
        return batching.SHIFTS_METRICS.overridden_by("balance.force")
    return job.dispatch_blocker or Act("the driver evens out each optimizer step's work")


def configure(call: Call[seams.Setup | None, InDriver]) -> None:
    """Warn at start-up if the driver cannot balance, since the trainer may then never reach `reorder_batch`."""
    job = call.facts and call.facts.job
    if job and not job.has_batch_pipeline and isinstance(decision := job.ask(decide, call.live.options), Incompatible):
        call.state.blocker = decision
        warn_once_for_job("balance", f"balance is not used: {decision.reason}")


def reorder_batch(call: Call[seams.Partition, InDriver]) -> object:
    """Reorder the batch in the driver, so that each optimizer step's work is even and keeps its samples."""
    partition, options = call.facts, call.live.options
    if partition.job.has_batch_pipeline:
        return call.proceed()
    if not isinstance(decision := partition.job.ask(decide, options), Act):
        call.state.blocker = decision
        return call.proceed()
    batch, crossover = partition.batch(), cost.crossover_of(partition.job.model.config) or cost.USUAL_CROSSOVER
    costs = list(map(float, batch.lengths)) if options["cost"] == "tokens" else cost.work(batch.lengths, crossover)
    order = steps.reorder(costs, batch.steps, partition.whole_passes)
    for work, groups in ((savings.LOG_PROB_WORK, steps.whole_pass(batch.steps)), (savings.TRAINING_WORK, batch.steps)):
        before, after = (steps.imbalance(costs, groups, positions) for positions in (range(len(costs)), order))
        partition.add_metrics(dict(zip(savings.IMBALANCE[work], (before, after), strict=True)))
    call.state.blocker, call.state.imbalance = None, (before, after)
    return call.answer(batch.reorder(order))


VERLS_PARTITIONER: Site[None] = Site("verl.utils.seqlen_balancing:get_seqlen_balanced_partitions", takes="seqlen_list")


def plan_on_plain_numbers(call: Call[None, InDriver]) -> object:
    """Give verl's partitioner ints in place of 0-d tensors, with which it makes the same plan far sooner."""
    costs = call.argument("seqlen_list")
    is_float_tensor = hasattr(costs, "is_floating_point") and costs.is_floating_point()
    if hasattr(costs, "tolist") and not is_float_tensor:
        call.replace("seqlen_list", costs.tolist())
    return call.proceed()


def describe(live: LivePatch[InDriver], applied: Outcome) -> Outcome:
    """Report the last step's imbalance before and after, or why nothing was balanced."""
    histories = batching.histories(live)
    if blocker := live.state.blocker or batching.blocker_in(live, lambda objections: objections.rebalance):
        has_peers = live.state.blocker or any(history.dp_size > 1 for history in histories.values())
        return (blocker if has_peers else ONE_RANK).outcome(applied.calls)
    latest = [histories[kind].imbalance for kind in ("train", "critic", "log_prob", "ref") if kind in histories]
    if imbalance := live.state.imbalance or next(filter(None, latest), None):
        before, after = imbalance
        return replace(
            applied, reason=f"in the last step the slowest rank had {after:.3f} of the mean work, from {before:.3f}"
        )
    if histories:
        return ONE_RANK.outcome(applied.calls)
    return replace(applied, state=State.PENDING, reason="no batch has been balanced in this process")


PATCH = Patch(
    "balance",
    "Each optimizer step's work is even across DP ranks",
    options={
        "cost": Option(
            "attention", "count attention's share of the work, or only tokens", choices=("attention", "tokens")
        ),
        "force": Option(False, "balance even if the loss or its logged means depend on the micro-batches"),
    },
    wraps=seams.PARTITION.to(reorder_batch) | VERLS_PARTITIONER.to(plan_on_plain_numbers),
    around=seams.CONFIGURE.to(configure),
    decide=decide,
    state=InDriver,
    describe=describe,
    host=batching.HOST,
)
