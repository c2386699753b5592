"""Leave out the passes that cannot change the gradient or the metrics.

Why: a group with equal rewards has no advantage, and such groups are often half of a batch. The old log-prob pass
computes what the first optimizer step is about to compute.
Remove when: the trainers do this without changing the loss's denominators (verl#5838).

The batch pipeline leaves out those samples' backward pass. This file is the driver's side: it leaves the first
optimizer step's samples out of the log-prob pass, and puts in their values once the update has computed them.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rlpatch import seams
from rlpatch.batching import state
from rlpatch.batching.examination import logits_ops
from rlpatch.batching.objections import unknown_code
from rlpatch.core import Act, Call, Decision, Incompatible, LivePatch, NotNeeded, Option, Options, Outcome, Patch
from rlpatch.core.hook import running, wrap_attribute
from rlpatch.core.messages import tell
from rlpatch.job import Job
from rlpatch.patches import batching, verify
from rlpatch.telemetry import savings

if TYPE_CHECKING:
    from torch import Tensor

NO_REFERENCE = "no_reference"  # a note in the config
BACKWARD = "the backward pass of samples without a gradient"
OLD_LOG_PROBS = "the first optimizer step's old log-prob pass"
BACKWARD_IS_KEPT = NotNeeded("skip.rows is off")
NOT_YET = NotNeeded("the first batch is measured first")


@dataclass(frozen=True)
class Awaited:
    """A batch whose placeholders have not been replaced yet."""

    batch: seams.Batch
    left_out: seams.LeftOut
    fraction: float  # of its tokens, that were left out


@dataclass
class Skipping:
    """What `skip` keeps in the driver and in a rank."""

    has_no_reference: bool = False
    # In the driver
    awaited: Awaited | None = None
    sent_blocker: Decision | None = None  # the reason to compute every old log-prob that the workers were last sent
    # In a rank
    drivers_decision: Decision | None = None


def decide(job: Job, options: Options) -> Decision:
    """Return which of a job's passes can be left out, or why none can."""
    if not job.has_batch_pipeline:
        return batching.FOR_MEGATRON
    backward = job.ask(_for_backward, options)
    parts = [part.reason for part in (backward, job.ask(_for_old_log_probs, options)) if isinstance(part, Act)]
    if options["reference"] and job.has_unread_reference:
        parts.append("the reference pass")
    return Act(_leaves_out(parts), doubt=job.router_doubt) if parts else backward


def _leaves_out(parts: list[str]) -> str:
    return f"it leaves out {', and '.join(parts)}"


def _for_backward(job: Job, options: Options) -> Decision:
    if not options["rows"]:
        return BACKWARD_IS_KEPT
    return job.forecast().drop_zero_advantage or Act(BACKWARD)


def _for_old_log_probs(job: Job, options: Options) -> Decision:
    return _in_driver(job, options) or job.forecast().reuse_forward or Act(OLD_LOG_PROBS)


def _in_driver(job: Job, options: Options) -> Decision | None:
    if not job.has_batch_pipeline:
        return batching.FOR_MEGATRON
    return job.old_log_probs_blocker if options["old_log_probs"] else NotNeeded("skip.old_log_probs is off")


# The driver


def configure(call: Call[seams.Setup | None, Skipping]) -> object:
    """Under `skip.reference`, turn off each KL term whose coefficient is zero."""
    setup = call.facts
    if setup and call.live.options["reference"] and setup.job.has_batch_pipeline and setup.job.has_unread_reference:
        setup.note(NO_REFERENCE)
        setup.drop_unread_reference()
        tell("skip: a KL term has a coefficient of zero, so it is turned off, and not measured (skip.reference)")
    return call.proceed()


def begin_batch(call: Call[seams.Driver, Skipping]) -> None:
    """Drop an unread reference pass, and wrap the worker group's own methods on an older verl."""
    if NO_REFERENCE in call.facts.notes:
        call.facts.drop_reference()
    for seam, site, owner in call.facts.attributes:
        wrap_attribute(call.live, seam, site, owner)


def leave_out_first_step(call: Call[seams.Batch | None, Skipping]) -> object:
    """Compute old log-probs without the first optimizer step's samples, if the driver and every worker allow it."""
    skipping, batch = call.state, call.facts
    if batch is None:
        return call.proceed()
    if skipping.awaited:  # an error came between the last call and its update
        skipping.awaited.left_out.abandon()
        skipping.awaited = None
    lengths, samples = batch.lengths, _first_step(batch)
    blocker = _drivers_blocker(call.live, batch) or (None if samples else NotNeeded("the batch is too small to divide"))
    if blocker:
        if blocker != skipping.sent_blocker:
            skipping.sent_blocker = blocker
            batch.ask_workers(functools.partial(_note_drivers_decision, blocker))
        return call.proceed()
    skipping.sent_blocker = None
    if any(batch.ask_workers(_ranks_blocker)):
        return call.proceed()
    with call.no_fallback():
        left_out = batch.leave_out(samples)
        skipping.awaited = Awaited(batch, left_out, sum(lengths[index] for index in samples) / sum(lengths))
        return call.answer(left_out.result)


def _drivers_blocker(live: LivePatch[Skipping], batch: seams.Batch) -> Decision | None:
    """Return why the driver needs every old log-prob before the update, if it does."""
    if blocker := _in_driver(batch.job, live.options):
        return blocker
    if unusable := live.unusable_sites():
        return unknown_code(f"it cannot patch {unusable}")
    if reader := batch.unknown_reader():
        return unknown_code(f"old log-probs are all computed, since {reader} may read them before the update")
    return None


def _first_step(batch: seams.Batch) -> list[int]:
    """Return the first optimizer step's samples, less any that the others need to fill their micro-batches."""
    first, *_ = batch.optimizer_steps() or [[]]
    others = len(batch.lengths) - len(first)
    return sorted(first)[-others % batch.unit :]


def complete_batch(call: Call[bool, Skipping]) -> object:
    """Run the update, then replace the placeholders with the log-probs that it computed.

    This must happen even if the patch has failed since it left those samples out.
    """
    if not (call.facts and (awaited := call.state.awaited)):
        return call.proceed()
    call.state.awaited = None
    with call.no_fallback():
        try:
            result = call.proceed()
            answers = awaited.batch.ask_workers(_take_log_probs)
            by_sample = {index: values for answer in answers for index, values in answer.items()}
            awaited.left_out.complete(by_sample, {savings.OLD_LOG_PROBS: awaited.fraction})
        finally:
            awaited.left_out.abandon()
    return result


# A rank


def _note_drivers_decision(decision: Decision, _worker: object = None) -> None:
    if live := running.get("skip"):
        live.state.drivers_decision = decision


def _ranks_blocker(_worker: object = None) -> Decision | None:
    """Return why this process cannot take placeholders in the coming update. Otherwise it is then ready for them."""
    live = running.get("skip")
    if live is None or live.host is None or live.host.why_off or live.host.unusable_sites():
        return unknown_code("it is not in place in the workers")
    live.state.drivers_decision = Act(OLD_LOG_PROBS)
    if blocker := _reuse_blocker(live):
        return blocker
    pipeline = state.current()
    if "log_prob" in pipeline.histories or pipeline.last_training or not pipeline.histories:  # it holds the policy
        if pipeline.last_training is None or verify.is_due(pipeline.last_training):
            return NOT_YET
        pipeline.old_log_probs.expect_placeholders()
    return None


def _reuse_blocker(live: LivePatch[Skipping]) -> Incompatible | None:
    context = live.host and live.host.state.last_training
    if context and not (context.adapter.computes_entropy or logits_ops()):
        return Incompatible("old log-probs are all computed, since without `logits` their entropy would raise the peak")
    return next(filter(None, (history.objections.reuse_forward for history in batching.histories(live).values())), None)


def _take_log_probs(_worker: object = None) -> Mapping[int, Mapping[str, Tensor]]:
    """Return the log-probs and entropy that this rank's update computed for placeholders, by sample."""
    return state.current().old_log_probs.hand_over()


def load_model(call: Call[seams.Rank, Skipping]) -> None:
    """Note whether the driver turned the reference pass off, for this rank's status."""
    call.state.has_no_reference |= NO_REFERENCE in call.facts.notes


def describe(live: LivePatch[Skipping], applied: Outcome) -> Outcome:
    """Report what was left out and what could not be, including what the driver decided."""
    if (training := batching.histories(live).get("train")) is None:
        return batching.idle(live, applied, NotNeeded("this process trains no policy on Megatron"))
    backward: Decision = BACKWARD_IS_KEPT
    if live.options["rows"]:
        acts = Act(f"{BACKWARD} ({training.dropped / max(training.samples, 1):.1%} of all)")
        backward = training.objections.drop_zero_advantage or acts
    old = live.state.drivers_decision
    if isinstance(old, Act):
        old = _reuse_blocker(live) or old
    parts = [part.reason for part in (backward, old) if isinstance(part, Act)]
    if training.masked and not isinstance(backward, Act):  # these have no gradient even under a KL loss
        parts.append(f"the backward pass of fully masked samples ({training.masked / training.samples:.1%} of all)")
    if live.state.has_no_reference:
        parts.append("the reference pass")
    reasons = list(dict.fromkeys(part.reason for part in (backward, old) if isinstance(part, Incompatible)))
    if parts:
        return replace(applied, reason="; ".join([_leaves_out(parts), *reasons]))
    return replace(backward.outcome(applied.calls), reason="; ".join(reasons) or backward.reason)


PATCH = Patch(
    "skip",
    "Passes that cannot change the gradient or the metrics are not computed",
    options={
        "rows": Option(True, "give no backward pass to samples whose advantages are all zero"),
        "old_log_probs": Option(True, "take the first optimizer step's old log-probs from its own forward pass"),
        "reference": Option(False, "turn off a KL term whose coefficient is zero, and so its metric"),
        "sample": Option(1.0, "the share of samples without a backward pass that still get a forward pass", maximum=1),
    },
    wraps={
        **seams.CONFIGURE.to(configure),
        **seams.OLD_LOG_PROBS.to(leave_out_first_step),
        **seams.UPDATE_POLICY.to(complete_batch),
    },
    around=seams.BEGIN_BATCH.to(begin_batch) | seams.LOAD_MODEL.to(load_model),
    decide=decide,
    state=Skipping,
    describe=describe,
    is_collective=True,
    fallback=seams.UPDATE_POLICY.to(complete_batch),
    host=batching.HOST,
)
