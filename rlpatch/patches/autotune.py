"""Size micro-batches by measured memory: smaller where they would not fit, and larger where that saves time.

Why: the right budget depends on the model, the layout and the device, so people find it by crashing.
Remove when: the trainers size their micro-batches by memory.

On Megatron the batch pipeline applies the budget. On FSDP it is handed to verl's own split.
"""

from dataclasses import asdict, replace

from rlpatch import seams
from rlpatch.batching import state
from rlpatch.batching.budget import spending
from rlpatch.batching.budget.budget_kinds import overrides
from rlpatch.batching.budget.device_memory import Measurement
from rlpatch.batching.budget.tuning import KEEP, Tuning
from rlpatch.batching.interfaces import Pipeline
from rlpatch.core import Act, Call, Decision, LivePatch, NotNeeded, Option, Options, Outcome, Patch
from rlpatch.core.votes import Min
from rlpatch.job import Job
from rlpatch.patches import batching
from rlpatch.planning import cost
from rlpatch.planning.budget import DEFAULT_TARGET
from rlpatch.planning.memory import SIZES, Load
from rlpatch.planning.padding import PaddedRows
from rlpatch.telemetry import device


def decide(job: Job, options: Options) -> Decision:
    """Return whether a job's token budgets can be tuned."""
    acts = Act("it sizes micro-batches by the memory that it measures", doubt=job.router_doubt)
    return batching.budget_blocker(job, "autotune", options) or acts


def start(live: LivePatch[Tuning]) -> None:
    """Create the tuner, which reads any budgets that an earlier run saved."""
    live.state = Tuning(float(live.options["target"]), live.folder)


def set_budget(call: Call[seams.Split | None, Tuning]) -> object:
    """Run verl's split with the budget that all ranks agree on, in a pass that the batch pipeline cannot take."""
    context, tuning = batching.presplit_context(), call.state
    if not (context and context.budget_setting and device.allocator() and (split := call.facts)):
        return call.proceed()
    kind = tuning.kind_of(context.budget_setting, split.budget)
    blocker = batching.presplit_blocker(context, "autotune", call.live.options)
    account, overshoot = spending.account_of(context, call.live.folder, Pipeline()), max([1.0, *kind.overshoots])
    padded, proven = PaddedRows(split.lengths, **asdict(context.padding)), 0
    width = max(padded.aligned) if context.padding.rectangular else 0
    if account and spending.may_grow() and not blocker:
        proven, _ = account.forecast.capacity([_load(size, width) for size in SIZES], spending.room_of(account))
    ballot = tuning.ballot(kind, split.min_budget) | {"proven": Min(int(min(proven / overshoot, cost.LARGE_ENOUGH)))}
    agreed = call.agree(ballot)
    tokens = max(tuning.settle(kind, agreed, blocker), agreed["proven"])
    with call.commit():
        result = split.run_with_budget(tokens)
    plan = split.plan()
    sizes = padded.sizes(plan)
    # A sample that is alone in its micro-batch could not have been split further.
    fills = (size / tokens for size, samples in zip(sizes, plan, strict=True) if len(samples) > 1)
    kind.overshoots.append(max(fills, default=0))
    if account:
        loads = [_load(size, size // len(samples) if width else 0) for size, samples in zip(sizes, plan, strict=True)]
        stock_size = max(sizes) * min(split.budget, tokens) // tokens
        state.current().memory.begin(Measurement(account, loads, sizes, stock_size, kind, tokens))
    return result


def _load(size: int, width: int) -> Load:
    return Load(size, size, attention_area=size * width)


def describe(live: LivePatch[Tuning], applied: Outcome) -> Outcome:
    """Report the budgets that were changed, as overrides to keep, or why they could not be."""
    kinds = list(live.state.kinds.values())
    changed = overrides(kinds)
    keep = [KEEP + changed] if changed else []
    blockers = {
        f"{kind.setting.kind} passes: {kind.hands_off.reason}": kind.hands_off for kind in kinds if kind.hands_off
    }
    if blockers:
        outcome = blockers[min(blockers)].outcome(applied.calls)
        return replace(outcome, reason="; ".join([*sorted(blockers), *keep]), overrides=changed)
    if kinds:
        grown = [
            f"free memory gave {kind} passes micro-batches of up to {history.most_growth:.1f} times stock's tokens"
            for kind, history in batching.histories(live).items()
            if history.most_growth > 1
        ]
        return replace(applied, reason="; ".join([*grown, *keep]) or "the configured budgets stand", overrides=changed)
    return batching.idle(live, applied, NotNeeded(batching.NO_BUDGET if device.allocator() else "there is no GPU"))


PATCH = Patch(
    "autotune",
    "Token budgets follow measured memory",
    options={
        "target": Option(
            DEFAULT_TARGET, "the share of the device that the fullest rank may use", minimum=0.05, maximum=1
        ),
        "grow": Option(True, "also make micro-batches larger, where memory is free and that saves time"),
        "force": Option(False, "change a budget even if the loss or its logged means depend on the micro-batches"),
    },
    wraps=seams.SPLIT.to(set_budget),
    decide=decide,
    state=Tuning,
    start=start,
    describe=describe,
    is_collective=True,
    host=batching.HOST,
)
