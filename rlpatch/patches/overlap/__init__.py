"""Overlap gradient reduction with backward where that is safe, and make overlap correct wherever it is on.

Why: with overlap_param_gather, Megatron gathers the updated weights during the next forward pass, so
whatever reads them before that gets each rank's stale copy. With overlap_grad_reduce and no
no_sync_func, SkyRL reduces too early when the number of micro-batches grows (SkyRL#2146).
Remove when: the trainers gather before they read, and SkyRL sets no_sync_func.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rlpatch import seams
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
    Site,
    State,
)
from rlpatch.core.bindings import swapped
from rlpatch.core.errors import UnsupportedError
from rlpatch.core.messages import warn_once, warn_once_for_job
from rlpatch.core.votes import AnyRank
from rlpatch.job import Job
from rlpatch.patches.overlap import checkpoints
from rlpatch.seams import Replicas, Setup

READERS_OF_WEIGHTS = (seams.WEIGHT_SYNC, seams.CHECKPOINT, seams.OFFLOAD, seams.SWAP_WEIGHTS)
MADE_BUCKETS = "overlap"  # a note to the workers: rlpatch has turned overlap_grad_reduce on, and not the user
LATE_GRADIENTS = Incompatible("the model delays weight gradients until after their buckets would be reduced")


@dataclass
class Overlapping:
    """What `overlap` decided in the driver, and knows of the model in a rank."""

    decision: Decision | None = None  # in the driver
    replicas: Replicas | None = None  # the model that was last trained
    stale: bool = False  # the optimizer has stepped, and the weights have not been gathered since
    stage_weights: Callable[[], None] | None = None  # must come before they are gathered
    confirmed: bool = False  # the DP ranks have compared checksums
    differ: bool = False


def decide(job: Job, options: Options) -> Decision:
    """Return whether to turn overlap on for a job, or to correct the overlap that it has."""
    if not job.megatron:
        return NotNeeded("it is for Megatron; FSDP overlaps by itself")
    if job.shards_weights:
        return NotNeeded("it is for Megatron's DDP, and this job has Megatron-FSDP")
    given, obstacle = job.overlap, job.why_overlap_cannot_be_set
    if given.grad_reduce or given.param_gather:
        return Act("it makes the overlap that you turned on correct")
    if job.replicas == 1:
        return NotNeeded("there is one DP rank")
    if given.grad_reduce is False or not options["grad_reduce"]:
        return NotNeeded("it is turned off")
    return obstacle or _hazard(job) or Act("it turns overlap_grad_reduce on")


def sets_grad_reduce(job: Job, options: Options) -> bool:
    """Return whether rlpatch, and not the user, will turn `overlap_grad_reduce` on."""
    is_open = job.overlap.grad_reduce is None and not job.why_overlap_cannot_be_set
    return is_open and isinstance(job.ask(decide, options), Act)


def _hazard(job: Job) -> Incompatible | None:
    """Return the setting under which an overlapped reduction would be wrong, if there is one."""
    if setting := job.overlap.late_gradients:
        return Incompatible(f"with {setting}, a weight's gradient would come after its bucket was reduced")
    if job.size(f"{job.ddp_key}.num_distributed_optimizer_instances", 1) > 1:
        return Incompatible(
            "with several optimizer instances, the ranks could reduce their buckets in different orders"
        )
    return None


def _for_unknown_code(job: Job, unusable: str) -> Incompatible | None:
    """Return why overlap must stay off if these functions cannot be wrapped."""
    if not (unusable and sets_grad_reduce(job, {"grad_reduce": True}) and (setting := job.frees_checkpoints)):
        return None
    reason = f"optimizer checkpoints would follow its buckets, since it cannot patch {unusable}. {setting} allows it"
    cost = "but then one rank gathers all the optimizer's state at each save, which can exhaust its host's memory"
    return Incompatible(f"{reason}, {cost}", cause=Cause.UNKNOWN_CODE)


def configure(call: Call[Setup | None, Overlapping]) -> object:
    """Turn overlap on in the job's config where that is safe, and stop a job that sets `tp_comm_overlap`."""
    if (setup := call.facts) is None or MADE_BUCKETS in setup.notes:
        return call.proceed()
    job, options = setup.job, call.live.options
    if job.megatron and job.overlap.tensor_parallel:
        raise UnsupportedError("tp_comm_overlap needs one fixed sequence length, and rollouts vary. Turn it off.")
    decision = job.ask(decide, options)
    if isinstance(decision, Act):
        decision = _for_unknown_code(job, call.live.unusable_sites()) or decision
    call.state.decision = decision
    if isinstance(decision, Incompatible):
        warn_once_for_job("overlap", f"overlap_grad_reduce stays off: {decision.reason}")
    elif isinstance(decision, Act) and not job.why_overlap_cannot_be_set:
        if job.overlap.grad_reduce is None:
            setup.note(MADE_BUCKETS)
        setup.overlap_gradients(bool(options["param_gather"]), int(options["bucket_size"]))
    if options["pipeline"] and setup.overlap_pipeline:
        setup.overlap_pipeline()
    elif options["pipeline"]:
        warn_once("overlap pipeline", "overlap.pipeline does nothing without a virtual pipeline")
    return call.proceed()


def load_model(call: Call[seams.Rank, Overlapping]) -> object:
    """Mark the loaded model's buckets as rlpatch's, if the driver turned overlap on."""
    result = call.proceed()
    with call.no_fallback():
        if MADE_BUCKETS in call.facts.notes and (replicas := call.facts.replicas()):
            replicas.adopt_buckets()
    return result


REGISTER_HOOKS: Site[None] = Site("verl.utils.megatron_utils:register_megatron_training_hooks", ">=0.6.1", "model")


def register_training_hooks(call: Call[None, Overlapping]) -> object:
    """Hide `overlap_grad_reduce` from verl while it sets up a virtual pipeline whose chunks share one config.

    verl would set `no_sync_func` once for each chunk, and assert each time that it was unset.
    """
    model = call.argument("model")
    is_chunked = isinstance(model, list | tuple) and type(model[0]).__name__ == "DistributedDataParallel"
    with contextlib.ExitStack() as stack:
        if is_chunked and len({id(chunk.config) for chunk in model}) < len(model):
            for chunk in model:
                stack.enter_context(swapped(chunk.ddp_config, "overlap_grad_reduce", value=False))
        return call.proceed()


def _begin_schedule(call: Call[seams.Schedule, Overlapping]) -> Replicas | None:
    """Remember the model that is about to run, and return it if anything overlaps in it."""
    replicas = call.facts.replicas()
    if replicas:
        call.state.replicas, call.state.stale = replicas, False  # a forward pass gathers
    return replicas if replicas and (replicas.overlaps_grad_reduce or replicas.overlaps_param_gather) else None


def before_schedule(call: Call[seams.Schedule, Overlapping]) -> None:
    """Make this pass's reduction correct, or turn overlap off on all ranks if it cannot be."""
    if replicas := _begin_schedule(call):
        if call.facts.training and replicas.overlaps_grad_reduce:
            replicas.reduce_only_after_last_micro_batch()
        # If the patch is off on any rank, all turn overlap off here.
        # A frozen stage learns of a reduction only from the others.
        agreed = call.agree(
            has_begun=AnyRank(replicas.has_begun_to_reduce), is_late=AnyRank(replicas.has_late_gradients)
        )
        with call.no_fallback():
            if agreed["is_late"]:
                replicas.stop_overlapping()
                call.state.decision = LATE_GRADIENTS
                warn_once_for_job("overlap late", f"overlap is now off: {LATE_GRADIENTS.reason}")
            if replicas.overlaps_grad_reduce:
                replicas.reduce_in_order()
        _let_gradients_add_up(call, replicas, has_begun=agreed["has_begun"])


def _let_gradients_add_up(call: Call[seams.Schedule, Overlapping], replicas: Replicas, *, has_begun: bool) -> None:
    """Undo a reduction that began too early.

    Tinker's clients may make any number of passes before an optimizer step, and none is known to be the last.
    """
    if call.facts.training and has_begun:
        with call.no_fallback():
            replicas.take_back_reduction()
        warn_once_for_job("overlap passes", "overlap_grad_reduce is now off: an optimizer step has several passes")


def turn_overlap_off(call: Call[seams.Schedule, Overlapping]) -> None:
    """End overlap once the patch is off, since it would be wrong without the repairs."""
    if replicas := _begin_schedule(call):
        _let_gradients_add_up(call, replicas, has_begun=replicas.has_begun_to_reduce)
        replicas.stop_overlapping()


def before_optimizer(call: Call[Callable[[], None] | None, Overlapping]) -> None:
    """Note that the step leaves each rank with stale weights until they are gathered."""
    state = call.state
    if state.replicas and state.replicas.overlaps_param_gather and not state.stale:
        state.stale, state.stage_weights = True, call.facts  # of the outermost optimizer, which may chain others


def gather_if_stale(call: Call[None, Overlapping]) -> Replicas | None:
    """Gather stale weights, and return the model if it had any.

    Every rank comes through the same calls in the same order, even with the patch off, so the collectives match.
    """
    state = call.state
    if not (state.stale and state.replicas):
        return None
    with call.no_fallback():
        state.stale = False
        if state.stage_weights:
            state.stage_weights()
        state.replicas.gather_parameters()
    return state.replicas


def gather_first(call: Call[None, Overlapping]) -> None:
    """Gather stale weights before they are read. The first time, check that the DP ranks then hold the same."""
    state = call.state
    if (replicas := gather_if_stale(call)) and not state.confirmed:
        checksums = replicas.checksums()
        with call.commit():
            state.confirmed, state.differ = True, not replicas.agree(checksums)
        if state.differ:
            warn_once("overlap differ", "DP ranks hold different weights. Turn overlap_param_gather off.")


def _before_call(action: Callable[[Call[Any, Overlapping]], object]) -> Callable[[Call[Any, Overlapping]], object]:
    """Return a handler that runs `action` and then upstream's function."""

    def then_proceed(call: Call[Any, Overlapping]) -> object:
        action(call)
        return call.proceed()

    return then_proceed


def describe(live: LivePatch[Overlapping], applied: Outcome) -> Outcome:
    """Report what overlaps, or why nothing does."""
    state = live.state
    replicas = state.replicas
    connections = f"CUDA_DEVICE_MAX_CONNECTIONS is {os.environ.get('CUDA_DEVICE_MAX_CONNECTIONS', 'unset')}"
    if state.differ:
        return replace(applied, state=State.FAILED, reason="DP ranks hold different weights after gathering")
    if replicas and (replicas.overlaps_grad_reduce or replicas.overlaps_param_gather):
        parts = {
            "gradient reduction": replicas.overlaps_grad_reduce,
            "parameter gathering": replicas.overlaps_param_gather,
        }
        what = " and ".join(part for part, overlaps in parts.items() if overlaps)
        checked = "; DP ranks were confirmed to hold the same weights" if state.confirmed else ""
        return replace(applied, reason=f"overlapping {what}{checked}; {connections}")
    if (decision := state.decision) and not (isinstance(decision, Act) and replicas):
        return replace(decision.outcome(applied.calls), reason=f"{decision.reason}; {connections}")
    idle = State.NOT_NEEDED if applied.calls else State.PENDING
    return replace(applied, state=idle, reason=f"overlap is off; {connections}")


EVEN_IF_OFF = seams.LOAD_MODEL.to(load_model) | REGISTER_HOOKS.to(register_training_hooks) | checkpoints.FIXES

PATCH = Patch(
    "overlap",
    "Communication overlaps backward where that is safe, and is made correct wherever it is on",
    options={
        "grad_reduce": Option(True, "turn on overlap_grad_reduce where that is safe"),
        "param_gather": Option(False, "turn on overlap_param_gather with it"),
        "bucket_size": Option(0, "parameters in each gradient bucket; 0 leaves Megatron's own"),
        "pipeline": Option(False, "overlap pipeline transfers, if there is a virtual pipeline"),
    },
    wraps=seams.CONFIGURE.to(configure) | EVEN_IF_OFF,
    around={
        **seams.WHOLE_SCHEDULE.to(before_schedule),
        **seams.OPTIMIZER.to(before_optimizer),
        **dict.fromkeys(READERS_OF_WEIGHTS, gather_first),
    },
    decide=decide,
    state=Overlapping,
    describe=describe,
    is_collective=True,
    fallback={
        **EVEN_IF_OFF,
        **seams.WHOLE_SCHEDULE.to(_before_call(turn_overlap_off)),
        **seams.OPTIMIZER.to(_before_call(before_optimizer)),
        **dict.fromkeys(READERS_OF_WEIGHTS, _before_call(gather_if_stale)),
    },
)
