"""The types of the option dicts that `rlpatch.apply` takes, for editors and type checkers.

Each patch declares its options, with their defaults and limits, in its own module. docs/usage.md explains them.
"""

from typing import Literal, TypedDict


class SkipOptions(TypedDict, total=False):
    """Which passes `skip` leaves out."""

    rows: bool
    old_log_probs: bool
    reference: bool
    sample: float


class PrefixOptions(TypedDict, total=False):
    """Whether `prefix` may reorder a batch to keep each prompt's samples together."""

    regroup: bool


class RecomputeOptions(TypedDict, total=False):
    """`recompute` has no options."""


class AutogradLeakOptions(TypedDict, total=False):
    """Whether `autograd_leak` also removes hooks that leaked anyway."""

    remove: bool


class BackportsOptions(TypedDict, total=False):
    """The options of `backports`, which has none."""


class OverlapOptions(TypedDict, total=False):
    """Which communication `overlap` runs alongside computation."""

    grad_reduce: bool
    param_gather: bool
    bucket_size: int
    pipeline: bool


class BalanceOptions(TypedDict, total=False):
    """How `balance` estimates a sample's cost, and whether it may change the results."""

    cost: Literal["attention", "tokens"]
    force: bool


class PackOptions(TypedDict, total=False):
    """Whether `pack` may change the results."""

    force: bool


class VerifyOptions(TypedDict, total=False):
    """How often `verify` compares a batch, and whether the job ends after that."""

    every: int
    stop: bool


class LogitsOptions(TypedDict, total=False):
    """Whether `logits` uses its Triton kernel."""

    kernel: bool


class GcOptions(TypedDict, total=False):
    """When `gc` runs Python's garbage collector."""

    every: int
    deep_every: int
    valve: float


class AllocatorOptions(TypedDict, total=False):
    """When `allocator` returns cached memory."""

    every: int
    fragmentation: float


class AutotuneOptions(TypedDict, total=False):
    """How far `autotune` may move the token budgets."""

    target: float
    grow: bool
    force: bool


class CheckpointOptions(TypedDict, total=False):
    """`checkpoint` has no options."""


class DraftsOptions(TypedDict, total=False):
    """How many tokens `drafts` has vLLM check in one step."""

    tokens: int


class TimingOptions(TypedDict, total=False):
    """How `timing` measures a step, and where it reports."""

    logger: bool
    device_events: bool
    wait_s: float
    short_step_s: float
    diagnose: bool
    hang_s: float
    hang_factor: float
    hang_pause_s: float
