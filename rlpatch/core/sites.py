"""Seams, the upstream functions that stand for them, and which releases should have those."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rlpatch.core.call import Call, Facts_co, Own, UpstreamCall

Facts = TypeVar("Facts")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Site(Generic[Facts_co]):
    """One upstream function.

    `releases` says where it is expected, so that its absence there is reported. Whether it is
    usable depends only on its shape: it must take every parameter in `takes`.
    """

    target: str  # "package.module:function" or "package.module:Class.method"
    releases: str = ""
    takes: str = ""  # names, separated by spaces
    read: Callable[[UpstreamCall], Facts_co] | None = None

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def path(self) -> list[str]:
        return self.target.partition(":")[2].split(".")

    def mismatch(self, parameters: frozenset[str]) -> str | None:
        missing = [name for name in self.takes.split() if name not in parameters]
        return f"{self.target} does not take {', '.join(missing)}" if missing else None


@dataclass(frozen=True)
class Seam(Generic[Facts]):
    """A place in a job that patches attach to. Its methods make table entries whose types mypy has matched."""

    name: str

    def at(self, *sites: Site[Facts]) -> "dict[Seam[Any], Sequence[Site[Any]]]":
        return {self: sites}

    def to(
        self, function: Callable[[Call[Facts, Own]], Result]
    ) -> "dict[Seam[Any], Callable[[Call[Any, Own]], Result]]":
        return {self: function}


@dataclass(frozen=True)
class Upstream:
    """A package that rlpatch patches."""

    distribution: str
    package: str
    sites: Mapping[Seam[Any], Sequence[Site[Any]]]
    version_file: str | None = None  # inside the package; a checkout has this but no metadata
    # True while patches must keep out of the way, as when a compiler traces the call.
    bypass: Callable[[], bool] | None = None
