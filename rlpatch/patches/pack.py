"""Keep every micro-batch within the token budget, and make as few as can be.

Why: before 0.9.1 verl treats the budget as an average, and neither trainer counts TP or CP padding,
so micro-batches overflow it. verl 0.9.1 makes more than it needs, slowly, and SkyRL evens out the
count with dummy micro-batches.
Remove when: the trainers pack to a hard budget.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from rlpatch.core import Call, LivePatch, Option, Outcome, Patch, Seam, State
from rlpatch.core.messages import warn_once, warn_once_for_job
from rlpatch.core.seams import Packing, Plan, Split
from rlpatch.planning.padding import PaddedRows


@dataclass
class Findings:
    rules: Packing | None = None  # of the pass that is under way
    standing_down: str | None = None
    passes: int = 0
    packed: int = 0
    fullest: float = 0.0  # as a share of the budget


@contextlib.contextmanager
def note_rules(call: Call) -> Iterator[None]:
    found: Findings = call.live.state
    outer, found.rules = found.rules, call.facts
    found.passes += 1
    try:
        yield
    finally:
        found.rules = outer


def split(call: Call) -> object:
    found: Findings = call.live.state
    splitting: Split | None = call.facts if found.rules else None
    if splitting is None or found.rules is None:
        return call.proceed()
    if found.rules.grouping and not call.live.options["force"]:
        call.vote(False, 0)
        return _stand_down(call, found.rules.grouping)
    rows, budget = PaddedRows(splitting.lengths, **asdict(found.rules.padding)), splitting.budget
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
        return _stand_down(call, "on another rank, the loss depends on how rows are grouped")
    count = -(minus_count // splitting.multiple) * splitting.multiple
    plan = plan_for(min(count, len(rows.lengths)))
    fullest = max(rows.sizes(plan)) / budget
    with call.commit():
        found.packed, found.fullest = found.packed + 1, max(found.fullest, fullest)
        return splitting.run(count, plan_for)


def _stand_down(call: Call, reason: str) -> object:
    call.live.state.standing_down = reason = f"{reason} (pack.force overrides this)"
    warn_once_for_job("pack", f"pack stands down: {reason}")
    return call.proceed()


def start(live: LivePatch) -> None:
    live.state = Findings()


def describe(live: LivePatch, applied: Outcome) -> Outcome:
    found: Findings = live.state
    if found.standing_down:
        rest = "; log-prob passes are packed" if found.packed else ""
        return replace(applied, state=State.UNSUPPORTED, reason=found.standing_down + rest)
    if found.packed:
        return replace(applied, reason=f"the fullest micro-batch held {found.fullest:.1%} of its budget")
    if found.passes:
        return replace(applied, state=State.NOT_NEEDED, reason="micro-batches are set by rows, not by a token budget")
    return replace(applied, state=State.PENDING, reason="no batch has been split in this process")


PATCH = Patch(
    "pack",
    "Micro-batches never exceed the token budget, and are as few as can be",
    options={"force": Option(False, "pack even if the loss depends on how rows are grouped")},
    wraps={Seam.SPLIT: split},
    around={Seam.PACKED_PASS: note_rules},
    start=start,
    describe=describe,
    together=True,
)
