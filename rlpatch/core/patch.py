"""How a patch is declared, and what a process keeps of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Generic

from rlpatch.core.call import Call, StateT
from rlpatch.core.decision import Decision
from rlpatch.core.outcome import TROUBLE, Cause, Outcome, State, most_telling
from rlpatch.core.sites import HookPoint, Seam
from rlpatch.core.votes import Votes

Value = bool | int | float | str
Options = Mapping[str, Value]


@dataclass(frozen=True)
class Option:
    """A setting of a patch, which the user gives as `PATCH.NAME`."""

    default: Value  # its type is the option's type
    help: str
    minimum: float = 0
    choices: tuple[str, ...] = ()
    maximum: float = math.inf


@dataclass(frozen=True)
class Patch(Generic[StateT]):
    """A fix: the functions that it wraps, its handlers for them, and its options.

    Handlers are listed by `Site` or by `Seam`, in two tables. One in `wraps` calls `Call.proceed()` itself, and suits
    plain functions only. One in `around` returns a context manager for the call, or None. It suits coroutines too, and
    finds their result in `Call.result` as it exits. If a handler raises, it is turned off at that function, and
    upstream's code runs instead.

    A patch that changes a collective, or a plan that ranks share, sets `is_collective`, and decides by `Call.agree` and
    `Call.commit`. An error anywhere in it turns all of it off in that process, and in the others at their next vote.
    """

    name: str
    summary: str = ""
    options: Mapping[str, Option] = field(default_factory=dict)
    decide: Callable[[Any, Options], Decision] | None = None  # a pure function of a `Job`; None acts on every job
    state: Callable[[], StateT] | None = None  # makes what it keeps in each process
    wraps: Mapping[HookPoint, Callable[[Call[Any, StateT]], object]] = field(default_factory=dict)
    around: Mapping[HookPoint, Callable[[Call[Any, StateT]], AbstractContextManager[Any] | None]] = field(
        default_factory=dict
    )
    start: Callable[[LivePatch[StateT]], None] | None = None
    stop: Callable[[LivePatch[StateT]], None] | None = None
    # May restate an "applied" outcome with what the patch has seen since.
    describe: Callable[[LivePatch[StateT], Outcome], Outcome] | None = None
    on_step: Callable[[LivePatch[StateT]], None] | None = None  # for `rlpatch.step()`
    is_collective: bool = False
    # Handlers that run once the patch is off, where upstream's code alone would by then be wrong. Like those in
    # `wraps`, they call `Call.proceed()`. Their errors are raised.
    fallback: Mapping[HookPoint, Callable[[Call[Any, StateT]], object]] = field(default_factory=dict)
    host: Patch[Any] | None = None  # a patch without a flag that does the work of this one and of others
    is_on_by_default: bool = True

    @property
    def hook_points(self) -> list[HookPoint]:
        """Return the seams and sites that it has handlers for."""
        return [*self.wraps, *self.around]

    @property
    def seams(self) -> set[Seam[Any]]:
        """Return the seams that it has handlers for."""
        return {point for point in self.hook_points if isinstance(point, Seam)}


@dataclass
class LivePatch(Generic[StateT]):
    """A patch that is switched on in this process."""

    patch: Patch[StateT]
    options: Options = field(default_factory=dict)
    required: bool = False  # the job stops at start-up if it cannot apply
    state: StateT = field(init=False, repr=False, compare=False)
    calls: int = 0
    sites: dict[str, Outcome] = field(default_factory=dict)  # by target
    folder: str = "."  # for what a patch keeps between runs
    votes: Votes = field(default_factory=Votes)
    why_off: str | None = None  # set when a collective patch goes off
    is_strict: bool = False
    is_paused: bool = False  # `verify` runs a batch without it, on every rank
    late_hooks: list[Any] = field(default_factory=list, repr=False)
    host: LivePatch[Any] | None = field(default=None, repr=False)
    guests: list[LivePatch[Any]] = field(default_factory=list, repr=False, compare=False)  # the patches that it hosts

    def __post_init__(self) -> None:
        if self.patch.state:
            self.state = self.patch.state()

    def turn_off(self, reason: str) -> None:
        """Turn off this patch and those that it hosts, and let the other ranks know at their next vote."""
        self.why_off = self.why_off or reason
        self.votes.refuse(self.why_off)
        for guest in self.guests:
            guest.turn_off(reason)

    def fail(self, where: str, reason: str) -> None:
        """Record an error at one function, and turn the whole patch off if ranks must agree on it."""
        self.sites[where] = Outcome(State.FAILED, reason)
        if self.patch.is_collective or self.host:  # a host asks all ranks which of its guests are on
            self.turn_off(reason)

    def unusable_sites(self) -> str:
        """Return the functions that could not be wrapped or have failed, as text that ranks can compare."""
        return ", ".join(sorted(where for where, site in self.sites.items() if site.state in TROUBLE))

    def outcome(self) -> Outcome:
        """Return the patch's status, as `rlpatch.status()` shows it."""
        installed = self.installed()
        if self.patch.describe and installed.state is State.APPLIED:
            return self.patch.describe(self, installed)
        return installed

    def installed(self) -> Outcome:
        """Return whether its functions could be wrapped, whatever it has since made of the job's config."""
        host = self.host or LivePatch(Patch(""))
        sites, calls = [*self.sites.values(), *host.sites.values()], self.calls + host.calls
        if not sites:
            return Outcome(State.PENDING, "nothing that it patches is imported in this process")
        worst = most_telling(sites)
        if worst.state is not State.APPLIED:
            reasons = sorted({site.reason for site in sites if site.state is worst.state})
            cause = Cause.UNKNOWN_CODE if worst.state is State.UNSUPPORTED else None
            return Outcome(worst.state, "; ".join(reasons), calls, cause)
        return Outcome(State.APPLIED, f"wraps {len(sites)} functions", calls)


def with_hosts(patches: Sequence[LivePatch[Any]]) -> list[LivePatch[Any]]:
    """Return these patches, after the hosts that they need."""
    hosts: dict[str, LivePatch[Any]] = {}
    for live in patches:
        if patch := live.patch.host:
            live.host = hosts.setdefault(patch.name, LivePatch(patch, folder=live.folder))
            live.host.guests.append(live)
    return [*hosts.values(), *patches]
