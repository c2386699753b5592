"""Set each token budget by measured memory, so that the fullest rank stays under a share of its device.

Why: the right budget depends on the model, the layout and the device, so people find it by crashing.
Remove when: the trainers size their micro-batches by memory.

On Megatron the batch pipeline applies the budget. On FSDP it is handed to verl's own split.
"""

import contextlib
from dataclasses import asdict, replace

from rlpatch import seams
from rlpatch.batching.budget.budget_kinds import overrides
from rlpatch.batching.budget.tuning import KEEP, Tuning
from rlpatch.core import Act, Call, Decision, LivePatch, NotNeeded, Option, Options, Outcome, Patch
from rlpatch.job import Job
from rlpatch.patches import batching
from rlpatch.planning.padding import PaddedRows
from rlpatch.telemetry import device


def decide(job: Job, options: Options) -> Decision:
    acts = Act("it lowers a budget that would not fit the device", doubt=job.router_doubt)
    return batching.budget_blocker(job, "autotune", bool(options["force"])) or acts


def start(live: LivePatch[Tuning]) -> None:
    live.state = Tuning(float(live.options["target"]), bool(live.options["grow"]), live.folder)


def model_pass(call: Call[object, Tuning]) -> contextlib.AbstractContextManager[None]:
    return call.state.watching_pass()


def set_budget(call: Call[seams.Budget | None, Tuning]) -> object:
    context, tuning = batching.presplit_context(), call.state
    if not (context and context.budget_setting and device.allocator() and (budget := call.facts)):
        return call.proceed()
    kind = tuning.kind_of(context.budget_setting, budget.tokens)
    blocker = batching.presplit_blocker(context, "autotune", bool(call.live.options["force"]))
    tokens = tuning.settle(kind, call.agree(tuning.ballot(kind, budget.least)), blocker)
    with call.commit():
        result = budget.run(tokens)
    plan = budget.plan()
    sizes = PaddedRows(budget.lengths, **asdict(context.padding)).sizes(plan)
    kind.overshoots.append(max(size / tokens if len(rows) > 1 else 0 for size, rows in zip(sizes, plan, strict=True)))
    tuning.begin_reading(kind, tokens, sizes)
    return result


def before_optimizer(call: Call[object, Tuning]) -> None:
    """The legacy FSDP workers step the optimizer inside the pass, and its memory does not follow the tokens."""
    call.state.finish_reading()


def read_memory(call: Call[bool, Tuning]) -> object:
    statistics = call.proceed()
    if call.facts:
        call.state.window.restore(statistics)
    return statistics


def reset_peak(call: Call[bool, Tuning]) -> object:
    if call.facts and (cuda := device.allocator()):
        call.state.window.before_reset(cuda)
    return call.proceed()


def describe(live: LivePatch[Tuning], applied: Outcome) -> Outcome:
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
        return replace(applied, reason=keep[0] if keep else "the configured budgets stand", overrides=changed)
    return batching.idle(live, applied, NotNeeded(batching.BY_ROWS if device.allocator() else "there is no GPU"))


PATCH = Patch(
    "autotune",
    "Token budgets follow measured memory",
    options={
        "target": Option(0.9, "the share of the device that the fullest rank may use", minimum=0.05, maximum=1),
        "grow": Option(False, "also raise a budget that leaves memory unused"),
        "force": Option(False, "change a budget even if the loss or its logged means depend on the micro-batches"),
    },
    wraps={**seams.BUDGET.to(set_budget), **seams.READ_MEMORY.to(read_memory), **seams.RESET_PEAK.to(reset_peak)},
    around={**seams.BATCH_PASS.to(model_pass), **seams.OPTIMIZER.to(before_optimizer)},
    decide=decide,
    state=Tuning,
    start=start,
    describe=describe,
    together=True,
    host=batching.HOST,
)
