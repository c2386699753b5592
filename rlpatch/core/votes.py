"""How the ranks of a job decide together. A vote passes on every rank, or on none.

Votes go through the key-value store that the ranks met at, so they open no communicator and wait for no device.
Each patch numbers its own. A vote's result is written once, by whoever comes first: the last rank to vote, a rank
that has waited too long, or a rank whose patch has failed and which will therefore never vote.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

from rlpatch.core.errors import DisagreementError

LONGEST_WAIT = timedelta(minutes=5)
PATIENT_SHARE = 0.9  # of the process group's own time-out

# By patch. The store outlives `undo()`, so the numbers must too.
_passed: Counter[str] = Counter()
_compared: Counter[str] = Counter()


@dataclass(frozen=True)
class Peers:
    """The ranks of this process's job."""

    rank: int
    size: int
    store: Any  # with the methods of torch.distributed.Store


class RefusedError(Exception):
    """The vote did not pass, on any rank. The message says why."""


class Min(NamedTuple):
    """A value in a vote, which gives the lowest of any rank. Ranks that have None are passed over."""

    value: Any


class Max(Min):
    """Likewise, the highest."""


class Sum(Min):
    """Likewise, the sum."""


All, AnyRank = Min, Max  # for truth values
_TALLIES: dict[str, Callable[[list[Any]], Any]] = {"Min": min, "Max": max, "Sum": sum}


@dataclass(frozen=True)
class Votes:
    patch: str = ""
    find_peers: Callable[[], Peers | None] = lambda: None  # None for a process that is alone

    def cast(self, subject: str, values: Sequence[Min], *, patient: bool = False) -> list[Any]:
        """Wait for every rank, and return the tally of each value. All must name the same subject.

        A vote is `patient` if it follows work that some ranks finish long before others, such as a pipeline's.
        """
        peers = self.find_peers()
        if peers is None:
            return [each.value for each in values]
        try:
            ballot = json.dumps([peers.rank, subject, [each.value for each in values]])
            proposal = self._propose(peers, ballot, [type(each).__name__ for each in values], patient)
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

    def compare(self, mine: str) -> str:
        """What the first rank to come here had. It waits for none."""
        peers = self.find_peers()
        if peers is None:
            return mine
        _compared[self.patch] += 1
        key = f"rlpatch/compared/{self.patch}/{_compared[self.patch]}"
        return str(json.loads(peers.store.compare_set(key, "", json.dumps(mine))))

    def _propose(self, peers: Peers, ballot: str, tallies: list[str], patient: bool) -> dict[str, Any]:
        store = peers.store
        store.append(self._key("ballots"), ballot + "\n")
        if store.add(self._key("count"), 1) < peers.size:
            # The missing rank may be waiting for this one in a collective, which must not time out first.
            store.wait(
                [self._key("result")],
                PATIENT_SHARE * store.timeout if patient else min(LONGEST_WAIT, store.timeout / 2),
            )
            return {"refused": "its result was lost"}  # never stored: there is a result already
        for part in ("ballots", "count", "result"):  # every rank has voted again, so all have read the last
            store.delete_key(self._key(part, back=1))
        return _tally([json.loads(line) for line in store.get(self._key("ballots")).splitlines()], tallies)

    def _settle(self, peers: Peers, proposal: dict[str, Any]) -> dict[str, Any]:
        """The result that stands: this one, unless there is one already."""
        return dict(json.loads(peers.store.compare_set(self._key("result"), "", json.dumps(proposal))))

    def _key(self, part: str, back: int = 0) -> str:
        return f"rlpatch/votes/{self.patch}/{_passed[self.patch] - back}/{part}"


def _tally(ballots: list[Any], tallies: list[str]) -> dict[str, Any]:
    (first, subject, _), *others = ballots = sorted(ballots, key=lambda ballot: ballot[0])
    for rank, other, _ in others:
        if other != subject:
            return {"refused": f"rank {first} voted at {subject}, but rank {rank} at {other}"}
    columns = zip(*(values for _, _, values in ballots), strict=True)
    given = ([value for value in column if value is not None] for column in columns)
    return {
        "tallies": [_TALLIES[name](values) if values else None for name, values in zip(tallies, given, strict=True)]
    }
