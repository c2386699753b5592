"""Set each token budget by measured memory, so that the fullest rank stays under a share of its device.

Why: the right budget depends on the model, the layout and the device, so people find it by crashing.
Remove when: the trainers size their micro-batches by memory.

On Megatron the batch pipeline applies the budget. On FSDP it is handed to verl's own split.
"""

import contextlib
import sys
from dataclasses import asdict, replace

from rlpatch import seams
from rlpatch.batching.budget.budget_kinds import overrides
from rlpatch.batching.budget.tuning import KEEP, Tuning
from rlpatch.core import Act, Call, Decision, LivePatch, NotNeeded, Option, Options, Outcome, Patch, Site, UpstreamCall
from rlpatch.job import Job
from rlpatch.patches import batching
from rlpatch.planning.padding import PaddedRows
from rlpatch.telemetry import device


def decide(job: Job, options: Options) -> Decision:
    """Return whether a job's token budgets can be tuned."""
    acts = Act("it lowers a budget that would not fit the device", doubt=job.router_doubt)
    return batching.budget_blocker(job, "autotune", options) or acts


def start(live: LivePatch[Tuning]) -> None:
    """Create the tuner, which reads any budgets that an earlier run saved."""
    live.state = Tuning(float(live.options["target"]), bool(live.options["grow"]), live.folder)


def model_pass(call: Call[object, Tuning]) -> contextlib.AbstractContextManager[None]:
    """Measure the pass's peak memory, and save a lower budget if it runs out."""
    return call.state.watching_pass()


def set_budget(call: Call[seams.Split | None, Tuning]) -> object:
    """Run verl's split with the budget that all ranks agree on, in a pass that the batch pipeline cannot take."""
    context, tuning = batching.presplit_context(), call.state
    if not (context and context.budget_setting and device.allocator() and (split := call.facts)):
        return call.proceed()
    kind = tuning.kind_of(context.budget_setting, split.budget)
    blocker = batching.presplit_blocker(context, "autotune", call.live.options)
    tokens = tuning.settle(kind, call.agree(tuning.ballot(kind, split.min_budget)), blocker)
    with call.commit():
        result = split.run_with_budget(tokens)
    plan = split.plan()
    sizes = PaddedRows(split.lengths, **asdict(context.padding)).sizes(plan)
    # A sample that is alone in its micro-batch could not have been split further.
    fills = (size / tokens for size, samples in zip(sizes, plan, strict=True) if len(samples) > 1)
    kind.overshoots.append(max(fills, default=0))
    tuning.begin_reading(kind, tokens, sizes)
    return result


def before_optimizer(call: Call[object, Tuning]) -> None:
    """End the measurement before the optimizer step, which the legacy FSDP workers take inside the pass."""
    call.state.finish_reading()


def _is_own_device(call: UpstreamCall) -> bool:
    cuda, index = sys.modules["torch.cuda"], call.argument("device")
    if index is None or not cuda.is_initialized():
        return True
    return bool(cuda._get_device_index(index, optional=True) == cuda.current_device())


MEMORY_STATS = Site("torch.cuda.memory:memory_stats_as_nested_dict", takes="device", read=_is_own_device)
RESET_PEAK = Site("torch.cuda.memory:reset_peak_memory_stats", takes="device", read=_is_own_device)


def read_memory(call: Call[bool, Tuning]) -> object:
    """Show the caller the peaks that it would have seen had autotune not reset them."""
    statistics = call.proceed()
    if call.facts:
        call.state.window.restore(statistics)
    return statistics


def reset_peak(call: Call[bool, Tuning]) -> object:
    """Note the peak before the trainer resets it."""
    if call.facts and (cuda := device.allocator()):
        call.state.window.before_reset(cuda)
    return call.proceed()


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
        return replace(applied, reason=keep[0] if keep else "the configured budgets stand", overrides=changed)
    return batching.idle(live, applied, NotNeeded(batching.NO_BUDGET if device.allocator() else "there is no GPU"))


PATCH = Patch(
    "autotune",
    "Token budgets follow measured memory",
    options={
        "target": Option(0.9, "the share of the device that the fullest rank may use", minimum=0.05, maximum=1),
        "grow": Option(False, "also raise a budget that leaves memory unused"),
        "force": Option(False, "change a budget even if the loss or its logged means depend on the micro-batches"),
    },
    wraps=seams.SPLIT.to(set_budget) | MEMORY_STATS.to(read_memory) | RESET_PEAK.to(reset_peak),
    around={**seams.BATCH_PASS.to(model_pass), **seams.OPTIMIZER.to(before_optimizer)},
    decide=decide,
    state=Tuning,
    start=start,
    describe=describe,
    is_collective=True,
    host=batching.HOST,
)
