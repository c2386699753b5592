"""Attach the batch pipeline, which does the work of `balance`, `pack`, `skip`, `prefix` and `autotune` on Megatron.

It has no flag of its own. Each of those patches holds its options, its forecast for `rlpatch check`, and its status.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from rlpatch import seams
from rlpatch.batching import pipeline, state
from rlpatch.batching.accounting import History
from rlpatch.batching.constraints import Constraints
from rlpatch.batching.interfaces import PassContext
from rlpatch.batching.state import Batching
from rlpatch.core import Call, Cause, Decision, Incompatible, LivePatch, NotNeeded, Outcome, Patch, State
from rlpatch.core.messages import warn_once_for_job
from rlpatch.job import UNKNOWN_WORKERS, Job

FOR_MEGATRON = NotNeeded("it is for Megatron, without dynamic context parallelism")
BY_ROWS = "micro-batches are set by rows, not by a token budget"
SHIFTS_METRICS = Incompatible("here the trainer's logged means depend on its micro-batches, and cannot be restored")


@contextlib.contextmanager
def model_pass(call: Call[PassContext, Batching]) -> Iterator[None]:
    batching = call.state
    outer, batching.context = batching.context, call.facts
    batching.has_seen_pass = True
    try:
        yield
    finally:
        batching.context = outer
    for guest in call.live.guests if call.facts.training else ():
        outcome = guest.outcome()
        is_expected = guest.patch.name == "skip" and outcome.cause is not Cause.UNKNOWN_CODE  # as with a KL loss
        if outcome.state is State.UNSUPPORTED and not is_expected:
            warn_once_for_job(guest.patch.name, f"{guest.patch.name} is not used: {outcome.reason}")


def weights_change(call: Call[Any, Batching]) -> object:
    call.state.old_log_probs.forget()
    return call.proceed()


def zero_gradients(call: Call[int, Batching]) -> None:
    call.state.with_gradients.discard(call.facts)


def mend_rows(call: Call[Callable[[], object], Batching]) -> object:
    """A sample that is alone is rare in stock, and some of upstream's code fails on it. Repacking makes it common."""
    with call.bound():
        return call.answer(call.facts())


def histories(live: LivePatch[Any]) -> dict[str, History]:
    """Return what the pipeline has done in this process, by kind of pass."""
    found: dict[str, History] = live.host.state.histories if live.host else {}
    return found


def blocker_in(live: LivePatch[Any], pick: Callable[[Constraints], Incompatible | None]) -> Incompatible | None:
    """Return what kept a flag from acting in the latest training pass, or in a process without one, in any."""
    every = histories(live)
    telling = [every[kind] for kind in ("train", "critic") if kind in every] or every.values()
    return next(filter(None, (pick(history.constraints) for history in telling)), None)


def idle(live: LivePatch[Any], applied: Outcome, why_not_needed: Decision) -> Outcome:
    """Return the status of a flag that has had nothing to do."""
    if live.host and live.host.state.has_seen_pass:
        return why_not_needed.outcome(applied.calls)
    return replace(applied, state=State.PENDING, reason="no batch has gone through a model in this process")


def budget_blocker(job: Job, flag: str, is_forced: bool) -> Decision | None:
    """Return why `pack` or `autotune` will not act on a launch's training passes, if so."""
    if not job.has_known_workers:
        return UNKNOWN_WORKERS
    if job.has_batch_pipeline:
        if not (job.has_token_budget or job.packs_rows):
            return NotNeeded(f"{BY_ROWS}, and rows keep their padding", unless=f"{job.packing_key}=True")
        blocker = pipeline.repack_blocker(job.forecast(training=job.by_tokens or job.packs_rows), flag, is_forced)
        return blocker and replace(blocker, doubt=job.router_doubt)
    if not job.has_token_budget:
        return NotNeeded(BY_ROWS, unless=job.sets_token_budget)
    return SHIFTS_METRICS.overridden_by(f"{flag}.force") if job.by_tokens and not is_forced else None


def presplit_context() -> PassContext | None:
    """Return the current pass if the pipeline cannot take it, so that only the trainer's own split can be changed."""
    context = state.current().context
    return context if context and context.adapter is None else None


def presplit_blocker(context: PassContext, flag: str, is_forced: bool) -> Incompatible | None:
    """Return why such a pass must be split as the trainer splits it."""
    # Old log-probs from other micro-batches would round differently, and the PPO ratio would not be exactly 1.
    shifts_metrics = context.training or context.kind == "log_prob"
    blocker = context.constraints.implied().repack or (SHIFTS_METRICS if shifts_metrics else None)
    return blocker.overridden_by(f"{flag}.force") if blocker and not is_forced else None


EVEN_IF_OFF = {
    **seams.OPTIMIZER.to(weights_change),
    **seams.SWAP_WEIGHTS.to(weights_change),
    **seams.MEND_ROWS.to(mend_rows),
}
HOST = Patch(
    state.NAME,
    wraps=seams.MICRO_BATCHES.to(pipeline.forward_backward) | EVEN_IF_OFF,
    around=seams.BATCH_PASS.to(model_pass) | seams.ZERO_GRADIENTS.to(zero_gradients),
    state=Batching,
    together=True,
    rescue=seams.MICRO_BATCHES.to(pipeline.run_as_stock) | EVEN_IF_OFF,
)
