"""What the patches ask of the pass that is under way, and what they are told of it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from rlpatch.planning.budget import UNLIMITED
from rlpatch.planning.regrouping import Arrangement, Outline, Pipeline
from rlpatch.seams import Packing


@dataclass(frozen=True)
class Report:
    rank: int  # among the DP ranks
    rows: Sequence[Outline]  # of all those ranks
    stock: Arrangement
    chosen: Arrangement
    pipeline: Pipeline
    training: bool
    own_work: float = 0.0  # of the rows that this rank runs, if each were computed whole

    @property
    def changed(self) -> bool:
        return self.chosen is not self.stock


@dataclass(frozen=True)
class Wish:
    """A permission counts if any patch gives it, and does so on every rank."""

    trades: bool = False  # rows may change ranks
    regroups: bool = False  # and micro-batches, where they keep their stock weights
    recounts: bool = False  # the number of micro-batches may change
    skips_masked: bool = False  # rows without a token that the loss counts are left out
    skips: bool = False  # and so are all dead rows
    shares: bool = False  # rows with a common prefix are brought together
    shared_memory: float = 1.0  # see `Rules`
    sampled: float = 0.0  # the share of dead rows to keep, for metrics
    by_tokens: bool = False  # a row's cost is its length
    told: Callable[[Report], None] | None = None


@dataclass
class Request:
    packing: Packing
    wishes: dict[str, Wish] = field(default_factory=dict)  # by patch
    budget: int = UNLIMITED  # tokens in a micro-batch
    room: int = 0  # tokens that are known to fit, even where stock has fewer
    is_taken: bool = False
    sizes: list[int] | None = None  # afterwards: this rank's micro-batches, in tokens
    report: Report | None = None
    shared_tokens: int = 0  # that this rank did not compute again
    planning_s: float = 0.0


_requests: list[Request] = []


def current() -> Request | None:
    return _requests[-1] if _requests else None


@contextlib.contextmanager
def wishing(patch: str, packing: Packing, wish: Wish) -> Iterator[Request]:
    is_first = not _requests
    if is_first:
        _requests.append(Request(packing))
    _requests[-1].wishes[patch] = wish
    try:
        yield _requests[-1]
    finally:
        if is_first:
            _requests.pop()
