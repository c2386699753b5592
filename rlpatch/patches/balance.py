"""Give every DP rank the same work in each optimizer step.

Why: ranks meet at every optimizer step, so each step takes as long as its slowest rank. verl evens
out the whole batch but not its mini-batches, and SkyRL deals contiguous chunks.
Remove when: the trainers balance each mini-batch.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from rlpatch import regrouping, seams
from rlpatch.core import (
    Act,
    Call,
    Cause,
    Decision,
    LivePatch,
    NotNeeded,
    Option,
    Options,
    Outcome,
    Patch,
    StandDown,
    State,
)
from rlpatch.core.messages import warn_once_for_job
from rlpatch.job import Job
from rlpatch.planning import cost, steps
from rlpatch.seams import Deal
from rlpatch.telemetry import savings


@dataclass
class Dealt:
    decision: Decision | None = None  # why it last left a batch alone
    before: float = 0.0
    after: float = 0.0
    undo: list[int] | None = None  # the order that puts the last batch back as the trainer had it
    traded: str = ""  # what the workers last did in training

    def note(self, report: regrouping.Report) -> None:
        if report.training:
            before, after = (
                max(each.loads()) * len(each.plans) / sum(each.loads()) for each in (report.stock, report.chosen)
            )
            self.traded = (
                f"in the last optimizer step the slowest rank had {after:.3f} of the mean work, from {before:.3f}"
            )


def decide(job: Job, options: Options) -> Decision:
    in_driver = _in_driver(job, options)
    if isinstance(in_driver, StandDown) and job.regroups and not job.why_micro_batches_cannot_move:
        return Act("the ranks trade each optimizer step's work, and every row keeps its weight")
    return in_driver


def _in_driver(job: Job, options: Options) -> Decision:
    """Dealing is free there, but only the workers know each row's micro-batch."""
    if job.dp == 1:
        return NotNeeded("there is one DP rank")
    if obstacle := job.why_rows_cannot_move:
        return obstacle
    if not options["force"] and (grouping := job.why_ranks_matter):
        return grouping.overridden_by("balance.force")
    return Act("it deals each optimizer step's rows evenly")


def configure(call: Call[seams.Setup | None, Dealt]) -> None:
    """A trainer that is set never to deal a batch would leave this patch pending, with no word of why."""
    decision = call.facts and call.facts.job.ask(decide, call.live.options)
    if decision and decision.cause is Cause.SETTINGS:
        _leave_alone(call.state, decision)


def trade(call: Call[seams.Packing, Dealt]) -> AbstractContextManager[object] | None:
    job = call.facts.job
    if not job.regroups or job.dp == 1:
        return None
    if obstacle := job.why_micro_batches_cannot_move if call.facts.training else None:
        _leave_alone(call.state, obstacle)
        return None
    by_tokens = call.live.options["cost"] == "tokens"
    wish = regrouping.Wish(True, not job.why_weights_fall_short, by_tokens=by_tokens, told=call.state.note)
    return regrouping.wishing("balance", call.facts, wish)


def deal(call: Call[Deal | None, Dealt]) -> object:
    if (dealing := call.facts) is None:
        return call.proceed()
    dealt = call.state
    dealt.undo = None
    if not isinstance(dealing.job.ask(_in_driver, call.live.options), Act):
        decision = dealing.job.ask(decide, call.live.options)
        if isinstance(decision, StandDown) or (dealing.training and not isinstance(decision, Act)):
            _leave_alone(dealt, decision)
        return call.proceed()
    batch, by_tokens = dealing.batch(), call.live.options["cost"] == "tokens"
    crossover = cost.crossover_of(dealing.job.model.config) or cost.USUAL_CROSSOVER
    costs = list(map(float, batch.lengths)) if by_tokens else cost.work(batch.lengths, crossover)
    order = steps.reorder(costs, batch.steps, dealing.whole_passes)

    def logged(names: tuple[str, str], over: steps.Steps) -> list[float]:
        imbalances = [steps.imbalance(costs, over, each) for each in (range(len(costs)), order)]
        dealing.add_metrics(dict(zip(names, imbalances, strict=True)))
        return imbalances

    if dealing.training:
        dealt.undo = sorted(range(len(order)), key=order.__getitem__)
        dealt.before, dealt.after = logged(savings.DEALT[savings.TRAINING_WORK], batch.steps)
    if dealing.whole_passes or not dealing.training:
        logged(savings.DEALT[savings.LOG_PROB_WORK], steps.whole_pass(batch.steps) if dealing.training else batch.steps)
    return call.answer(batch.reorder(order))


def _leave_alone(dealt: Dealt, decision: Decision) -> None:
    dealt.decision = decision
    if isinstance(decision, StandDown):
        warn_once_for_job("balance", f"balance stands down: {decision.reason}")


def plan_on_plain_numbers(call: Call[Callable[[], None], Dealt]) -> object:
    """verl's planner compares and adds 0-d tensors. The same numbers as ints give the same plan far sooner."""
    call.facts()
    return call.proceed()


def describe(live: LivePatch[Dealt], applied: Outcome) -> Outcome:
    dealt = live.state
    if dealt.decision and not (dealt.after and dealt.decision.cause is Cause.SETTINGS):
        return dealt.decision.outcome(applied.calls)
    if dealt.after:
        reason = f"in the last step the slowest rank had {dealt.after:.3f} of the mean work, from {dealt.before:.3f}"
        return replace(applied, reason=reason)
    if dealt.traded:
        return replace(applied, reason=dealt.traded)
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
    wraps={
        **seams.DEAL.to(deal),
        **seams.PARTITION.to(plan_on_plain_numbers),
        **seams.REGROUP.to(regrouping.regroup),
        **seams.MEND_ROWS.to(regrouping.mend_rows),
    },
    around=seams.CONFIGURE.to(configure) | seams.PACKED_PASS.to(trade),
    decide=decide,
    state=Dealt,
    describe=describe,
    together=True,
)
