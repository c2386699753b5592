"""What a patch can wrap: one upstream function (a site), or a named set of equivalent ones (a seam)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rlpatch.core.call import Call, Facts_co, StateT, UpstreamCall

Facts = TypeVar("Facts")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Site(Generic[Facts_co]):
    """One upstream function, named without importing it.

    It is wrapped in any release in which it takes every parameter in `takes`. `releases` only says where it is
    expected, so that its absence there is reported.
    """

    target: str  # "package.module:function" or "package.module:Class.method"
    releases: str = ""  # a version specifier, such as ">=0.7"; empty means all
    takes: str = ""  # parameter names, separated by spaces
    # Computes `Call.facts`. It is not compared, so that a site that Ray sent by value still finds its handler.
    read: Callable[[UpstreamCall], Facts_co] | None = field(default=None, compare=False)

    @property
    def module(self) -> str:
        """Return the name of the module that defines the function."""
        return self.target.partition(":")[0]

    @property
    def path(self) -> list[str]:
        """Return the names that lead from the module to the function, such as `["Class", "method"]`."""
        return self.target.partition(":")[2].split(".")

    def mismatch(self, parameters: frozenset[str]) -> str | None:
        """Return why a function with these parameters cannot be wrapped, or None if it can."""
        missing = [name for name in self.takes.split() if name not in parameters]
        return f"{self.target} does not take {', '.join(missing)}" if missing else None

    def to(
        self, handler: Callable[[Call[Facts_co, StateT]], Result]
    ) -> "dict[HookPoint, Callable[[Call[Any, StateT]], Result]]":
        """Return the entry for a patch's table that wraps this function with `handler`."""
        return {self: handler}


@dataclass(frozen=True)
class Seam(Generic[Facts]):
    """A moment in a job, such as the optimizer step, that each trainer reaches through functions of its own.

    Table entries are made by `at` and `to` so that mypy checks that sites and handlers agree on the type of the facts.
    """

    name: str

    def at(self, *sites: Site[Facts]) -> "dict[Seam[Any], Sequence[Site[Any]]]":
        """Return the entry for an `Upstream`'s table that says which of its functions are this seam."""
        return {self: sites}

    def to(
        self, handler: Callable[[Call[Facts, StateT]], Result]
    ) -> "dict[HookPoint, Callable[[Call[Any, StateT]], Result]]":
        """Return the entry for a patch's table that wraps all of this seam's functions with `handler`."""
        return {self: handler}


HookPoint = Seam[Any] | Site[Any]


@dataclass(frozen=True)
class Upstream:
    """A package that rlpatch patches."""

    distribution: str
    package: str
    sites: Mapping[Seam[Any], Sequence[Site[Any]]] = field(default_factory=dict)
    version_file: str | None = None  # inside the package; a checkout has this but no metadata
    # Returns True while patches must keep out of the way, as when a compiler traces the call.
    bypass: Callable[[], bool] | None = None

    def sites_at(self, point: HookPoint) -> Sequence[Site[Any]]:
        """Return the functions of this package that a handler for `point` wraps."""
        if isinstance(point, Seam):
            return self.sites.get(point, ())
        return [point] if f"{point.module}.".startswith(f"{self.package}.") else []
