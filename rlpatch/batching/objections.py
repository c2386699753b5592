"""Record which shortcuts the model and the loss of a pass allow, and why the others are ruled out."""

import json
from dataclasses import dataclass, fields

from rlpatch.core import Cause, Incompatible
from rlpatch.core.votes import Min


@dataclass(frozen=True)
class Objections:
    """The objections to each shortcut. A field holds why that shortcut would change the result, or None to allow it."""

    rerun: Incompatible | None = None  # running the model or the loss more often than stock does
    rebalance: Incompatible | None = None  # moving a whole micro-batch to another DP rank
    repack: Incompatible | None = None  # putting a sample in another micro-batch
    drop_masked: Incompatible | None = None  # leaving out the backward pass of a sample with an empty loss mask
    drop_zero_advantage: Incompatible | None = None  # likewise, for one whose advantages are all zero
    share_prefixes: Incompatible | None = None  # computing a common prefix once
    trim_head: Incompatible | None = None  # computing logits only where the response's log-probs need them
    replay_loss: Incompatible | None = None  # calling the loss on saved log-probs, without the model
    reuse_forward: Incompatible | None = None  # taking old log-probs from the first optimizer step's forward pass
    equate_log_probs: Incompatible | None = None  # taking it for rounding if training's differ from the old log-probs
    keep_layers: Incompatible | None = (
        None  # keeping a layer's activations, and so running it once where stock does twice
    )

    def __or__(self, other: "Objections") -> "Objections":
        """Return what both allow. Where both object, this one's reason is kept."""
        return Objections(*(getattr(self, name) or getattr(other, name) for name in SHORTCUTS))

    def implied(self) -> "Objections":
        """Return these objections, with each shortcut also ruled out if it depends on one that is."""
        rebalance = self.rebalance or self.rerun
        repack = self.repack or rebalance or self.replay_loss
        drop_masked = self.drop_masked or repack
        share_prefixes = self.share_prefixes or self.rerun
        return Objections(
            rerun=self.rerun,
            rebalance=rebalance,
            repack=repack,
            drop_masked=drop_masked,
            drop_zero_advantage=self.drop_zero_advantage or drop_masked,
            share_prefixes=share_prefixes,
            trim_head=self.trim_head or share_prefixes or self.replay_loss,
            replay_loss=self.replay_loss,
            reuse_forward=self.reuse_forward or self.equate_log_probs or self.replay_loss or self.rerun,
            equate_log_probs=self.equate_log_probs,
            keep_layers=self.keep_layers or self.rerun,
        )

    def as_ballot(self) -> dict[str, Min]:
        """Return the fields for a vote, in which an objection of any rank wins."""
        blockers = {name: getattr(self, name) for name in SHORTCUTS}
        return {
            name: Min(why and json.dumps([why.reason, why.unless, why.cause.value])) for name, why in blockers.items()
        }

    @classmethod
    def from_tally(cls, texts: dict[str, str | None]) -> "Objections":
        """Return the objections that a vote on `as_ballot` gave."""
        blockers = {}
        for name in SHORTCUTS:
            if text := texts[name]:
                reason, unless, cause = json.loads(text)
                blockers[name] = Incompatible(reason, unless, cause=Cause(cause))
        return cls(**blockers)


SHORTCUTS = tuple(field.name for field in fields(Objections))


def unknown_code(reason: str) -> Incompatible:
    """Return the objection to code that rlpatch has not read, or has found to be unsafe."""
    return Incompatible(reason, cause=Cause.UNKNOWN_CODE)
