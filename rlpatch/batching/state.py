"""Hold the pipeline's state in this process, and look up the flags that control it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from rlpatch.batching.accounting import History
from rlpatch.batching.budget.device_memory import DeviceMemory
from rlpatch.batching.budget.tuning import Tuning
from rlpatch.batching.interfaces import PassContext
from rlpatch.batching.old_log_probs import OldLogProbs
from rlpatch.batching.planner import Plan
from rlpatch.batching.probe import Measured
from rlpatch.core import LivePatch
from rlpatch.core.hook import running

NAME = "batching"


@dataclass
class Batching:
    """What the pipeline remembers from one pass to the next."""

    context: PassContext | None = None  # of the pass that is under way
    has_seen_pass: bool = False
    last_training: PassContext | None = None  # the policy's latest training pass
    measured: dict[Hashable, Measured] = field(default_factory=dict)  # by model, kind of pass and loss
    with_gradients: set[Hashable] = field(default_factory=set)  # models that an earlier pass has left gradients in
    old_log_probs: OldLogProbs = field(default_factory=OldLogProbs)
    histories: dict[str, History] = field(default_factory=dict)  # by kind of pass
    memory: DeviceMemory = field(default_factory=DeviceMemory)
    last_plan: Plan | None = None
    is_trial: bool = False  # `verify` is running a pass that does not count
    is_verified: bool = False  # it is running the real pass, which it will compare with those


def current() -> Batching:
    """Return the state in this process. The pipeline is there whenever one of its flags is on."""
    state: Batching = running[NAME].state
    return state


def active(flag: str) -> LivePatch[Any] | None:
    """Return the patch with this flag, if it is to act now."""
    live = running.get(flag)
    return live if live and live.why_off is None and not live.is_paused else None


def running_patch(flag: str) -> LivePatch[Any] | None:
    """Return the patch with this flag, for its options, even while it is paused."""
    return running.get(flag)


def running_tuner() -> Tuning:
    """Return `autotune`'s state."""
    tuning: Tuning = running["autotune"].state
    return tuning
