"""Keep every micro-batch within the token budget, and make as few as can be.

Why: before 0.9.1 verl treats the budget as an average, and neither trainer counts TP or CP padding,
so micro-batches overflow it. verl 0.9.1 makes more than it needs, slowly, and SkyRL evens out the
count with dummy micro-batches.
Micro-batches that are set by rows leave most of the device idle while the rows are short.
Remove when: the trainers pack to a hard budget.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from rlpatch import regrouping, seams
from rlpatch.core import Act, Call, Decision, LivePatch, Option, Options, Outcome, Patch, StandDown, State
from rlpatch.core.messages import warn_once, warn_once_for_job
from rlpatch.job import Job
from rlpatch.planning.padding import PaddedRows
from rlpatch.seams import Packing, Plan, Split
from rlpatch.token_budget import BY_ROWS, ON_ANOTHER_RANK, on_token_budget


@dataclass
class Packed:
    rules: Packing | None = None  # of the pass that is under way
    standing_down: Decision | None = None
    passes: int = 0
    count: int = 0
    fullest: float = 0.0  # as a share of the budget
    before: int = 0  # the micro-batches that stock made by rows, and what became of them
    after: int = 0

    def note(self, report: regrouping.Report) -> None:
        self.count += 1
        if self.rules and self.rules.tokens:
            self.fullest = max(self.fullest, max(report.chosen.sizes[report.rank]) / self.rules.tokens)
        else:
            self.before += len(report.stock.plans[0])
            self.after += len(report.chosen.plans[0])


def decide(job: Job, options: Options) -> Decision:
    if why_not := on_token_budget(job, "pack", options):
        return why_not
    by_rows = "it packs rows by tokens, within the memory of stock's micro-batches"
    return Act(
        by_rows if job.packs_late and not job.by_tokens else "it holds micro-batches to the budget",
        doubt=job.router_doubt,
    )


@contextlib.contextmanager
def note_rules(call: Call[Packing, Packed]) -> Iterator[None]:
    packed = call.state
    outer, packed.rules = packed.rules, call.facts
    packed.passes += 1
    try:
        with _packing_late(call) if call.facts.job.packs_late else contextlib.nullcontext():
            yield
    finally:
        packed.rules = outer


@contextlib.contextmanager
def _packing_late(call: Call[Packing, Packed]) -> Iterator[None]:
    if not isinstance(decision := call.facts.job.ask(decide, call.live.options), Act):
        _note_standing_down(call.state, decision)
        yield
        return
    wish = regrouping.Wish(regroups=True, recounts=True, told=call.state.note)
    with regrouping.wishing("pack", call.facts, wish) as request:
        request.budget = call.facts.tokens or request.budget
        yield


def split(call: Call[Split | None, Packed]) -> object:
    packed = call.state
    splitting = call.facts if packed.rules and not packed.rules.job.packs_late else None
    if splitting is None or packed.rules is None:
        return call.proceed()
    if not isinstance(decision := packed.rules.job.ask(decide, call.live.options), Act):
        call.vote(False, 0)
        return _stand_down(call, decision)
    rows, budget = PaddedRows(splitting.lengths, **asdict(packed.rules.padding)), splitting.budget
    if (longest := max(rows.aligned)) > budget:
        text = f"a sequence of {longest} tokens exceeds the budget of {budget}, and gets a micro-batch of its own"
        warn_once("pack oversize", text)
    tightest = rows.fewest(budget)

    @functools.cache
    def plan_for(count: int) -> Plan:
        if count < len(tightest):
            warn_once(
                "pack too few", f"the virtual pipeline allows only {count} micro-batches, so some exceed the budget"
            )
        return rows.spread(tightest, count, budget)

    all_willing, minus_count = call.vote(True, -min(len(tightest), splitting.most))
    if not all_willing:
        return _stand_down(call, ON_ANOTHER_RANK.overridden_by("pack.force"))
    count = -(minus_count // splitting.multiple) * splitting.multiple
    plan = plan_for(min(count, len(rows.lengths)))
    fullest = max(rows.sizes(plan)) / budget
    with call.commit():
        packed.count, packed.fullest = packed.count + 1, max(packed.fullest, fullest)
        return splitting.run(count, plan_for)


def _stand_down(call: Call[object, Packed], decision: Decision) -> object:
    _note_standing_down(call.state, decision)
    return call.proceed()


def _note_standing_down(packed: Packed, decision: Decision) -> None:
    packed.standing_down = decision
    if isinstance(decision, StandDown):
        warn_once_for_job("pack", f"pack stands down: {decision.reason}")


def describe(live: LivePatch[Packed], applied: Outcome) -> Outcome:
    packed = live.state
    if packed.standing_down:
        rest = "; log-prob passes are packed" if packed.count else ""
        return replace(packed.standing_down.outcome(applied.calls), reason=packed.standing_down.reason + rest)
    if packed.count:
        by_tokens = [f"the fullest micro-batch held {packed.fullest:.1%} of its budget"] * bool(packed.fullest)
        by_rows = [f"{packed.before} micro-batches that were set by rows ran as {packed.after}"] * bool(packed.before)
        return replace(applied, reason="; ".join(by_tokens + by_rows))
    if packed.passes:
        return replace(applied, state=State.NOT_NEEDED, reason=BY_ROWS)
    return replace(applied, state=State.PENDING, reason="no batch has been split in this process")


PATCH = Patch(
    "pack",
    "Micro-batches never exceed the token budget, and are as few as can be",
    options={"force": Option(False, "pack even if the loss depends on how rows are grouped")},
    wraps=seams.SPLIT.to(split) | seams.REGROUP.to(regrouping.regroup) | seams.MEND_ROWS.to(regrouping.mend_rows),
    around=seams.PACKED_PASS.to(note_rules),
    decide=decide,
    state=Packed,
    describe=describe,
    together=True,
)
