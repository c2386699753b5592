"""Save and put back all that a pass changes in a Megatron model, other than its gradients."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rlpatch.batching.saved_values import save_contents

if TYPE_CHECKING:
    from torch.nn import Module

Restore = Callable[[], None]
SMALL = 1 << 16  # elements. A larger buffer, such as a rotary table, is a cache and no state
# Where Megatron adds up the losses inside a model until the trainer logs them: module, then attributes.
LOSS_TRACKERS = (
    ("megatron.core.transformer.moe.moe_utils", "_MOE_LAYER_WISE_LOGGING_TRACKER"),
    ("megatron.core.transformer.moe.moe_logging", "_MOE_METRICS_TRACKER _metrics values"),
    ("megatron.core.transformer.multi_token_prediction", "MTPLossLoggingHelper tracker"),
    ("megatron.core.transformer.experimental_attention_variant.dsa", "DSAIndexerLossLoggingHelper tracker"),
)


def save_buffers(modules: Sequence[Module]) -> Restore:
    """Save the modules' small buffers, such as an expert bias, and return a function that restores them."""
    kept = [
        (module, name, value.clone())
        for module in modules
        for name, value in module._buffers.items()
        if value is not None and value.numel() <= SMALL
    ]

    def restore() -> None:
        for module, name, value in kept:
            if (now := module._buffers[name]).shape == value.shape and not now.is_inference():
                now.data.copy_(value)

    return restore


def save_everything(modules: Sequence[Module]) -> Restore:
    """Save the buffers, FP8 scales, logged losses and random generators. Return a function that restores them."""
    parts = [save_buffers(modules), *_save_fp8_scales(modules), *_save_loss_trackers(), _save_random_state()]

    def restore() -> None:
        for part in parts:
            part()
        clear_rotary_caches(modules)

    return restore


def clear_rotary_caches(modules: Sequence[Module]) -> None:
    """Free Megatron's cached rotary tables. It keeps one for each length, and we run lengths that stock does not."""
    for kind in {type(module) for module in modules}:
        if hasattr(kind.forward, "cache_clear"):
            kind.forward.cache_clear()


def _save_fp8_scales(modules: Sequence[Module]) -> Iterator[Callable[[], object]]:
    """Yield functions that restore delayed FP8 scales, which Transformer Engine keeps outside the buffers."""
    for module in modules:
        for _, saved in save_contents(vars(module).get("fp8_meta"), frozenset({"scale", "amax_history"})):
            if isinstance(saved.owner, sys.modules["torch"].Tensor):
                yield saved.restore


def _save_loss_trackers() -> Iterator[Callable[[], object]]:
    for module_name, path in LOSS_TRACKERS:
        if module := sys.modules.get(module_name):
            getattr(module, "get_moe_metrics_tracker", lambda: None)()  # it is made on first use
            root, *names = path.split()
            yield from (saved.restore for _, saved in save_contents(getattr(module, root, None), frozenset(names)))


def _save_random_state() -> Restore:
    import numpy
    import torch

    def copied(states: dict[str, Any]) -> dict[str, Any]:
        return {
            name: state.clone() if torch.is_tensor(state) else state.clone_state() for name, state in states.items()
        }

    tracker = sys.modules["megatron.core.tensor_parallel.random"].get_cuda_rng_tracker()
    python, arrays, tracked = random.getstate(), numpy.random.get_state(), copied(tracker.get_states())
    host, device = torch.get_rng_state(), torch.cuda.get_rng_state()

    def restore() -> None:
        random.setstate(python)
        numpy.random.set_state(arrays)
        torch.cuda.set_rng_state(device)
        torch.set_rng_state(host)
        tracker.set_states(copied(tracked))

    return restore
