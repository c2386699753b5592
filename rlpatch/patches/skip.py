"""Leave out the rows and passes that cannot change the gradient.

Why: a group with equal rewards has no advantage, and such groups are often half of a batch. The old log-prob pass
computes what the first optimizer step is about to compute. A KL term with a coefficient of zero still runs its model.
Remove when: the trainers do this without changing the loss's denominators (verl#5838).

Old log-probs that were not computed are NaN, and the loss takes its own log-probs, detached, in their place.
"""

import contextlib
import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from rlpatch import regrouping, seams
from rlpatch.core import (
    Act,
    Call,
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
from rlpatch.core.errors import UnsupportedError
from rlpatch.core.hook import running, wrap_late
from rlpatch.core.messages import tell
from rlpatch.job import Job
from rlpatch.planning.sampling import sample
from rlpatch.seams import Batch, Packing
from rlpatch.telemetry import recorder, savings

NO_REFERENCE = "no_reference"  # a note in the config
FOR_MEGATRON = NotNeeded("it is for Megatron, without dynamic context parallelism")


@dataclass
class Skipping:
    # In the driver
    workers_say: Decision | None = None
    old_log_probs: Decision | None = None
    is_deferred: bool = False  # some of the current batch's old log-probs are NaN
    is_scoring: bool = False
    kl_dilution: float = 1.0
    batches: int = 0
    # In a rank
    is_random: bool = False
    rows: Decision | None = None
    in_driver: list[str] = field(default_factory=list)  # what the driver leaves out
    steps_since_scoring: int = 0
    loss_reads_them: bool = True
    seen: int = 0
    left_out: int = 0

    def note(self, report: regrouping.Report) -> None:
        own, runs = (
            [row for rows in each for row in rows]
            for each in (report.stock.plans[report.rank], [rows for plan in report.chosen.plans for rows in plan])
        )
        real = [row for row in own if report.rows[row].length > 1]
        left_out = set(real) - set(runs)
        self.seen, self.left_out = self.seen + len(real), self.left_out + len(left_out)
        timeline = recorder.current().timeline
        for name, rows in (("", real), ("skipped_", left_out)):
            timeline.count(f"{name}rows", len(rows))
        timeline.count("skipped_tokens", sum(report.rows[row].length for row in left_out))


def decide(job: Job, options: Options) -> Decision:
    if not job.regroups:
        return FOR_MEGATRON
    rows = job.ask(_for_rows, options)
    parts = [each.reason for each in (rows, job.ask(_for_old_log_probs, options)) if isinstance(each, Act)]
    parts += ["the reference pass"] * bool(options["reference"] and job.has_unread_reference)
    return Act(_leaves_out(parts), doubt=job.router_doubt) if parts else rows


def _leaves_out(parts: list[str]) -> str:
    return f"it leaves out {', and '.join(parts)}"


def _for_rows(job: Job, options: Options) -> Decision:
    return job.why_dead_rows_matter or Act("dead rows") if options["rows"] else NotNeeded("skip.rows is off")


def _for_old_log_probs(job: Job, options: Options) -> Decision:
    if not job.regroups:
        return FOR_MEGATRON
    if not options["old_log_probs"]:
        return NotNeeded("skip.old_log_probs is off")
    return job.why_old_log_probs_matter or Act("old log-probs that nothing reads")


# The driver


def configure(call: Call[seams.Setup | None, Skipping]) -> object:
    setup = call.facts
    if setup and call.live.options["reference"] and setup.job.regroups and setup.job.has_unread_reference:
        setup.note(NO_REFERENCE)
        setup.drop_unread_reference()
        tell("skip: a KL term has a coefficient of zero, so it is turned off, and not logged (skip.reference)")
    return call.proceed()


def begin_batch(call: Call[seams.Driver, Skipping]) -> None:
    if NO_REFERENCE in call.facts.notes:
        call.facts.drop_reference()
    call.facts.wrap_late(functools.partial(wrap_late, call.live))


def defer_old_log_probs(call: Call[Batch | None, Skipping]) -> object:
    """Only a sample is scored now, for the metrics. The rest wait until their advantages are known."""
    state = call.state
    if state.is_scoring or (batch := call.facts) is None:
        return call.proceed()
    state.is_deferred, state.old_log_probs = False, batch.job.ask(_for_old_log_probs, call.live.options)
    if isinstance(state.old_log_probs, Act):
        state.old_log_probs = state.workers_say = state.workers_say or _ask_workers(call, batch, state.old_log_probs)
    lengths, state.batches = batch.lengths, state.batches + 1
    count = _rounded_up(max(round(float(call.live.options["sample"]) * len(lengths)), 1), batch.unit)
    if not isinstance(state.old_log_probs, Act) or count >= len(lengths):
        return call.proceed()
    rows = sample(lengths, (count - 0.5) / len(lengths), random.Random(state.batches))
    with call.bound():
        state.is_deferred = True
        return call.answer(batch.score_only(rows))


def _ask_workers(call: Call[object, Skipping], batch: Batch, acts: Decision) -> Decision:
    """Once, since a rank keeps its promise even if its patch fails later."""
    if unusable := call.live.unusable_sites():
        return StandDown(f"it cannot patch {unusable}")
    objections = set(filter(None, batch.ask_workers(functools.partial(answer_driver, acts.reason))))
    return StandDown(min(objections)) if objections else acts


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def score_what_is_read(call: Call[Batch, Skipping]) -> object:
    """This must happen even if the patch has failed since it left them out."""
    state = call.state
    if not state.is_deferred:
        return call.proceed()
    with call.bound():
        batch = call.facts
        (is_live, counted), unscored, lengths = batch.liveness(), batch.unscored(), batch.lengths
        steps = batch.steps()
        later = {row for step in steps[1:] for row in step}
        needed = {row for row in later if unscored[row] and is_live[row] and batch.job.loss_reads_old_log_probs}
        spare = sorted(set(range(len(lengths))) - needed, key=lengths.__getitem__)
        rows = sorted(needed.union(spare[: -len(needed) % batch.unit]))
        if rows:
            state.is_scoring = True
            try:
                batch.score_now(rows)
            finally:
                state.is_scoring = False
        left_out = {row for row, is_missing in enumerate(unscored) if is_missing} - set(rows)
        scored = sum(counted[row] for row in later - left_out)
        keeps_dead_rows = not isinstance(batch.job.ask(_for_rows, call.live.options), Act)
        state.kl_dilution = scored / sum(counted[row] for row in later) if scored and keeps_dead_rows else 1.0
        state.is_deferred = False
        share = sum(lengths[row] for row in left_out) / sum(lengths)
        epochs = max(round(sum(map(len, steps)) / len(lengths)), 1)
        return call.answer(batch.proceed({savings.OLD_LOG_PROBS: share, savings.EPOCHS: epochs}))


def on_scored_rows(call: Call[Callable[[], object], Skipping]) -> object:
    with call.bound():
        return call.answer(call.facts())


def log_metrics(call: Call[seams.LoggedStep | None, Skipping]) -> object:
    """A dead row whose old log-probs are its own adds nothing to the logged KL, but counts in its mean."""
    state, step = call.state, call.facts
    if step and state.kl_dilution != 1:
        step.add_metrics(
            {name: value / state.kl_dilution for name, value in step.metrics.items() if name.endswith("ppo_kl")}
        )
        state.kl_dilution = 1.0
    return call.proceed()


# A rank


def answer_driver(part: str, _worker: object = None) -> str | None:
    """Why this process cannot train on rows without old log-probs, if so."""
    live = running.get("skip")
    if live is None or live.why_off or live.unusable_sites():
        return "it is not in place in the workers"
    if live.state.is_random:
        return "training draws random numbers, as for dropout, so its log-probs are not the old policy's"
    live.state.in_driver.append(part)
    return None


def load_model(call: Call[seams.Rank, Skipping]) -> object:
    result = call.proceed()
    call.state.is_random |= call.facts.is_random()
    if NO_REFERENCE in call.facts.notes:
        call.state.in_driver.append("the reference pass")
    return result


def model_pass(call: Call[Packing, Skipping]) -> contextlib.AbstractContextManager[object] | None:
    state, rules, options = call.state, call.facts, call.live.options
    if rules.budget is None or rules.budget.kind == "ref":  # a critic or the reference model
        return None
    state.steps_since_scoring = state.steps_since_scoring + 1 if rules.training else 0
    if not rules.training:
        return None
    state.loss_reads_them = rules.job.loss_reads_old_log_probs
    state.rows = rules.job.ask(_for_rows, options) if rules.job.regroups else FOR_MEGATRON
    skips = isinstance(state.rows, Act)
    if not (skips or (rules.job.regroups and options["rows"] and not rules.job.why_masked_rows_matter)):
        return None
    sampled = float(options["sample"]) if rules.job.logs_entropy_in_training else 0.0
    wish = regrouping.Wish(
        regroups=True, recounts=True, skips_masked=True, skips=skips, sampled=sampled, told=state.note
    )
    return regrouping.wishing("skip", rules, wish)


def own_log_probs_for_missing(
    call: Call[Callable[[Callable[[Any, Any, Callable[[], Any]], Any]], object], Skipping],
) -> object:
    state = call.state

    def complete(old: Any, new: Any, is_live: Callable[[], Any]) -> Any:
        if old is None or not state.in_driver:
            return old
        is_missing = old.isnan()
        is_later = state.steps_since_scoring > 1 and state.loss_reads_them and call.live.why_off is None
        if is_later and (is_missing & is_live() & new.isfinite()).any():
            raise UnsupportedError("a row came to a later optimizer step than foreseen. Set skip.old_log_probs=False.")
        return new.detach().to(old.dtype).where(is_missing, old)

    with call.bound():
        return call.answer(call.facts(complete))


def describe(live: LivePatch[Skipping], applied: Outcome) -> Outcome:
    state = live.state
    parts = list(
        dict.fromkeys(state.in_driver + [each.reason for each in (state.old_log_probs,) if isinstance(each, Act)])
    )
    if isinstance(state.rows, Act):
        parts.insert(0, f"dead rows ({state.left_out / max(state.seen, 1):.1%} of all)")
    kept = [each.reason for each in (state.rows, state.old_log_probs) if isinstance(each, StandDown)]
    if parts:
        return replace(applied, reason="; ".join([_leaves_out(parts), *kept]))
    if state.rows:
        return replace(state.rows.outcome(applied.calls), reason="; ".join(kept) or state.rows.reason)
    if state.old_log_probs:  # the ranks may still leave rows out
        return replace(applied, state=State.NOT_NEEDED, reason=state.old_log_probs.reason)
    return replace(applied, state=State.PENDING, reason="no batch has been trained on in this process")


EVEN_IF_OFF = {
    **seams.UPDATE_POLICY.to(score_what_is_read),
    **seams.MEND_ROWS.to(regrouping.mend_rows),
    **seams.MISMATCH.to(on_scored_rows),
    **seams.POLICY_LOSS.to(own_log_probs_for_missing),
}
PATCH = Patch(
    "skip",
    "Rows and passes that cannot change the gradient are not computed",
    options={
        "rows": Option(True, "do not train on rows whose advantages are all zero"),
        "old_log_probs": Option(True, "do not compute old log-probs for such rows, or for the first optimizer step"),
        "reference": Option(False, "turn off a KL term whose coefficient is zero"),
        "sample": Option(1.0, "the share of such rows that is still computed, for the metrics", maximum=1),
    },
    wraps={
        **seams.CONFIGURE.to(configure),
        **seams.OLD_LOG_PROBS.to(defer_old_log_probs),
        **seams.LOG_METRICS.to(log_metrics),
        **seams.LOAD_MODEL.to(load_model),
        **seams.REGROUP.to(regrouping.regroup),
        **EVEN_IF_OFF,
    },
    around=seams.BEGIN_BATCH.to(begin_batch) | seams.PACKED_PASS.to(model_pass),
    decide=decide,
    state=Skipping,
    describe=describe,
    together=True,
    rescue=EVEN_IF_OFF,
)
