"""Keep collectives from leaving autograd hooks on parameters.

Why: torch adds a hook to a parameter each time a collective writes it under grad mode, and every
later backward runs them all. Weight exports do that once per parameter and step, so backward time
creeps up (pytorch/pytorch#191191, volcengine/verl#2504). The first such hook also displaces the
parameter's own.
Remove when: torch's fallback for operators without an autograd kernel stops adding hooks.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rlpatch import seams
from rlpatch.core import Call, LivePatch, Option, Outcome, Patch, Site, State
from rlpatch.core.messages import warn_once_for_job
from rlpatch.patches.autograd_leak import leaked_hooks

if TYPE_CHECKING:
    from torch import Tensor

LONGEST_AUDIT_GAP = 256  # training passes
KEEPS_HOOKS = "autograd_leak keeps gradient hooks that stock loses in its weight sync, so gradients differ from stock's"


def _collective(name: str, written: str, releases: str = "") -> Site[str]:
    """Return the site of a torch collective. Its facts are the parameter that holds what it writes in place."""
    return Site(f"torch.distributed.distributed_c10d:{name}", releases, takes=written, read=lambda _: written)


# Not isend or irecv: they leak nothing, and P2POp recognises them by identity.
COLLECTIVES = (
    _collective("broadcast", "tensor"),
    _collective("all_reduce", "tensor"),
    _collective("all_reduce_coalesced", "tensors"),
    _collective("reduce", "tensor"),
    _collective("scatter", "tensor"),
    _collective("gather", "gather_list"),
    _collective("all_gather", "tensor_list"),
    _collective("all_gather_into_tensor", "output_tensor"),
    _collective("all_gather_single", "output_tensor", ">=2.13"),
    _collective("reduce_scatter", "output"),
    _collective("reduce_scatter_tensor", "output"),
    _collective("reduce_scatter_single", "output", ">=2.13"),
    _collective("all_to_all", "output_tensor_list"),
    _collective("all_to_all_single", "output"),
)


@dataclass
class Tally:
    """The leaks that were prevented or removed in this process, and when to look for more."""

    prevented: int = 0
    removed: int = 0
    upstream_guard: str | None = None
    audit_gap: int = 1
    passes_until_audit: int = 0


def write_through_alias(collective: Call[str, Tally]) -> object:
    """Give the collective a detached alias of each parameter, which shares its memory but is hidden from autograd.

    Unlike `no_grad` around the export, this holds in generators, coroutines and threads.
    """
    guarded = _detach(collective, _is_parameter)
    collective.state.prevented += len(guarded)
    if any(map(_has_own_hooks, guarded)):
        warn_once_for_job("autograd_leak hooks", KEEPS_HOOKS)
    return collective.proceed()


def keep_own_hooks(collective: Call[str, Tally]) -> object:
    """Guard parameters that have hooks even with the patch off, since such a hook may run a collective."""
    with contextlib.suppress(Exception):
        _detach(collective, _has_own_hooks)
    return collective.proceed()


def _detach(collective: Call[str, Tally], chosen: Callable[[Tensor], bool]) -> list[Tensor]:
    """Replace the chosen tensors in the collective's output argument by aliases, and return those tensors."""
    if not sys.modules["torch"].is_grad_enabled():
        return []
    written = collective.argument(collective.facts)
    tensors = written if isinstance(written, list | tuple) else [written]
    if guarded := list(filter(chosen, tensors)):
        aliases = [tensor.detach() if chosen(tensor) else tensor for tensor in tensors]
        collective.replace(collective.facts, aliases if tensors is written else aliases[0])
    return guarded


def _has_own_hooks(tensor: Tensor) -> bool:
    return _is_parameter(tensor) and bool(tensor._backward_hooks)


def _is_parameter(tensor: Tensor) -> bool:
    # A hook on any other tensor dies with its graph, and differentiable collectives need theirs untouched.
    if not getattr(tensor, "requires_grad", False):
        return False
    return bool(tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf))


def audit(model_pass: Call[seams.Pass, Tally]) -> None:
    """Remove hooks that bypassed the guard, as by a direct ProcessGroup call. Look less often while none do."""
    tally = model_pass.state
    if not model_pass.live.options["remove"] or not model_pass.facts.training:
        return
    if tally.passes_until_audit == 0:
        modules = model_pass.facts.modules
        removed = leaked_hooks.remove(parameter for module in modules for parameter in module.parameters())
        tally.removed += removed
        tally.audit_gap = 1 if removed else min(2 * tally.audit_gap, LONGEST_AUDIT_GAP)
        tally.passes_until_audit = tally.audit_gap
    tally.passes_until_audit -= 1


def note_upstream_guard(load: Call[seams.Rank, Tally]) -> None:
    """Record what the trainer itself does about the leak, for the status."""
    load.state.upstream_guard = load.facts.leak_guard


def start(live: LivePatch[Tally]) -> None:
    """Remove the hooks that leaked before rlpatch was applied."""
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    if live.options["remove"] and is_initialized and is_initialized():
        live.state.removed = leaked_hooks.remove(leaked_hooks.live_parameters())


def describe(live: LivePatch[Tally], applied: Outcome) -> Outcome:
    """Report how many writes were guarded, and how many hooks removed."""
    tally = live.state
    if tally.upstream_guard and not tally.prevented and not tally.removed:
        reason = f"{tally.upstream_guard}; other collectives are guarded, and none has written a parameter"
        return replace(applied, state=State.NOT_NEEDED, reason=reason)
    return replace(applied, reason=f"guarded {tally.prevented} writes to parameters, removed {tally.removed} hooks")


PATCH = Patch(
    "autograd_leak",
    "Collectives on parameters leave no autograd hooks, so backward time stays flat",
    options={"remove": Option(True, "count and remove hooks that leaked anyway")},
    wraps=dict.fromkeys(COLLECTIVES, write_through_alias),
    around={**seams.PASS.to(audit), **seams.LOAD_MODEL.to(note_upstream_guard)},
    state=Tally,
    start=start,
    describe=describe,
    is_collective=True,
    fallback=dict.fromkeys(COLLECTIVES, keep_own_hooks),
)
