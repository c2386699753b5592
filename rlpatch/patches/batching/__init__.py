"""Attach the batch pipeline, which works for `balance`, `pack`, `skip`, `prefix`, `autotune` and `recompute`.

It has no flag of its own. Each of those patches holds its options, its forecast for `rlpatch check`, and its status.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from rlpatch import seams
from rlpatch.batching import pipeline, state
from rlpatch.batching.accounting import History
from rlpatch.batching.interfaces import PassContext
from rlpatch.batching.objections import Objections
from rlpatch.batching.state import Batching
from rlpatch.core import Call, Cause, Decision, Incompatible, LivePatch, NotNeeded, Options, Outcome, Patch, Site, State
from rlpatch.core.messages import warn_once_for_job
from rlpatch.job import UNKNOWN_WORKERS, Job
from rlpatch.patches.batching import peak_statistics, single_sample

FOR_MEGATRON = NotNeeded("it is for Megatron, without dynamic context parallelism")
NO_BUDGET = "micro-batches have a fixed number of samples, and no token budget"
SHIFTS_METRICS = Incompatible("here the trainer's logged means depend on its micro-batches, and cannot be restored")


@contextlib.contextmanager
def model_pass(call: Call[PassContext, Batching]) -> Iterator[None]:
    """Make the pass's context known to the pipeline, and after training warn of any flag that could not act."""
    batching = call.state
    outer, batching.context = batching.context, call.facts
    batching.has_seen_pass = True
    try:
        with batching.memory.watching_pass():
            yield
    finally:
        batching.context = outer
    if not call.facts.training:
        return
    for guest in call.live.guests:
        outcome = guest.outcome()
        is_expected = guest.patch.name == "skip" and outcome.cause is not Cause.UNKNOWN_CODE  # as with a KL loss
        if outcome.state is State.UNSUPPORTED and not is_expected:
            warn_once_for_job(guest.patch.name, f"{guest.patch.name} is not used: {outcome.reason}")


def weights_change(call: Call[Any, Batching]) -> object:
    """Drop the log-probs that were kept for reuse, since they belong to the old weights."""
    call.state.old_log_probs.forget()
    call.state.memory.finish()  # the legacy FSDP workers take their optimizer step inside the pass
    return call.proceed()


ZERO_GRAD_BUFFER: Site[None] = Site(
    "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel.zero_grad_buffer"
)


def zero_gradients(call: Call[None, Batching]) -> None:
    """Note that this model chunk no longer holds the gradients of an earlier pass."""
    call.state.with_gradients.discard(id(call.args[0]))


def histories(live: LivePatch[Any]) -> dict[str, History]:
    """Return what the pipeline has done in this process, by kind of pass."""
    by_kind: dict[str, History] = live.host.state.histories if live.host else {}
    return by_kind


def blocker_in(live: LivePatch[Any], pick: Callable[[Objections], Incompatible | None]) -> Incompatible | None:
    """Return what kept a flag from acting in the latest training pass, or in a process without one, in any."""
    by_kind = histories(live)
    relevant = [by_kind[kind] for kind in ("train", "critic") if kind in by_kind] or by_kind.values()
    return next(filter(None, (pick(history.objections) for history in relevant)), None)


def idle(live: LivePatch[Any], applied: Outcome, why_not_needed: Decision) -> Outcome:
    """Return the status of a flag that has had nothing to do."""
    if live.host and live.host.state.has_seen_pass:
        return why_not_needed.outcome(applied.calls)
    return replace(applied, state=State.PENDING, reason="no batch has gone through a model in this process")


def budget_blocker(job: Job, flag: str, options: Options) -> Decision | None:
    """Return why `pack` or `autotune` will not act on a launch's training passes, if so."""
    is_forced = bool(options["force"])
    if not job.has_known_workers:
        return UNKNOWN_WORKERS
    if job.has_batch_pipeline:
        if not (job.has_token_budget or job.packs_rows):
            return NotNeeded(f"{NO_BUDGET}, and samples keep their padding", unless=f"{job.packing_key}=True")
        blocker = pipeline.repack_blocker(job.forecast(training=job.by_tokens or job.packs_rows), flag, is_forced)
        return blocker and replace(blocker, doubt=job.router_doubt)
    if not job.has_token_budget:
        return NotNeeded(NO_BUDGET, unless=job.sets_token_budget)
    return SHIFTS_METRICS.overridden_by(f"{flag}.force") if job.by_tokens and not is_forced else None


def presplit_context() -> PassContext | None:
    """Return the current pass if the pipeline cannot take it, so that only the trainer's own split can be changed."""
    context = state.current().context
    return context if context and context.adapter is None else None


def presplit_blocker(context: PassContext, flag: str, options: Options) -> Incompatible | None:
    """Return why such a pass must be split as the trainer splits it."""
    # Old log-probs from other micro-batches would round differently, and the PPO ratio would not be exactly 1.
    shifts_metrics = context.training or context.kind == "log_prob"
    blocker = context.objections.implied().repack or (SHIFTS_METRICS if shifts_metrics else None)
    return blocker.overridden_by(f"{flag}.force") if blocker and not options["force"] else None


EVEN_IF_OFF = {
    **seams.OPTIMIZER.to(weights_change),
    **seams.SWAP_WEIGHTS.to(weights_change),
    **single_sample.FIXES,
    **peak_statistics.WRAPS,
}
HOST = Patch(
    state.NAME,
    wraps=seams.MICRO_BATCHES.to(pipeline.forward_backward) | EVEN_IF_OFF,
    around=seams.BATCH_PASS.to(model_pass) | ZERO_GRAD_BUFFER.to(zero_gradients),
    state=Batching,
    is_collective=True,
    fallback=seams.MICRO_BATCHES.to(pipeline.run_as_stock) | EVEN_IF_OFF,
)
