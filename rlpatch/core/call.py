"""One call of an upstream function, as a site's reader and a patch see it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from rlpatch.core.votes import Min

if TYPE_CHECKING:
    from rlpatch.core.patch import LivePatch

Facts_co = TypeVar("Facts_co", covariant=True)
Own = TypeVar("Own")  # a patch's state
_UNREAD: Any = object()


@dataclass(frozen=True)
class Parameters:
    """Where a function takes each of its arguments."""

    positions: Mapping[str, int]
    names: frozenset[str]
    defaults: Mapping[str, object] = field(default_factory=dict)


@dataclass(slots=True)
class UpstreamCall:
    _function: Callable[..., Any]
    _parameters: Parameters
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = field(default=None, kw_only=True)
    started: bool = field(default=False, kw_only=True)
    finished: bool = field(default=False, kw_only=True)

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

    def again(self) -> UpstreamCall:
        """Another call of the same function, whose arguments may be replaced without touching this one."""
        return UpstreamCall(self._function, self._parameters, self.args, self.kwargs)

    def answer(self, result: Any) -> Any:
        """This is the call's result, whether or not upstream's function has run, and whatever goes wrong later."""
        self.result, self.finished = result, True
        return result


@dataclass(slots=True)
class Call(UpstreamCall, Generic[Facts_co, Own]):
    live: LivePatch[Own]
    _where: str
    _read: Callable[[UpstreamCall], Facts_co] | None
    _facts: Any = _UNREAD
    is_bound: bool = False
    was_bound: bool = False

    @property
    def state(self) -> Own:
        return self.live.state

    @property
    def facts(self) -> Facts_co:
        """The seam's view of this call."""
        if self._facts is _UNREAD:
            self._facts = self._read(self) if self._read else None
        return self._facts  # type: ignore[no-any-return]

    def forget_facts(self) -> None:
        """They may refer to this call, and that cycle would keep its tensors until the next collection."""
        self._facts = _UNREAD

    def agree(self, ballot: Mapping[str, Min] | None = None, *, patient: bool = False, **more: Min) -> dict[str, Any]:
        """Return each value's tally over the job's ranks, all of which must come here.

        If the patch has failed on any rank, this ends the patch's function on every rank, and upstream's code runs.
        """
        values, unusable = {**(ballot or {}), **more}, self.live.unusable_sites()
        subject = f"{self._where} (without {unusable})" if unusable else self._where
        return dict(zip(values, self.live.votes.cast(subject, list(values.values()), patient=patient), strict=True))

    def commit(self) -> AbstractContextManager[None]:
        """The last vote before ranks do something that upstream would not. Either all enter the block, or none."""
        self.agree()
        return self.bound()

    @contextlib.contextmanager
    def collective(self) -> Iterator[None]:
        """Other ranks count on this block, so an error in it is raised. After it, upstream's code may still run."""
        self.is_bound = True
        yield
        self.is_bound = False

    @contextlib.contextmanager
    def bound(self) -> Iterator[None]:
        """Other ranks count on this block, so an error in it is raised. Only for what `Patch.rescue` does as well."""
        self.is_bound = self.was_bound = True
        yield
        self.is_bound = False
