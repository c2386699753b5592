"""Run the first batch's passes both stock and patched, from the same weights, and compare them.

Why: two runs of a job differ even without rlpatch, so only the same batch, run both ways, can show a patch to be exact.
Remove when: never. It is how a job proves the other patches on its own hardware.

It works on the ranks, at Megatron's schedule. The driver's code runs once, as in stock, and on stock's log-probs.
"""

import itertools
import time
from collections.abc import Hashable
from dataclasses import asdict, dataclass, field, replace
from types import ModuleType
from typing import Any

from rlpatch import dry_run, seams
from rlpatch.batching import state
from rlpatch.batching.examination import Examiner
from rlpatch.batching.interfaces import PassContext, Schedule
from rlpatch.batching.pipeline import tuned_budget
from rlpatch.core import (
    Act,
    Call,
    Cause,
    Decision,
    Incompatible,
    LivePatch,
    NotNeeded,
    Option,
    Options,
    Outcome,
    Patch,
    State,
)
from rlpatch.core.bindings import swapped
from rlpatch.core.errors import RlpatchError
from rlpatch.core.imports import after_import
from rlpatch.core.messages import tell
from rlpatch.core.votes import AnyRank
from rlpatch.dry_run.process import DryRun
from rlpatch.dry_run.reports import end_job, not_run
from rlpatch.job import Job
from rlpatch.patches import batching
from rlpatch.patches.verify.comparison import MIGHT_NOT_FIT, NO_GRADIENT, Comparison
from rlpatch.patches.verify.trials import Trials, timed
from rlpatch.patches.verify.verdict import Verdict
from rlpatch.step_ends import StepCount, after
from rlpatch.telemetry import process_group, recorder

FOR_DDP = NotNeeded("it is for Megatron's own DDP")


class DiffersError(RlpatchError, RuntimeError):
    """Under `strict`, a patch changed the gradient."""


@dataclass
class Verifying:
    """Which passes have been compared in this process, and the last verdict."""

    dry_run: DryRun = field(default_factory=DryRun)
    batches: StepCount = field(default_factory=StepCount)
    compared: dict[Hashable, int] = field(default_factory=dict)  # by kind of pass: the last batch compared
    is_critics_turn: bool = False
    last: Verdict | None = None


def decide(job: Job, _: Options) -> Decision:
    """Return whether a job's first batch can be run twice."""
    if not job.has_batch_pipeline or job.shards_weights:
        return FOR_DDP
    return job.forecast().rerun or Act("it runs the first batch both stock and patched")


def is_due(context: PassContext) -> bool:
    """Return whether the next pass of this kind will be compared."""
    if (live := state.active("verify")) is None:
        return False
    last, every = live.state.compared.get(_kind(context)), live.options["every"]
    return last is None or bool(every and live.state.batches.step - last >= every)


def _kind(context: PassContext) -> Hashable:
    return context.model.key if context.model else None, context.training


def verify_pass(call: Call[Schedule, Verifying]) -> object:
    """Compare the pass stock and patched if that is due, and turn off any patch that changes its result."""
    context, verifying = state.current().context, call.state
    verifying.is_critics_turn = bool(context and context.kind == "critic")
    if context is None or verifying.is_critics_turn or not is_due(context):
        return call.proceed()
    began, comparison = time.time(), None
    if context.adapter is None or context.model is None:
        verdict = Verdict("not_run", "the trainer's micro-batches are of a kind that rlpatch leaves alone")
    elif obstacle := _obstacle(call, Examiner(context, context.adapter, context.model, call.facts)):
        verdict = Verdict("not_run", obstacle)
    else:
        comparison = Comparison(Trials(call, context.adapter, context.model, context.training))
        verdict = comparison.run()
    if comparison or verdict.reason != NO_GRADIENT:  # a batch without any advantage puts it off, at no cost
        verifying.compared[_kind(context)] = verifying.batches.step
    seconds = time.time() - began
    _turn_off(verdict)
    if comparison is None or comparison.stock is None:
        if context.training:
            _announce(call, verdict, seconds)
        return call.proceed()
    if context.training:
        return _train_and_announce(call, comparison, verdict, seconds)
    if verdict.patches:
        _announce(call, verdict, seconds)
    else:
        _record("log_probs", verdict, seconds)
    if context.kind == "log_prob":
        state.current().old_log_probs.remember(
            comparison.trials.adapter, comparison.stock.results, call.facts.micro_batches
        )
    return call.answer(comparison.stock.results)


def _turn_off(verdict: Verdict) -> None:
    """Turn off the patches that the verdict blames."""
    for name in verdict.patches:
        if live := state.running_patch(name):
            live.fail("verify", f"verify found that it changes the result: {verdict.reason}")
            if name == "overlap" and live.state.replicas:  # its wrapper is further out, and has done its part already
                live.state.replicas.stop_overlapping()


def _obstacle(call: Call[Schedule, Verifying], examiner: Examiner) -> str | None:
    """Return why the pass cannot be compared on any rank, if so."""
    context, kind = examiner.context, tuned_budget(examiner.context)
    is_lowered = bool(kind and min(kind.ceiling, kind.budget) < kind.tuner.configured)
    has_advantages = not all(info.is_zero_advantage for info in itertools.chain(*examiner.infos))
    agreed = examiner.agree(call, {"is_lowered": AnyRank(is_lowered), "has_advantages": AnyRank(has_advantages)})
    blocker = agreed.objections.rerun
    # A job that is about to end has no state to lose.
    if blocker and not (call.live.options["stop"] and blocker.cause is Cause.UNKNOWN_CODE):
        return f"it would run the model and the loss again, and {blocker.reason}"
    if agreed.tally["has_gradients"]:
        return "the pass adds to the gradients of an earlier one"
    if agreed.tally["is_lowered"]:
        return MIGHT_NOT_FIT
    waits = context.training and not agreed.tally["has_advantages"] and not call.live.options["stop"]
    return NO_GRADIENT if waits else None


def _train_and_announce(
    call: Call[Schedule, Verifying], comparison: Comparison, verdict: Verdict, cost_s: float
) -> object:
    """Run the real training pass, and announce the verdict with its time.

    The patched trial's time would mislead, since that trial was also the warm-up.
    """
    trials = comparison.trials
    if verdict.gap is None or (verdict.patches and call.live.is_strict):
        _announce(call, verdict, cost_s)
        return call.proceed()
    with call.no_fallback(), swapped(state.current(), "is_verified", True):
        results, seconds = timed(lambda: call.facts.run(call.facts.micro_batches, forward_step=trials.step_on_a_copy))
    call.answer(results)
    seconds = trials.slowest(seconds)
    if not verdict.patches and trials.model.reduces_in_schedule and (late := comparison.of_real_pass()):
        with call.no_fallback():
            _turn_off(verdict := late)
            trials.take_back()
            call.answer(call.facts.run(call.facts.micro_batches))
    times = f"; this optimizer step's passes took {verdict.stock_s:.3g} s in stock, and {seconds:.3g} s patched"
    _announce(call, replace(verdict, reason=verdict.reason + times, patched_s=seconds), cost_s)
    return call.result


def _record(label: str, verdict: Verdict, cost_s: float) -> None:
    if process_group.rank() == 0:
        figures = {name: value for name, value in asdict(verdict).items() if isinstance(value, float)}
        recorder.current().event("verify", label, time.time() - cost_s, figures)


def _announce(call: Call[Any, Verifying], verdict: Verdict, cost_s: float = 0.0) -> None:
    """Record and print a new verdict, and end the job under `verify.stop`, or under `strict` if it differs."""
    if verdict != call.state.last:
        _record(" ".join((verdict.verdict, *verdict.patches)), verdict, cost_s)
        if process_group.rank() == 0:
            level = "warning: " if verdict.verdict == "differs" else ""
            tell(f"{level}verify: {_in_words(verdict)}")
    if not (call.state.last and call.state.last.patches):
        call.state.last = verdict
    if call.live.options["stop"]:
        end_job(asdict(verdict))
    if verdict.patches and call.live.is_strict:
        raise DiffersError(f"verify: {_in_words(verdict)}. strict stops the job.")


def _in_words(verdict: Verdict) -> str:
    off = f". Every rank has turned off {', '.join(verdict.patches)}" if verdict.patches else ""
    return f"{verdict.verdict.replace('_', ' ')}: {verdict.reason}{off}"


def describe(live: LivePatch[Verifying], applied: Outcome) -> Outcome:
    """Report the last verdict."""
    if (last := live.state.last) is None:
        if live.host and live.host.state.has_seen_pass and not live.state.compared:
            return FOR_DDP.outcome(applied.calls)
        return replace(applied, state=State.PENDING, reason="no batch has been verified in this process")
    if last.reason == NO_GRADIENT:
        return replace(applied, state=State.PENDING, reason=_in_words(last))
    if last.verdict == "not_run":
        return Incompatible(_in_words(last), cause=Cause.SETTINGS).outcome(applied.calls)
    return replace(applied, reason=_in_words(last))


# `verify.stop`


def start(live: LivePatch[Verifying]) -> None:
    """Prepare this process to leave no trace and move no weight, under `verify.stop`."""

    def refuse(*_: object) -> None:
        end_job(not_run("the trainer came to an optimizer step by a way that verify does not know"))

    def forbid_steps(optimizers: ModuleType) -> None:
        live.state.dry_run.undo.callback(optimizers.register_optimizer_step_pre_hook(refuse).remove)

    if live.options["stop"]:
        live.state.dry_run.start("the trainer ended before its first update")
        after_import("torch.optim.optimizer", forbid_steps)


def configure(call: Call[seams.Setup | None, Verifying]) -> None:
    """Turn off the job's outputs, and end it now if `verify` would never get its turn."""
    if call.live.options["stop"]:
        dry_run.drop_outputs(call.state.dry_run, call.facts)
        if call.facts:
            decision = call.facts.job.ask(decide, call.live.options)
            if isinstance(decision, NotNeeded | Incompatible):
                _announce(call, Verdict("not_run", decision.reason))


def hold_weights(call: Call[Any, Verifying]) -> object:
    """End the job before the policy's weights can change. A critic's step comes earlier, and is only skipped."""
    if not call.live.options["stop"]:
        return call.proceed()
    if not call.state.is_critics_turn:
        unknown_way = "the trainer came to an optimizer step without a pass that verify knows"
        end_job(not_run(call.live.why_off or unknown_way))
    return call.answer((True, 0.0, 0))  # it succeeded, with this norm and this many zeros


PATCH = Patch(
    "verify",
    "The first batch is run both stock and patched, and the gradients and times are compared",
    options={
        "every": Option(0, "repeat it after this many batches; 0 never does"),
        "stop": Option(False, "end the job then, with no logger started, no file written and no weight changed"),
    },
    wraps=seams.MICRO_BATCHES.to(verify_pass) | seams.OPTIMIZER.to(hold_weights) | dry_run.WRAPS,
    around={
        **dry_run.AROUND,
        **seams.CONFIGURE.to(configure),
        **seams.END_STEP.to(after(lambda call: call.state.batches.advances(call.facts))),
    },
    decide=decide,
    state=Verifying,
    start=start,
    stop=lambda live: live.state.dry_run.undo.close(),
    describe=describe,
    is_collective=True,
    fallback=seams.OPTIMIZER.to(hold_weights) | dry_run.EVEN_IF_OFF,
    host=batching.HOST,
)
