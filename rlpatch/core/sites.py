"""How upstream's functions are named and which releases should have them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlpatch.core.patch import Call
from rlpatch.core.seams import Seam


@dataclass(frozen=True)
class Site:
    """One upstream function.

    `releases` says where it is expected, so that its absence there is reported. Whether it is
    usable depends only on its shape: it must take every parameter in `takes`.
    """

    target: str  # "package.module:function" or "package.module:Class.method"
    releases: str = ""
    takes: str = ""  # names, separated by spaces
    read: Callable[[Call], Any] | None = None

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
class Upstream:
    """A package that rlpatch patches."""

    distribution: str
    package: str
    sites: Mapping[Seam, Sequence[Site]]
    version_file: str | None = None  # inside the package; a checkout has this but no metadata
    # True while patches must keep out of the way, as when a compiler traces the call.
    bypass: Callable[[], bool] | None = None
