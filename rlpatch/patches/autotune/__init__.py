"""Set each token budget by measured memory, so that the fullest rank stays under a share of its device.

Why: the right budget depends on the model, the layout and the device, so people find it by crashing.
Remove when: the trainers size their micro-batches by memory.
"""

import contextlib
import multiprocessing.util
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rlpatch import regrouping, seams
from rlpatch.core import Act, Call, Decision, LivePatch, Option, Options, Outcome, Patch, State
from rlpatch.core.errors import is_out_of_memory
from rlpatch.core.messages import tell, warn_once
from rlpatch.job import Job
from rlpatch.patches.autotune.budget_kinds import TunedBudget, choose, overrides, save_lower_budget
from rlpatch.patches.autotune.peak_window import PeakWindow
from rlpatch.patches.autotune.saved_budgets import SavedBudget
from rlpatch.planning.budget import MARGIN, UNLIMITED, Limits, PeakReading, Tuner, limits
from rlpatch.planning.padding import PaddedRows
from rlpatch.seams import Budget, BudgetSetting, Packing
from rlpatch.telemetry import device, process_group, recorder
from rlpatch.token_budget import BY_ROWS, ON_ANOTHER_RANK, on_token_budget

KEEP = "to keep its budgets, add "
GIB = 1 << 30
RELIEF = 0.02  # of the device


@dataclass(frozen=True)
class Measuring:
    kind: TunedBudget
    name: str  # of the pass, which may be borrowing training's budget
    began: float
    base: int
    budget: int
    planned: list[int]
    request: regrouping.Request | None

    @property
    def sizes(self) -> list[int]:
        """Each micro-batch's tokens, once every patch has had its say."""
        return (self.request and self.request.sizes) or self.planned


@dataclass
class Tuning:
    window: PeakWindow = field(default_factory=PeakWindow)
    kinds: dict[tuple[str, int], TunedBudget] = field(default_factory=dict)
    rules: Packing | None = None  # of the pass that is under way
    measuring: Measuring | None = None
    passes: int = 0
    held_in_training: int = 0  # bytes, as the last optimizer step ended


def decide(job: Job, options: Options) -> Decision:
    acts = Act("it lowers a budget that would not fit the device", doubt=job.router_doubt)
    policy = replace(job, observed=replace(job.observed, has_critic=False))  # a critic's budget is left as it is
    return on_token_budget(policy, "autotune", options) or acts


@contextlib.contextmanager
def model_pass(call: Call[Packing, Tuning]) -> Iterator[None]:
    tuning = call.state
    outer, tuning.rules = tuning.rules, call.facts
    tuning.passes += 1
    try:
        with _wishing(call.facts) if call.facts.job.packs_late else contextlib.nullcontext():
            yield
        _take_reading(tuning)
    except Exception as error:
        if (now := tuning.measuring) and now.sizes and is_out_of_memory(error):
            save_lower_budget(now.kind, now.name, now.budget, max(now.sizes))
        raise
    finally:
        tuning.rules, tuning.measuring = outer, None


def _wishing(rules: Packing) -> contextlib.AbstractContextManager[object]:
    is_tuned = rules.budget and device.allocator()
    return regrouping.wishing("autotune", rules, regrouping.Wish()) if is_tuned else contextlib.nullcontext()


def set_budget(call: Call[Budget | None, Tuning]) -> object:
    tuning = call.state
    cuda, rules = device.allocator(), tuning.rules
    budget = call.facts if cuda and rules and not rules.job.packs_late else None
    if budget is None or rules is None or rules.budget is None:
        return call.proceed()
    kind, tokens, _ = _agree(call, rules.job, rules.budget, budget.tokens, budget.least)
    with call.commit():
        result = budget.run(tokens)
    plan = budget.plan()
    sizes = PaddedRows(budget.lengths, **asdict(rules.padding)).sizes(plan)
    kind.overshoots.append(max(size / tokens if len(rows) > 1 else 0 for size, rows in zip(sizes, plan, strict=True)))
    base = tuning.window.open(cuda)
    tuning.measuring = Measuring(kind, rules.budget.kind, time.time(), base, tokens, sizes, regrouping.current())
    return result


def set_budget_late(call: Call[seams.MicroBatches, Tuning]) -> object:
    """Micro-batches that are set by rows start without a budget, and get one if they would not fit."""
    tuning, request = call.state, regrouping.current()
    rules = tuning.rules
    if not (request and "autotune" in request.wishes and rules and rules.budget and rules.format):
        return call.proceed()
    configured = rules.tokens or UNLIMITED
    longest = max(row.length for each in call.facts.stock for row in rules.format.outline(each))
    kind, tokens, proven = _agree(call, rules.job, rules.budget, configured, longest)
    base = tuning.window.open(device.allocator())
    tuning.measuring = Measuring(kind, rules.budget.kind, time.time(), base, tokens, [], request)
    call.vote()
    grows = call.live.options["grow"] and not kind.hands_off
    if tokens != configured or grows:
        request.wishes["autotune"] = regrouping.Wish(regroups=True, recounts=True)
        request.budget, request.room = tokens, min(tokens, int(MARGIN * proven)) if grows else 0
    return call.proceed()


def _agree(
    call: Call[object, Tuning], job: Job, setting: BudgetSetting, configured: int, least: int
) -> tuple[TunedBudget, int, int]:
    """This pass's budget on every rank, and the most tokens that are known to fit."""
    tuning = call.state
    _take_reading(tuning)
    kind = _kind_of(call.live, setting, configured)
    held = tuning.held_in_training if setting.paired else 0
    mine, relieved = _limits(kind, device.allocator(), float(call.live.options["target"]), held)
    decision = job.ask(decide, call.live.options)
    willing = isinstance(decision, Act)
    *agreed, minus_least, all_willing, none_relieved = call.vote(*mine, -least, willing, not relieved)
    kind.relieved |= not none_relieved
    kind.hands_off = None if all_willing else ON_ANOTHER_RANK.overridden_by("autotune.force") if willing else decision
    return kind, choose(kind, setting, Limits(*agreed), -minus_least), Limits(*agreed).proven


def _kind_of(live: LivePatch[Tuning], setting: BudgetSetting, configured: int) -> TunedBudget:
    tuning = live.state
    setting = replace(setting, kind="train") if setting.paired else setting  # training needs the more memory
    if (setting.kind, configured) in tuning.kinds:
        return tuning.kinds[setting.kind, configured]
    job: dict[str, int | str] = {"kind": setting.kind, "configured": configured, "ranks": process_group.size()}
    job |= {"parameters": setting.parameters(), "device_gib": round(device.counted()["device_total"] / GIB)}
    kind = tuning.kinds[setting.kind, configured] = TunedBudget(
        setting,
        Tuner(configured, bool(live.options["grow"]), configured),
        SavedBudget(Path(live.folder, "autotune"), job),
    )
    if len(tuning.kinds) == 1 and process_group.rank() == 0:
        multiprocessing.util.Finalize(None, lambda: say_what_to_keep(overrides(tuning.kinds.values())), exitpriority=1)
    if saved := kind.saved.load():
        kind.ceiling = saved[0]
        tell(f"autotune: an earlier job ran out of memory in a {setting.kind} pass; delete {saved[1]} to forget that")
    return kind


def _limits(kind: TunedBudget, cuda: Any, target: float, held: int) -> tuple[Limits, bool]:
    """This rank's limits, and whether its device has gained room for good.

    `held` is what torch will hold at the least when the budget is used: a paired budget is chosen in the log-prob
    pass, while the optimizer may be offloaded. What others hold may be gone in a moment, as a rollout engine's memory
    is, so only the least that they ever held lowers the budget, and the rest limits this pass alone.
    """
    (free, total), memory = cuda.mem_get_info(), device.counted()
    outside = total - free - memory["device_reserved"]  # negative while a rollout engine sleeps in this process
    relieved = outside < kind.least_outside - RELIEF * total
    kind.least_outside = min(kind.least_outside, outside)
    room, overshoot = target * total - max(memory["device_allocated"], held), max([1.0, *kind.overshoots])
    now, lasting = (limits(kind.readings, room - each).divided(overshoot) for each in (outside, kind.least_outside))
    if now.measured < min(lasting.measured, kind.budget) and outside > kind.least_outside + RELIEF * total:
        text = f"others hold {(outside - kind.least_outside) / GIB:.1f} GiB more of the device than they did"
        warn_once("autotune crowded", f"autotune: {text}, so passes get fewer tokens for as long as that lasts")
    return now._replace(measured=min(lasting.measured, kind.ceiling)), relieved


def _take_reading(tuning: Tuning) -> None:
    measuring, tuning.measuring = tuning.measuring, None
    if not (measuring and measuring.sizes):
        return
    peak, tokens = tuning.window.peak(device.allocator()), max(measuring.sizes)
    if measuring.name == measuring.kind.setting.kind:
        measuring.kind.readings.append(PeakReading(tokens, peak - measuring.base))
    absent = device.unmapped(device.counted()["device_reserved"])
    figures = {"peak": peak - absent, "base": measuring.base - absent, "micro_batches": len(measuring.sizes)}
    figures |= {"largest": measuring.sizes.index(tokens), "tokens": tokens}
    recorder.current().event("pass", measuring.name, measuring.began, figures)


@contextlib.contextmanager
def optimizer_step(call: Call[object, Tuning]) -> Iterator[None]:
    tuning = call.state
    _take_reading(tuning)
    yield
    if tuning.kinds:
        tuning.held_in_training = device.counted()["device_allocated"]


def say_what_to_keep(*settings: str) -> None:
    if changed := sorted({each for text in settings for each in text.split()}):
        tell(f"autotune: {KEEP}{' '.join(changed)}")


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
    tuning = live.state
    kinds, changed = list(tuning.kinds.values()), overrides(tuning.kinds.values())
    keep = [KEEP + changed] if changed else []
    if idle := {
        f"{kind.setting.kind} passes: {kind.hands_off.reason}": kind.hands_off for kind in kinds if kind.hands_off
    }:
        outcome = idle[min(idle)].outcome(applied.calls)
        return replace(outcome, reason="; ".join([*sorted(idle), *keep]), overrides=changed)
    if kinds:
        return replace(applied, reason=keep[0] if keep else "the configured budgets stand", overrides=changed)
    if tuning.passes:
        reason = BY_ROWS if device.allocator() else "there is no GPU"
        return replace(applied, state=State.NOT_NEEDED, reason=reason)
    return replace(applied, state=State.PENDING, reason="no batch has been split in this process")


PATCH = Patch(
    "autotune",
    "Token budgets follow measured memory",
    options={
        "target": Option(0.9, "the share of the device that the fullest rank may use", minimum=0.05, maximum=1),
        "grow": Option(False, "also raise a budget that leaves memory unused"),
        "force": Option(False, "change a budget even if the loss depends on how rows are grouped"),
    },
    wraps={
        **seams.BUDGET.to(set_budget),
        **seams.REBUDGET.to(set_budget_late),
        **seams.REGROUP.to(regrouping.regroup),
        **seams.READ_MEMORY.to(read_memory),
        **seams.RESET_PEAK.to(reset_peak),
    },
    # The legacy FSDP workers step the optimizer inside the pass, and its memory does not follow the tokens.
    around={**seams.PACKED_PASS.to(model_pass), **seams.OPTIMIZER.to(optimizer_step)},
    decide=decide,
    state=Tuning,
    describe=describe,
    together=True,
)
