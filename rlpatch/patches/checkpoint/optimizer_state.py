"""After a load, make the model and every copy that Megatron's optimizers keep agree with the checkpoint.

A weight can exist three times: in the model, as an fp32 master, and inside the CPU optimizer (`HybridDeviceOptimizer`,
called hybrid here). Each rank repairs its own shards, so nothing here is a collective.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from rlpatch.core.bindings import swapped

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
    from torch import Tensor

HYBRID = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer"
DISTRIBUTED = "megatron.core.optimizer.distrib_optimizer"
MASTER = "master_param"


def loading_fp32_weights() -> AbstractContextManager[None]:
    """Return a context in which the CPU optimizer can load weights that are already fp32.

    Before megatron-core 0.21 that raises a `KeyError`, since it looks for an fp32 copy of each.
    """
    if HYBRID not in sys.modules:
        return contextlib.nullcontext()
    return swapped(sys.modules[HYBRID].HybridDeviceOptimizer, "_update_fp32_params_by_new_state", _take_loaded_masters)


def loading_reshardable_state() -> AbstractContextManager[None]:
    """Return a context in which a CPU optimizer that is not precision-aware can load a fully reshardable checkpoint.

    Before megatron-core 0.21 that raises a `KeyError`, since the format has no step count and only one master.
    """
    if HYBRID not in sys.modules or DISTRIBUTED not in sys.modules:
        return contextlib.nullcontext()
    owner = sys.modules[DISTRIBUTED].DistributedOptimizer
    set_state = owner._set_main_param_and_optimizer_states

    def set_whole_state(part: Any, weight: Tensor, loaded: dict[str, Tensor]) -> None:
        if _is_hybrid(part.optimizer) and not part.config.use_precision_aware_optimizer:
            loaded = part._get_main_param_and_optimizer_states(weight) | {MASTER: loaded["param"]} | loaded
        set_state(part, weight, loaded)

    return swapped(owner, "_set_main_param_and_optimizer_states", set_whole_state)


def restore(optimizer: MegatronOptimizer, *, has_loaded_state: bool) -> list[str]:
    """Repair the optimizer and the model, and return in words what was stale."""
    stale = []
    with sys.modules["torch"].no_grad():
        for part in _parts(optimizer):
            if not has_loaded_state:
                before = _checksums(_masters(part))
                _copy_model_to_masters(part)
                if _checksums(_masters(part)) != before:
                    stale.append("the optimizer's master weights")
            elif _is_hybrid(part.optimizer):
                stale += _restore_hybrid(part)
    return list(dict.fromkeys(stale))


def _parts(optimizer: MegatronOptimizer) -> Iterator[Any]:
    """Yield the optimizers that hold weights. Megatron-FSDP's model is itself made from its masters."""
    is_fsdp = getattr(vars(optimizer).get("ddp_config"), "use_megatron_fsdp", False)
    if hasattr(optimizer, "chained_optimizers"):
        for chained in optimizer.chained_optimizers:
            yield from _parts(chained)
    elif not (is_fsdp or getattr(optimizer, "is_stub_optimizer", False)):
        yield optimizer


def _is_hybrid(inner: object) -> bool:
    return HYBRID in sys.modules and isinstance(inner, sys.modules[HYBRID].HybridDeviceOptimizer)


def _weights(inner: Any) -> list[Tensor]:
    """Return what a torch optimizer updates: the model's own shards if it is precision-aware, or else fp32 masters."""
    return [weight for group in inner.param_groups for weight in group["params"]]


def _masters(part: Any) -> list[Tensor]:
    inner = part.optimizer
    if _is_hybrid(inner):
        return list(inner.param_to_inner_param.values())
    return [inner.state.get(weight, {}).get(MASTER, weight) for weight in _weights(inner)]


def _checksums(tensors: Iterable[Tensor]) -> list[float]:
    return [float(tensor.sum(dtype=sys.modules["torch"].float32)) for tensor in tensors]


def _copy_model_to_masters(part: Any) -> None:
    inner, torch = part.optimizer, sys.modules["torch"]
    if any(master.numel() and not master.untyped_storage().nbytes() for master in _masters(part)):
        raise RuntimeError("the master weights are not in memory, so they keep the values from before the load")
    if _is_hybrid(inner):
        with swapped(part, "optimizer", None):  # or Megatron would leave out its own masters
            part._copy_model_params_to_main_params()
        for weight, copy in inner.param_to_inner_param.items():
            copy.copy_(weight)
        return
    part.reload_model_params()
    # Transformer Engine's precision-aware Adam makes its masters at its first step, and after that Megatron skips them.
    for weight in _weights(inner):
        if (master := inner.state.get(weight, {}).get(MASTER)) is not None:
            holds_low_bits = master.dtype is torch.int16
            inner.set_scaled_state(weight, MASTER, torch.zeros_like(master) if holds_low_bits else weight.float())


def _take_loaded_masters(hybrid: HybridDeviceOptimizer) -> None:
    for weight, copy in hybrid.param_to_inner_param.items():
        if (master := hybrid.state.get(weight, {}).get(MASTER)) is not None:
            copy.data.copy_(master)


def _restore_hybrid(part: Any) -> list[str]:
    """Undo the step on random gradients with which Megatron makes room for the state, after the weights have loaded."""
    hybrid, stale = part.optimizer, []
    before = _checksums(weight.to(part.config.params_dtype) for weight in (*_weights(hybrid), *_masters(part)))
    with loading_fp32_weights():
        hybrid._sync_hdo_state_to_sub_optimizers()
    for weight, copy in hybrid.param_to_inner_param.items():
        if part.config.use_precision_aware_optimizer:
            weight.copy_(copy)
        else:  # Megatron loaded its own master, and the step reached no further than that
            copy.copy_(weight)
    if _checksums(weight.to(part.config.params_dtype) for weight in (*_weights(hybrid), *_masters(part))) != before:
        stale.append("the loaded weights")
    if _restore_step_count(hybrid):
        stale.append("Adam's step count")
    return stale


def _restore_step_count(hybrid: HybridDeviceOptimizer) -> bool:
    """Give each sub-optimizer the count that was saved in the groups, and return whether one had another."""
    saved = next((group["step"] for group in hybrid.param_groups if group.get("step") is not None), None)
    if saved is None:
        return False
    counts = [state["step"] for inner in hybrid.cpu_optimizers for state in inner.state.values() if "step" in state]
    was_stale = any(count != saved for count in counts)
    for count in counts:
        count.fill_(saved)
    hybrid._sync_hdo_param_groups_to_sub_optimizers()
    for group in hybrid.param_groups:
        group.pop("step", None)  # every step would hand it to the GPU's Adam again, whose count would stand still
    return was_stale
