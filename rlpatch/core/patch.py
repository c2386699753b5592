"""How a patch is declared, and what its functions are given."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from rlpatch.core.outcome import TROUBLE, Outcome, State, most_telling
from rlpatch.core.seams import Seam
from rlpatch.core.votes import Votes

Value = bool | int | float | str


@dataclass(frozen=True)
class Option:
    default: Value  # its type is the option's type
    help: str
    minimum: float = 0
    choices: tuple[str, ...] = ()
    maximum: float = math.inf


@dataclass(frozen=True)
class Patch:
    """`wraps` functions call `Call.proceed()` themselves, and suit plain functions only.

    `around` functions return a context manager for the call, or None, and suit coroutines too.

    A patch that changes a collective, or a plan that ranks share, is `together`. It decides by `Call.vote` and
    `Call.commit`. An error anywhere in it turns all of it off in that process, and in the others at their next vote.
    """

    name: str
    summary: str = ""
    options: Mapping[str, Option] = field(default_factory=dict)
    wraps: Mapping[Seam, Callable[[Call], object]] = field(default_factory=dict)
    around: Mapping[Seam, Callable[[Call], AbstractContextManager[Any] | None]] = field(default_factory=dict)
    start: Callable[[LivePatch], None] | None = None
    stop: Callable[[LivePatch], None] | None = None
    # May restate an "applied" outcome with what the patch has seen since.
    describe: Callable[[LivePatch, Outcome], Outcome] | None = None
    on_step: Callable[[LivePatch], None] | None = None  # for `rlpatch.step()`
    together: bool = False
    # For seams at which upstream's code alone would be wrong once the patch is off. Like `wraps` functions, these
    # call `Call.proceed()`. Their errors are raised, and `LivePatch.state` is None if `start` failed.
    rescue: Mapping[Seam, Callable[[Call], object]] = field(default_factory=dict)

    @property
    def seams(self) -> set[Seam]:
        return {*self.wraps, *self.around}


@dataclass
class LivePatch:
    """A patch that is switched on in this process."""

    patch: Patch
    options: Mapping[str, Value] = field(default_factory=dict)
    required: bool = False  # asked for by name, or under `strict`
    state: Any = None  # the patch's own
    calls: int = 0
    sites: dict[str, Outcome] = field(default_factory=dict)
    folder: str = "."  # for what a patch keeps between runs
    votes: Votes = field(default_factory=Votes)
    why_off: str | None = None  # set when a `together` patch goes off

    def turn_off(self, reason: str) -> None:
        self.why_off = self.why_off or reason
        self.votes.refuse(self.why_off)

    def unusable_sites(self) -> str:
        return ", ".join(sorted(where for where, site in self.sites.items() if site.state in TROUBLE))

    def outcome(self) -> Outcome:
        installed = self.installed()
        return (
            self.patch.describe(self, installed)
            if self.patch.describe and installed.state is State.APPLIED
            else installed
        )

    def installed(self) -> Outcome:
        """Whether it could be put in place, whatever it has then made of the job's config."""
        sites = list(self.sites.values())
        if not sites:
            return Outcome(State.PENDING, "nothing that it patches is imported in this process")
        worst = most_telling(sites)
        if worst.state is not State.APPLIED:
            reasons = sorted({site.reason for site in sites if site.state is worst.state})
            return Outcome(worst.state, "; ".join(reasons), self.calls)
        return Outcome(State.APPLIED, f"wraps {len(sites)} functions", self.calls)


@dataclass(frozen=True)
class Parameters:
    """Where a function takes each of its arguments."""

    positions: Mapping[str, int]
    names: frozenset[str]
    defaults: Mapping[str, object] = field(default_factory=dict)


_UNREAD = object()


class Call:
    """One call of an upstream function, as one patch sees it."""

    __slots__ = (
        "_facts",
        "_function",
        "_parameters",
        "_read",
        "_where",
        "args",
        "finished",
        "is_bound",
        "kwargs",
        "live",
        "result",
        "started",
        "was_bound",
    )

    def __init__(
        self,
        live: LivePatch,
        where: str,
        function: Callable[..., Any],
        parameters: Parameters,
        read: Callable[[Call], Any] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.live, self.args, self.kwargs = live, args, kwargs
        self._where, self._function, self._parameters, self._read = where, function, parameters, read
        self._facts: Any = _UNREAD
        self.result: Any = None
        self.started = self.finished = self.is_bound = self.was_bound = False

    @property
    def facts(self) -> Any:
        """The seam's view of this call. See `Seam` for its type."""
        if self._facts is _UNREAD:
            self._facts = self._read(self) if self._read else None
        return self._facts

    def forget_facts(self) -> None:
        """They may refer to this call, and that cycle would keep its tensors until the next collection."""
        self._facts = _UNREAD

    def argument(self, name: str) -> Any:
        position = self._parameters.positions.get(name)
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, self._parameters.defaults.get(name))

    def replace(self, name: str, value: object) -> None:
        position = self._parameters.positions.get(name)
        if position is not None and position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs = {**self.kwargs, name: value}

    def proceed(self) -> Any:
        self.started = True
        self.result = self._function(*self.args, **self.kwargs)
        self.finished = True
        return self.result

    def answer(self, result: Any) -> Any:
        """This is the call's result, whether or not upstream's function has run, and whatever goes wrong later."""
        self.result, self.finished = result, True
        return result

    def vote(self, *values: int) -> list[int]:
        """Each value's minimum over the job's ranks, all of which must come here.

        If the patch has failed on any rank, this ends the patch's function on every rank, and upstream's code runs.
        """
        unusable = self.live.unusable_sites()
        return self.live.votes.cast(f"{self._where} (without {unusable})" if unusable else self._where, values)

    def commit(self) -> AbstractContextManager[None]:
        """The last vote before ranks do something that upstream would not. Either all enter the block, or none."""
        self.vote()
        return self.bound()

    @contextlib.contextmanager
    def bound(self) -> Iterator[None]:
        """Other ranks count on this block, so an error in it is raised. Only for what `Patch.rescue` does as well."""
        self.is_bound = self.was_bound = True
        yield
        self.is_bound = False
