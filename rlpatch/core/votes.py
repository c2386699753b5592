"""How the ranks of a job decide together. A vote passes on every rank, or on none.

A vote is an all-reduce of a few small values that any rank can veto. It goes through the process group's key-value
store, so it opens no communicator and waits for no device. Each patch numbers its own votes.

A vote's result is written once, by whoever comes first: the last rank to vote, a rank that has waited too long, or a
rank whose patch has failed and which will therefore never vote.
"""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from rlpatch.core.errors import DisagreementError

if TYPE_CHECKING:
    from torch.distributed import Store

LONGEST_WAIT = timedelta(minutes=5)
PATIENT_FRACTION = 0.9  # of the process group's own time-out

# How many votes and comparisons each patch has made. The store outlives `undo()`, so the numbers must too.
_passed: Counter[str] = Counter()
_compared: Counter[str] = Counter()


@dataclass(frozen=True)
class Peers:
    """This process's rank, the job's world size, and the store that its ranks share."""

    rank: int
    size: int
    store: Store


class RefusedError(Exception):
    """The vote did not pass, on any rank. The message says why."""


class Min(NamedTuple):
    """A value in a vote, whose result is the lowest of any rank. Ranks that give None are left out."""

    value: Any


class Max(Min):
    """A value in a vote, whose result is the highest of any rank."""


class Sum(Min):
    """A value in a vote, whose result is the sum over the ranks."""


class EachMin(Min):
    """A list in a vote, whose result has the lowest of any rank in each place."""


def _each_min(lists: list[list[Any]]) -> list[Any]:
    return list(map(min, zip(*lists, strict=False)))


All, AnyRank = Min, Max  # for truth values
_TALLIES: dict[str, Callable[[list[Any]], Any]] = {"Min": min, "Max": max, "Sum": sum, "EachMin": _each_min}


@dataclass(frozen=True)
class Votes:
    """One patch's sequence of votes, which every rank must make in the same order."""

    patch: str = ""
    find_peers: Callable[[], Peers | None] = lambda: None  # None for a process that is alone

    def cast(self, subject: str, values: Sequence[Min], *, patient: bool = False) -> list[Any]:
        """Wait for every rank, and return each value reduced over the ranks. Raise RefusedError if the vote fails.

        All ranks must name the same subject. A `patient` vote waits longer: use it after work that some ranks finish
        long before others, as pipeline stages do.
        """
        peers = self.find_peers()
        if peers is None:
            return [entry.value for entry in values]
        try:
            ballot = json.dumps([peers.rank, subject, [entry.value for entry in values]])
            proposal = self._propose(peers, ballot, [type(entry).__name__ for entry in values], patient=patient)
        except Exception as error:
            proposal = {"refused": f"rank {peers.rank} could not finish a vote at {subject} ({error})"}
        try:
            result = self._settle(peers, proposal)
        except Exception as error:  # the others may have seen it pass, so neither way is safe
            raise DisagreementError(f"{self.patch} cannot learn what the other ranks decided: {error}") from error
        if "refused" in result:
            raise RefusedError(result["refused"])
        _passed[self.patch] += 1
        return list(result["tallies"])

    def refuse(self, reason: str) -> None:
        """Make the next vote fail, without waiting for it."""
        with contextlib.suppress(Exception):  # the others then give up waiting
            if peers := self.find_peers():
                self._settle(peers, {"refused": f"on rank {peers.rank}, {reason}"})

    def compare(self, value: str) -> str:
        """Return the value of the first rank to make this call. No rank waits for another."""
        peers = self.find_peers()
        if peers is None:
            return value
        _compared[self.patch] += 1
        key = f"rlpatch/compared/{self.patch}/{_compared[self.patch]}"
        return str(json.loads(peers.store.compare_set(key, "", json.dumps(value))))

    def _propose(self, peers: Peers, ballot: str, tallies: list[str], *, patient: bool) -> dict[str, Any]:
        """Add this rank's ballot, and return a result for `_settle`. Only the last rank to vote counts the ballots."""
        store = peers.store
        store.append(self._key("ballots"), ballot + "\n")
        if store.add(self._key("count"), 1) < peers.size:
            # The missing rank may be waiting for this one in a collective, which must not time out first.
            timeout = PATIENT_FRACTION * store.timeout if patient else min(LONGEST_WAIT, store.timeout / 2)
            store.wait([self._key("result")], timeout)
            return {"refused": "its result was lost"}  # never stored: there is a result already
        for part in ("ballots", "count", "result"):  # every rank has voted again, so all have read the last
            store.delete_key(self._key(part, back=1))
        return _tally([json.loads(line) for line in store.get(self._key("ballots")).splitlines()], tallies)

    def _settle(self, peers: Peers, proposal: dict[str, Any]) -> dict[str, Any]:
        """Store this result unless the vote has one already, and return the one that is stored."""
        return dict(json.loads(peers.store.compare_set(self._key("result"), "", json.dumps(proposal))))

    def _key(self, part: str, back: int = 0) -> str:
        return f"rlpatch/votes/{self.patch}/{_passed[self.patch] - back}/{part}"


def _tally(ballots: list[Any], tallies: list[str]) -> dict[str, Any]:
    """Return the reduced values, or a refusal if the ranks voted on different subjects."""
    (first, subject, _), *others = ballots = sorted(ballots, key=lambda ballot: ballot[0])
    for rank, other, _ in others:
        if other != subject:
            return {"refused": f"rank {first} voted at {subject}, but rank {rank} at {other}"}
    columns = zip(*(values for _, _, values in ballots), strict=True)
    given = ([value for value in column if value is not None] for column in columns)
    return {
        "tallies": [_TALLIES[name](values) if values else None for name, values in zip(tallies, given, strict=True)]
    }
