"""Give every DP rank the same work in each optimizer step.

Why: ranks meet at every optimizer step, so each step takes as long as its slowest rank. verl evens
out the whole batch but not its mini-batches, and SkyRL deals contiguous chunks.
Remove when: the trainers balance each mini-batch.
"""

from dataclasses import dataclass, replace

from rlpatch.core import Call, LivePatch, Option, Outcome, Patch, Seam, State
from rlpatch.core.messages import warn_once_for_job
from rlpatch.core.seams import Deal
from rlpatch.planning import cost, steps


@dataclass
class Findings:
    standing_down: str | None = None
    single_rank: bool = False
    before: float = 0.0
    after: float = 0.0


def deal(call: Call) -> object:
    dealing: Deal | None = call.facts
    if dealing is None:
        return call.proceed()
    found: Findings = call.live.state
    batch = dealing.batch()
    if len(batch.steps[0]) == 1:
        found.single_rank |= dealing.training
        return batch.keep()
    if reason := dealing.obstacle or (None if call.live.options["force"] else dealing.grouping):
        found.standing_down = reason + ("" if dealing.obstacle else " (balance.force overrides this)")
        warn_once_for_job("balance", f"balance stands down: {found.standing_down}")
        return batch.keep()
    costs = _costs(batch.lengths, dealing, call.live)
    order = steps.reorder(costs, batch.steps, dealing.whole_passes)
    if dealing.training:
        found.before, found.after = (steps.imbalance(costs, batch.steps, each) for each in (range(len(costs)), order))
        dealing.add_metrics({"rlpatch/imbalance/before": found.before, "rlpatch/imbalance/after": found.after})
    return call.answer(batch.reorder(order))


def _costs(lengths: list[int], dealing: Deal, live: LivePatch) -> list[float]:
    if live.options["cost"] == "tokens":
        return list(lengths)
    return cost.work(lengths, cost.crossover_of(dealing.model_config) or cost.USUAL_CROSSOVER)


def plan_on_plain_numbers(call: Call) -> object:
    """verl's planner compares and adds 0-d tensors. The same numbers as ints give the same plan far sooner."""
    call.facts()
    return call.proceed()


def start(live: LivePatch) -> None:
    live.state = Findings()


def describe(live: LivePatch, applied: Outcome) -> Outcome:
    found: Findings = live.state
    if found.standing_down:
        return replace(applied, state=State.UNSUPPORTED, reason=found.standing_down)
    if found.single_rank:
        return replace(applied, state=State.NOT_NEEDED, reason="there is one DP rank")
    if found.after:
        reason = f"in the last step the slowest rank had {found.after:.3f} of the mean work, from {found.before:.3f}"
        return replace(applied, reason=reason)
    return replace(applied, state=State.PENDING, reason="no batch has been dealt in this process")


PATCH = Patch(
    "balance",
    "Each optimizer step's work is even across DP ranks",
    options={
        "cost": Option(
            "attention", "count attention's share of the work, or only tokens", choices=("attention", "tokens")
        ),
        "force": Option(False, "balance even if the loss depends on how rows are grouped"),
    },
    wraps={Seam.DEAL: deal, Seam.PARTITION: plan_on_plain_numbers},
    start=start,
    describe=describe,
)
