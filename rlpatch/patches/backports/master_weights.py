"""Offload the precision-aware optimizer's master weights with the rest of its state.

Why: that optimizer keeps the master weights in Adam's state, of which the trainers move only the two moments. So up to
4 bytes of each parameter in a rank's shard stay on the device through the rollout. verl fixed this in 0.9 (PR 6635).
SkyRL's offload has the same gap.
Remove when: both trainers' oldest supported releases move `master_param`.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from rlpatch.core import Call, Site
from rlpatch.core.messages import warn_once
from rlpatch.patches.backports.state import Backports
from rlpatch.telemetry import device

if TYPE_CHECKING:
    from torch import Tensor

DONE = "offloaded the optimizer's master weights"
NO_ROOM = "backports leaves the optimizer's master weights on the device, since the host may have no room for them"
MASTER, MOMENT = "master_param", "exp_avg"
VERL, SKYRL = "verl.utils.megatron_utils", "skyrl.backends.skyrl_train.distributed.megatron.megatron_utils"
RANKS_PER_HOST = 8  # at most; they all offload at once
PINNED_ROUNDING = 2  # torch rounds each block of pinned memory up to a power of two


def offload_master_weights(offload: Call[None, Backports]) -> object:
    """After the trainer's own offload, move to the host the master weights that it has left behind."""
    result, state = offload.proceed(), offload.state
    if not (states := _parted_states(offload.argument("optimizers"))):
        return result
    if state.host_has_room is None:  # later offloads reuse the same pinned blocks
        ranks = min(sys.modules["torch.distributed"].get_world_size(), RANKS_PER_HOST)
        needed = PINNED_ROUNDING * ranks * sum(entry[MASTER].nbytes for entry in states)
        state.host_has_room = needed <= device.host_available()
    if not state.host_has_room:
        warn_once("backports host memory", NO_ROOM)
        return result
    state.done.add(DONE)
    _reunite(states)
    if cuda := device.cuda_in_use():
        cuda.synchronize()  # a checkpoint may read the copies next
        cuda.empty_cache()
    return result


def load_master_weights(load: Call[None, Backports]) -> object:
    """After the trainer's own load, bring back the master weights. This runs even once the patch has failed."""
    if DONE not in load.state.done:
        return load.proceed()
    with load.no_fallback():
        result = load.proceed()
        _reunite(_parted_states(load.argument("optimizers")))
    return result


def _parted_states(optimizers: Any) -> list[dict[str, Tensor]]:
    """Return the Adam state of each parameter whose master weights are not where its moments are."""
    adams = (getattr(part, "optimizer", None) for part in getattr(optimizers, "chained_optimizers", [optimizers]))
    # Megatron's CPU optimizer, which has `sub_optimizers`, places its own state.
    states = (
        entry
        for adam in adams
        if adam is not None and not hasattr(adam, "sub_optimizers")
        for entry in adam.state.values()
    )
    return [entry for entry in states if {MASTER, MOMENT} <= entry.keys() and are_apart(entry[MASTER], entry[MOMENT])]


def _reunite(states: list[dict[str, Tensor]]) -> None:
    for entry in states:
        entry[MASTER] = moved_beside(entry[MASTER], entry[MOMENT])


def are_apart(tensor: Tensor, other: Tensor) -> bool:
    """Return whether two tensors are on different devices. The rehearsal, whose device is the CPU, replaces this."""
    return bool(tensor.device != other.device)


def moved_beside(tensor: Tensor, other: Tensor) -> Tensor:
    """Return the tensor on the other's device. The rehearsal wraps this, so that it makes a copy there too."""
    return tensor.to(other.device, non_blocking=True)


def _site(module: str, function: str) -> Site[None]:
    return Site(f"{module}:{function}", takes="optimizers")


FALLBACK = {
    **_site(VERL, "load_megatron_optimizer").to(load_master_weights),
    **_site(SKYRL, "load_megatron_optimizer").to(load_master_weights),
}
WRAPS = {
    **_site(VERL, "offload_megatron_optimizer").to(offload_master_weights),
    **_site(SKYRL, "offload_megatron_optimizer").to(offload_master_weights),
    **FALLBACK,
}
