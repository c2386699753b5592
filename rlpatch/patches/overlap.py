"""Overlap gradient reduction with backward where that is safe, and make overlap correct wherever it is on.

Why: with overlap_param_gather, Megatron gathers the updated weights during the next forward pass, so
whatever reads them before that gets each rank's stale copy. With overlap_grad_reduce and no
no_sync_func, SkyRL reduces too early when the number of micro-batches grows (SkyRL#2146).
Remove when: the trainers gather before they read, and SkyRL sets no_sync_func.
"""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from rlpatch.core import Call, LivePatch, Option, Outcome, Patch, Seam, State
from rlpatch.core.errors import UnsupportedError
from rlpatch.core.messages import warn_once, warn_once_for_job
from rlpatch.core.patch import Value
from rlpatch.core.seams import Replicas, Setup

READERS_OF_WEIGHTS = (Seam.WEIGHT_SYNC, Seam.CHECKPOINT, Seam.OFFLOAD, Seam.SWAP_WEIGHTS)


@dataclass
class Findings:
    why_off: str | None = None
    standing_down: str | None = None
    turned_on: str | None = None
    replicas: Replicas | None = None  # the model that was last trained
    stale: bool = False
    stage_weights: Callable[[], None] | None = None  # must come before they are gathered
    confirmed: bool = False
    differ: bool = False


def configure(call: Call) -> object:
    setup: Setup | None = call.facts
    found: Findings = call.live.state
    if setup is None:
        found.why_off = "it is for Megatron; FSDP overlaps by itself"
        return call.proceed()
    if setup.transformer.get("tp_comm_overlap"):
        raise UnsupportedError("tp_comm_overlap needs one fixed sequence length, and rollouts vary. Turn it off.")
    options = call.live.options
    chosen_by_user = setup.ddp.get("overlap_grad_reduce") or setup.ddp.get("overlap_param_gather")
    found.why_off = None if chosen_by_user else _why_not_wanted(setup, options)
    if found.why_off is None:
        found.standing_down = setup.obstacle or (None if chosen_by_user else _hazard(setup))
    if found.standing_down:
        warn_once_for_job("overlap", f"overlap_grad_reduce stays off: {found.standing_down}")
    elif found.why_off is None:
        wanted = {"overlap_grad_reduce": True, "overlap_param_gather": options["param_gather"]}
        if "num_buckets" not in setup.ddp:  # Megatron refuses both
            wanted["bucket_size"] = options["bucket_size"]
        for key, value in wanted.items():
            if value and key not in setup.ddp:
                setup.set_ddp(key, value)
        found.turned_on = "overlap_grad_reduce is on"
    if options["pipeline"] and setup.virtual_pipeline:
        setup.set_transformer("overlap_p2p_comm", True)
        setup.set_transformer("batch_p2p_comm", False)
    elif options["pipeline"]:
        warn_once("overlap pipeline", "overlap.pipeline does nothing without a virtual pipeline")
    return call.proceed()


def _why_not_wanted(setup: Setup, options: Mapping[str, Value]) -> str | None:
    if setup.dp == 1:
        return "there is one DP rank"
    return "it is turned off" if not options["grad_reduce"] or "overlap_grad_reduce" in setup.ddp else None


def _hazard(setup: Setup) -> str | None:
    if setup.not_dense_text or setup.has_adapters:
        return setup.not_dense_text or "an adapter or MTP head may get no gradient"
    if setup.transformer.get("defer_embedding_wgrad_compute"):
        return "with defer_embedding_wgrad_compute, the head's gradient would come after its reduction has begun"
    if setup.buckets_in_checkpoints:
        return (
            "it changes the gradient buckets, and this job's optimizer checkpoints could then be resumed only with "
            f"it on. To allow it, start a run with {setup.buckets_in_checkpoints}"
        )
    return None


def hook_up(call: Call) -> object:
    replicas: Replicas | None = call.facts
    with replicas.hiding_overlap() if replicas else contextlib.nullcontext():
        return call.proceed()


def _begin_schedule(call: Call) -> Replicas | None:
    """The model, if anything overlaps in it."""
    replicas: Replicas | None = call.facts.replicas()
    if replicas and call.live.state:
        call.live.state.replicas, call.live.state.stale = replicas, False  # a forward pass gathers
    return replicas if replicas and (replicas.overlaps_grad_reduce or replicas.overlaps_param_gather) else None


def before_schedule(call: Call) -> None:
    if replicas := _begin_schedule(call):
        if call.facts.training and replicas.overlaps_grad_reduce:
            replicas.reduce_only_after_last_micro_batch()
        call.vote()  # if the patch is off on any rank, all retreat here
        _let_gradients_add_up(call, replicas)


def _let_gradients_add_up(call: Call, replicas: Replicas) -> None:
    """Tinker's clients may make any number of passes before an optimizer step, and none is known to be the last."""
    if call.facts.training and replicas.has_begun_to_reduce:
        with call.bound():
            replicas.take_back_reduction()
        warn_once_for_job("overlap passes", "overlap_grad_reduce is now off: an optimizer step has several passes")


def retreat(call: Call) -> None:
    """Overlap without the repairs would be wrong, so it ends with them."""
    if replicas := _begin_schedule(call):
        _let_gradients_add_up(call, replicas)
        replicas.stop_overlapping()


def before_optimizer(call: Call) -> None:
    found: Findings | None = call.live.state
    if found and found.replicas and found.replicas.overlaps_param_gather and not found.stale:
        found.stale, found.stage_weights = True, call.facts  # of the outermost optimizer, which may chain others


def gather_if_stale(call: Call) -> Replicas | None:
    """Every rank comes through the same calls in the same order, even with the patch off, so the collectives match."""
    found: Findings | None = call.live.state
    if not (found and found.stale and found.replicas):
        return None
    with call.bound():
        found.stale = False
        if found.stage_weights:
            found.stage_weights()
        found.replicas.gather_parameters()
    return found.replicas


def gather_first(call: Call) -> None:
    found: Findings = call.live.state
    if (replicas := gather_if_stale(call)) and not found.confirmed:
        checksums = replicas.checksums()
        with call.commit():
            found.confirmed, found.differ = True, not replicas.agree(checksums)
        if found.differ:
            warn_once("overlap differ", "DP ranks hold different weights. Turn overlap_param_gather off.")


def _first(action: Callable[[Call], object]) -> Callable[[Call], object]:
    def then_proceed(call: Call) -> object:
        action(call)
        return call.proceed()

    return then_proceed


def start(live: LivePatch) -> None:
    live.state = Findings()


def describe(live: LivePatch, applied: Outcome) -> Outcome:
    found: Findings = live.state
    replicas = found.replicas
    connections = f"CUDA_DEVICE_MAX_CONNECTIONS is {os.environ.get('CUDA_DEVICE_MAX_CONNECTIONS', 'unset')}"
    if found.differ:
        return replace(applied, state=State.FAILED, reason="DP ranks hold different weights after gathering")
    if replicas and (replicas.overlaps_grad_reduce or replicas.overlaps_param_gather):
        parts = {
            "gradient reduction": replicas.overlaps_grad_reduce,
            "parameter gathering": replicas.overlaps_param_gather,
        }
        what = " and ".join(part for part, overlaps in parts.items() if overlaps)
        checked = "; DP ranks were confirmed to hold the same weights" if found.confirmed else ""
        return replace(applied, reason=f"overlapping {what}{checked}; {connections}")
    if found.standing_down:
        return replace(applied, state=State.UNSUPPORTED, reason=f"{found.standing_down}; {connections}")
    if found.turned_on and not replicas:
        return replace(applied, reason=found.turned_on)
    reason = "; ".join(
        filter(None, (f"overlap is off: {found.why_off}" if found.why_off else "overlap is off", connections))
    )
    return replace(applied, state=State.NOT_NEEDED if applied.calls else State.PENDING, reason=reason)


PATCH = Patch(
    "overlap",
    "Communication overlaps backward where that is safe, and is made correct wherever it is on",
    options={
        "grad_reduce": Option(True, "turn on overlap_grad_reduce where that is safe"),
        "param_gather": Option(False, "turn on overlap_param_gather with it"),
        "bucket_size": Option(0, "parameters in each gradient bucket; 0 leaves Megatron's own"),
        "pipeline": Option(False, "overlap pipeline transfers, if there is a virtual pipeline"),
    },
    wraps={Seam.CONFIGURE: configure, Seam.HOOK_UP: hook_up},
    around={
        Seam.SCHEDULE: before_schedule,
        Seam.OPTIMIZER: before_optimizer,
        **dict.fromkeys(READERS_OF_WEIGHTS, gather_first),
    },
    start=start,
    describe=describe,
    together=True,
    rescue={
        Seam.HOOK_UP: hook_up,
        Seam.SCHEDULE: _first(retreat),
        Seam.OPTIMIZER: _first(before_optimizer),
        **dict.fromkeys(READERS_OF_WEIGHTS, _first(gather_if_stale)),
    },
)
