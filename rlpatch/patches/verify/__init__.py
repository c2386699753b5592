"""Run a batch both stock and patched, from the same weights, and compare the gradients and the times.

Why: two runs of a job differ even without rlpatch, so only the same batch, run both ways, can show a patch to be exact.
Remove when: never. It is how a job proves the other patches on its own hardware.
"""

import functools
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rlpatch import seams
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
from rlpatch.core.errors import RlpatchError
from rlpatch.core.hook import running, wrap_late
from rlpatch.core.messages import tell
from rlpatch.job import Job
from rlpatch.patches.verify import ranks
from rlpatch.patches.verify.dry_run import DryRun, end_job
from rlpatch.patches.verify.judging import Difference, can_be_compared
from rlpatch.patches.verify.ranks import Result, Trials, Way
from rlpatch.patches.verify.verdict import Verdict
from rlpatch.telemetry import recorder

SUSPECTS = ("prefix", "skip", "logits", "overlap", "balance", "pack", "autotune")
NOISE_TRIALS = 3  # before a difference is believed
NO_GRADIENT = "stock's gradient on this batch was zero, or not finite"


class DiffersError(RlpatchError, RuntimeError):
    """Under `strict`, a patch changed the gradient."""


@dataclass
class Verifying:
    trials: Trials = field(default_factory=Trials)
    dry_run: DryRun = field(default_factory=DryRun)
    is_under_way: bool = False
    batches: int = 0
    is_due: bool = True
    last: Verdict | None = None


def decide(job: Job, _: Options) -> Decision:
    if not job.megatron or job.shards_weights:
        return NotNeeded("it is for Megatron's own DDP")
    if not job.shows_each_batch:
        return StandDown("before verl 0.7 it needs balance_batch", "trainer.balance_batch=True", cause=Cause.SETTINGS)
    return Act("it runs the first batch both stock and patched")


@dataclass
class _Comparison:
    batch: seams.Trial
    results: list[Result] = field(default_factory=list)
    seconds: float = 0.0

    def run(self, way: Way) -> list[float]:
        """The sketch of the whole model's gradients, over all the batch's optimizer steps."""
        order = running["balance"].state.undo if "balance" in way.paused and "balance" in running else None
        self.batch.ask_all(functools.partial(ranks.begin, way))
        ranks.begin(way)
        began = time.perf_counter()
        self.batch.train_on_copy(order)
        self.seconds = time.perf_counter() - began
        self.results = [*self.batch.ask_all(ranks.end), ranks.end()]
        return [sum(column) for column in zip(*(each.sketch for each in self.results if each.sketch), strict=True)]

    def stock_way(self) -> tuple[Way, str] | None:
        """After a patched trial. The patches that save memory stay on where stock might not fit without them."""
        job, policy = self.batch.job, [each for each in self.results if each.sketch]
        kept = {"autotune"} if any(each.is_tuned for each in self.results) else set()
        if min(each.room for each in policy) < 0:
            return None
        tokens = max(each.tokens for each in policy) / job.sequence_split
        copies = (
            0
            if job.fused_head
            else 2 * (job.logits_copies or 0) * tokens * (job.vocabulary or 0) / job.vocabulary_split
        )
        kept |= {"logits"} if min(each.room for each in policy) < copies else set()
        note = f"; {' and '.join(sorted(kept))} stayed on both ways, or stock might not have fitted" if kept else ""
        return Way(frozenset(SUSPECTS) - kept), note

    def verdict(self) -> Verdict:
        self.run(Way())  # each way runs once before it is timed
        if not (found := self.stock_way()):
            return Verdict("not_run", "stock's micro-batches might not fit the device")
        (stock_way, note), acting = found, {name for each in self.results for name in each.acting}
        nudged, stock = self.run(replace(stock_way, nudge=1)), self.run(stock_way)
        if not can_be_compared(stock):
            return Verdict("not_run", NO_GRADIENT)
        stock_s, noises = self.seconds, [Difference.between(stock, nudged)]
        difference, patched_s = Difference.between(stock, self.run(Way())), self.seconds
        while not difference.is_within(noises) and len(noises) < NOISE_TRIALS:
            noises.append(Difference.between(stock, self.run(replace(stock_way, nudge=len(noises) + 1))))
        noise = max(each.gap for each in noises)
        figures = f"the gradients are {difference.gap:.1e} apart, where rounding alone gives {noise:.1e}"
        figures += f"; stock took {stock_s:.3g} s, and patched {patched_s:.3g} s{note}"
        verdict = Verdict("equal", figures, min(difference.gap, 1e30), noise, stock_s, patched_s)
        if difference.is_within(noises):
            return verdict
        suspects = [name for name in SUSPECTS if name in running and name in stock_way.paused]
        suspects.sort(key=lambda name: name not in acting)
        alone = (
            each for each in suspects if Difference.between(stock, self.run(Way(frozenset({each})))).is_within(noises)
        )
        culprit = next(alone, None)
        return replace(verdict, verdict="differs", patches=(culprit,) if culprit else tuple(suspects))


def start(live: LivePatch[Verifying]) -> None:
    if live.options["stop"]:
        live.state.dry_run.start()


def configure(call: Call[seams.Setup | None, Verifying]) -> None:
    """A job that is to be stopped must not train on because `verify` never gets its turn."""
    if call.live.options["stop"]:
        call.state.dry_run.redirect_writes()
    if call.facts and call.live.options["stop"]:
        call.facts.drop_outputs()
        decision = call.facts.job.ask(decide, call.live.options)
        if isinstance(decision, NotNeeded | StandDown):
            _announce(call, Verdict("not_run", decision.reason), time.time())


def run_entry_point(call: Call[bool, Verifying]) -> None:
    if call.live.options["stop"] and call.facts:
        call.state.dry_run.has_launched = True
        call.state.dry_run.redirect_writes()


def start_logger(call: Call[Callable[[], None], Verifying]) -> object:
    if call.live.options["stop"]:
        call.state.dry_run.redirect_writes()
        call.facts()
    return call.proceed()


def connect(call: Call[seams.Connection, Verifying]) -> None:
    call.state.dry_run.has_launched |= call.facts.starts_job and not {"verl", "skyrl"}.isdisjoint(sys.modules)


def submit_job(call: Call[seams.Submission, Verifying]) -> object:
    dry_run, job = call.state.dry_run, call.proceed()
    dry_run.has_launched, dry_run.read_logs = True, functools.partial(call.facts.final_logs, job)
    return job


def verify(call: Call[seams.Trial | None, Verifying]) -> object:
    state, options = call.state, call.live.options
    if state.is_under_way or (batch := call.facts) is None:
        return call.proceed()
    state.is_due |= bool(options["every"]) and state.batches % int(options["every"]) == 0
    state.batches += 1
    if state.is_due:
        began = time.time()
        try:
            state.last = verdict = _compare(call, batch)
        except Exception as error:
            if options["stop"]:  # going on would train, and save
                _announce(call, Verdict("not_run", f"{type(error).__name__}: {error}"[-2000:]), began)
            raise
        state.is_due = verdict.reason == NO_GRADIENT
        _announce(call, verdict, began)
    return call.proceed()


def _compare(call: Call[object, Verifying], batch: seams.Trial) -> Verdict:
    decision = batch.job.ask(decide, call.live.options)
    if not isinstance(decision, Act):
        return Verdict("not_run", decision.reason)
    if obstacles := set(filter(None, batch.ask_workers(ranks.obstacle))):
        return Verdict("not_run", min(obstacles))
    off: dict[str, str] = {}
    call.state.is_under_way = True
    try:
        verdict = _Comparison(batch).verdict()
        off = dict.fromkeys(verdict.patches, f"verify found that it changes the gradient: {verdict.reason}")
    finally:
        # No rank may be left in a trial, where it would never step again.
        call.is_bound = True
        batch.ask_all(functools.partial(ranks.finish, off))
        ranks.finish(off)
        call.is_bound = call.state.is_under_way = False
    if off:
        with call.bound():
            batch.score_again(running["balance"].state.undo if "balance" in off else None)
    return verdict


def _announce(call: Call[object, Verifying], verdict: Verdict, began: float) -> None:
    figures = {name: value for name, value in asdict(verdict).items() if isinstance(value, float)}
    recorder.current().event("verify", " ".join((verdict.verdict, *verdict.patches)), began, figures)
    tell(f"verify: {_in_words(verdict)}")
    if call.live.options["stop"]:
        end_job(verdict)
    if verdict.patches and call.live.is_strict:
        raise DiffersError(f"verify: {_in_words(verdict)}. strict stops the job.")


def _in_words(verdict: Verdict) -> str:
    off = f". Every rank has turned off {', '.join(verdict.patches)}" if verdict.patches else ""
    return f"{verdict.verdict.replace('_', ' ')}: {verdict.reason}{off}"


def describe(live: LivePatch[Verifying], applied: Outcome) -> Outcome:
    if (last := live.state.last) is None:
        return replace(applied, state=State.PENDING, reason="no batch has been verified in this process")
    if last.verdict == "not_run":
        return StandDown(_in_words(last), cause=Cause.SETTINGS).outcome(applied.calls)
    return replace(applied, reason=_in_words(last))


def begin_batch(call: Call[seams.Driver, Any]) -> None:
    call.facts.wrap_late(functools.partial(wrap_late, call.live))


PATCH = Patch(
    "verify",
    "The first batch is run both stock and patched, and the gradients and times are compared",
    options={
        "every": Option(0, "repeat it after this many batches; 0 never does"),
        "stop": Option(False, "end the job then, before any weight changes"),
    },
    wraps={
        **seams.TRIAL.to(verify),
        **seams.START_LOGGER.to(start_logger),
        **seams.SUBMIT_JOB.to(submit_job),
        **seams.LOAD_MODEL.to(ranks.load_model),
        **seams.OPTIMIZER.to(ranks.sketch_in_place_of_step),
        **seams.PREPARE_GRADIENTS.to(ranks.sketch_and_refuse_step),
        **seams.LEARNING_RATE.to(ranks.hold_schedule),
    },
    start=start,
    stop=lambda live: live.state.dry_run.undo.close(),
    around=seams.CONFIGURE.to(configure)
    | seams.RUN_ENTRY_POINT.to(run_entry_point)
    | seams.CONNECT.to(connect)
    | seams.BEGIN_BATCH.to(begin_batch)
    | seams.PACKED_PASS.to(ranks.watch_sizes),
    decide=decide,
    state=Verifying,
    describe=describe,
    is_default=False,
)
