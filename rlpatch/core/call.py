"""One call of an upstream function, as a patch's handler sees it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from rlpatch.core.votes import Min

if TYPE_CHECKING:
    from rlpatch.core.patch import LivePatch

Facts_co = TypeVar("Facts_co", covariant=True)
StateT = TypeVar("StateT")  # a patch's state
_UNREAD: Any = object()


@dataclass(frozen=True)
class Parameters:
    """A function's named parameters, with the positions of those that may be passed by position."""

    positions: Mapping[str, int]
    names: frozenset[str]
    defaults: Mapping[str, object] = field(default_factory=dict)


@dataclass(slots=True)
class UpstreamCall:
    """A call of an upstream function that has been intercepted, and has yet to be passed on."""

    _function: Callable[..., Any]
    _parameters: Parameters
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = field(default=None, kw_only=True)
    started: bool = field(default=False, kw_only=True)
    finished: bool = field(default=False, kw_only=True)

    def argument(self, name: str) -> Any:
        """Return an argument by its name, however it was passed, or else the parameter's default."""
        position = self._parameters.positions.get(name)
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, self._parameters.defaults.get(name))

    def replace(self, name: str, value: object) -> None:
        """Set the value that upstream's function will get for this parameter."""
        position = self._parameters.positions.get(name)
        if position is not None and position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs = {**self.kwargs, name: value}

    def proceed(self) -> Any:
        """Run upstream's function with the current arguments, and return its result."""
        self.started = True
        self.result = self._function(*self.args, **self.kwargs)
        self.finished = True
        return self.result

    def again(self) -> UpstreamCall:
        """Return a new call of the same function, whose arguments can be replaced without changing this call."""
        return UpstreamCall(self._function, self._parameters, self.args, self.kwargs)

    def answer(self, result: Any) -> Any:
        """Record and return the call's result, so that upstream's function does not run if the handler fails later."""
        self.result, self.finished = result, True
        return result


@dataclass(slots=True)
class Call(UpstreamCall, Generic[Facts_co, StateT]):
    """An intercepted call, with the patch that handles it and the means to agree with the other ranks."""

    live: LivePatch[StateT]
    _where: str
    _read: Callable[[UpstreamCall], Facts_co] | None
    _facts: Any = _UNREAD
    must_raise: bool = False  # other ranks count on the current block
    is_committed: bool = False  # upstream's code can no longer run in the handler's place

    @property
    def state(self) -> StateT:
        """Return what the patch keeps in this process."""
        return self.live.state

    @property
    def facts(self) -> Facts_co:
        """Return what the site's `read` function makes of this call. It is computed on first use."""
        if self._facts is _UNREAD:
            self._facts = self._read(self) if self._read else None
        return self._facts  # type: ignore[no-any-return]

    def forget_facts(self) -> None:
        """Drop the facts, whose reference to this call would keep its tensors alive until the next collection."""
        self._facts = _UNREAD

    def agree(self, ballot: Mapping[str, Min] | None = None, *, patient: bool = False, **more: Min) -> dict[str, Any]:
        """Reduce each value over all ranks, through the key-value store, and return the results by name.

        Every rank must make this call. If the patch has failed on any rank, it ends the handler on every rank, and
        upstream's code runs instead.
        """
        values, unusable = {**(ballot or {}), **more}, self.live.unusable_sites()
        subject = f"{self._where} (without {unusable})" if unusable else self._where
        return dict(zip(values, self.live.votes.cast(subject, list(values.values()), patient=patient), strict=True))

    def commit(self) -> AbstractContextManager[None]:
        """Vote a last time before doing what upstream would not, so that either all ranks enter the block or none."""
        self.agree()
        return self.no_fallback()

    @contextlib.contextmanager
    def collective(self) -> Iterator[None]:
        """Raise any error in the block, since other ranks wait in its collectives.

        After the block, an error still falls back to upstream's code.
        """
        self.must_raise = True
        yield
        self.must_raise = False

    @contextlib.contextmanager
    def no_fallback(self) -> Iterator[None]:
        """Raise any error in the block, and never run upstream's code in the handler's place afterwards.

        Unlike `commit`, this takes no vote. Use it only for work that `Patch.fallback` does as well, so that a rank on
        which the patch is off stays in step.
        """
        self.must_raise = self.is_committed = True
        yield
        self.must_raise = False


def raising_errors(handler: Callable[[Call[Any, Any]], object]) -> Callable[[Call[Any, Any]], object]:
    """Make a handler raise its errors, for a fix without which upstream's code would be wrong.

    In a collective patch, list it in `Patch.fallback` as well, so that it still runs once the rest is off.
    """

    @functools.wraps(handler)
    def run(call: Call[Any, Any]) -> object:
        with call.no_fallback():
            return call.answer(handler(call))

    return run
