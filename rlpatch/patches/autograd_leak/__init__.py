"""Keep collectives from leaving autograd hooks on parameters.

Why: torch adds a hook to a parameter each time a collective writes it under grad mode, and every
later backward runs them all. Weight exports do that once per parameter and step, so backward time
creeps up (pytorch/pytorch#191191, volcengine/verl#2504). The first such hook also displaces the
parameter's own.
Remove when: torch's fallback for operators without an autograd kernel stops adding hooks.
"""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rlpatch import seams
from rlpatch.core import Call, LivePatch, Option, Outcome, Patch, State
from rlpatch.core.messages import warn_once_for_job
from rlpatch.patches.autograd_leak import leaked_hooks

LONGEST_AUDIT_GAP = 256  # training passes
KEEPS_HOOKS = "autograd_leak keeps gradient hooks that stock loses in its weight sync, so gradients differ from stock's"


@dataclass
class Tally:
    prevented: int = 0
    removed: int = 0
    upstream_guard: str | None = None
    audit_gap: int = 1
    passes_until_audit: int = 0


def write_through_alias(collective: Call[str, Tally]) -> object:
    """A detached alias shares the memory, so the result is the same, but autograd never sees it.

    Unlike `no_grad` around the export, this holds in generators, coroutines and threads.
    """
    guarded = _detach(collective, _is_parameter)
    collective.state.prevented += len(guarded)
    if any(map(_has_own_hooks, guarded)):
        warn_once_for_job("autograd_leak hooks", KEEPS_HOOKS)
    return collective.proceed()


def keep_own_hooks(collective: Call[str, Tally]) -> object:
    """A parameter's hook may make a collective, so no rank may lose it alone."""
    with contextlib.suppress(Exception):
        _detach(collective, _has_own_hooks)
    return collective.proceed()


def _detach(collective: Call[str, Tally], chosen: Callable[[Any], bool]) -> list[Any]:
    if not sys.modules["torch"].is_grad_enabled():
        return []
    written = collective.argument(collective.facts)
    tensors = written if isinstance(written, list | tuple) else [written]
    if guarded := list(filter(chosen, tensors)):
        aliases = [tensor.detach() if chosen(tensor) else tensor for tensor in tensors]
        collective.replace(collective.facts, aliases if tensors is written else aliases[0])
    return guarded


def _has_own_hooks(tensor: Any) -> bool:
    return _is_parameter(tensor) and bool(tensor._backward_hooks)


def _is_parameter(tensor: Any) -> bool:
    # A hook on any other tensor dies with its graph, and differentiable collectives need theirs untouched.
    if not getattr(tensor, "requires_grad", False):
        return False
    return bool(tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf))


def audit(model_pass: Call[seams.Pass, Tally]) -> None:
    """Catch what went round the guard, such as a direct ProcessGroup call. Rarer while nothing does."""
    tally = model_pass.state
    if not model_pass.live.options["remove"] or not model_pass.facts.training:
        return
    if tally.passes_until_audit == 0:
        removed = leaked_hooks.remove(p for module in model_pass.facts.modules for p in module.parameters())
        tally.removed += removed
        tally.audit_gap = 1 if removed else min(2 * tally.audit_gap, LONGEST_AUDIT_GAP)
        tally.passes_until_audit = tally.audit_gap
    tally.passes_until_audit -= 1


def note_upstream_guard(load: Call[seams.Rank, Tally]) -> None:
    load.state.upstream_guard = load.facts.leak_guard


def start(live: LivePatch[Tally]) -> None:
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    if live.options["remove"] and is_initialized and is_initialized():
        live.state.removed = leaked_hooks.remove(leaked_hooks.live_parameters())


def describe(live: LivePatch[Tally], applied: Outcome) -> Outcome:
    tally = live.state
    if tally.upstream_guard and not tally.prevented and not tally.removed:
        reason = f"{tally.upstream_guard}; other collectives are guarded, and none has written a parameter"
        return replace(applied, state=State.NOT_NEEDED, reason=reason)
    return replace(applied, reason=f"guarded {tally.prevented} writes to parameters, removed {tally.removed} hooks")


PATCH = Patch(
    "autograd_leak",
    "Collectives on parameters leave no autograd hooks, so backward time stays flat",
    options={"remove": Option(True, "count and remove hooks that leaked anyway")},
    wraps=seams.COLLECTIVE.to(write_through_alias),
    around={**seams.PASS.to(audit), **seams.LOAD_MODEL.to(note_upstream_guard)},
    state=Tally,
    start=start,
    describe=describe,
    together=True,
    rescue=seams.COLLECTIVE.to(keep_own_hooks),
)
