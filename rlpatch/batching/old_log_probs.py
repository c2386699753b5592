"""Take the first optimizer step's old log-probs from its own forward pass, since the old policy is the current one.

That is used in two ways. The driver may leave those samples out of its log-prob pass. It then sends placeholders, which
the rank replaces before the loss is called, and collects the real values afterwards. And where the log-prob pass did
run, its micro-batches had other shapes than training's, and so rounded differently. The PPO ratio would then not be
exactly 1, which a narrow clip range such as GSPO's turns into lost gradients.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rlpatch.batching.interfaces import ENTROPY, LOG_PROBS, BatchAdapter, MicroBatch
from rlpatch.core.errors import UnsupportedError

if TYPE_CHECKING:
    from torch import Tensor

    from rlpatch.batching.interfaces import Outputs

QUIET_NAN, PAYLOAD = 0x7FC00000, 0x003FFFFF  # bits of a float32


def placeholders(indices: Iterable[int]) -> Tensor:
    """Return a NaN for each index into the driver's batch, with that index in the NaN's spare bits."""
    import torch

    return (torch.tensor(list(indices), dtype=torch.int32) + (QUIET_NAN + 1)).view(torch.float32)


def index_of_placeholder(old_log_probs: Tensor) -> int | None:
    """Return the index that `placeholders` put in a sample's old log-probs. Real ones give None, even if NaN."""
    import torch

    if not len(old_log_probs) or old_log_probs.dtype is not torch.float32:
        return None
    bits = int(old_log_probs[-1:].contiguous().view(torch.int32))
    return (bits & PAYLOAD) - 1 if QUIET_NAN < bits < QUIET_NAN + PAYLOAD else None


def checksum(log_probs: Tensor) -> int:
    """Return a number that tells one sample's log-probs from any others."""
    return zlib.crc32(log_probs.detach().float().cpu().contiguous().numpy().data)


@dataclass
class OldLogProbs:
    """What a rank knows about which samples are on-policy, and the values that it owes the driver."""

    computed_here: set[int] = field(default_factory=set)  # checksums, from log-prob passes with the current weights
    computed_anywhere: set[int] = field(default_factory=set)  # those of all DP ranks, during a training pass
    may_get_placeholders: bool = False  # from the driver's question until it collects the real values
    weights_have_moved: bool = False  # since that question
    has_placeholders: bool = False  # the current pass, on any rank
    for_driver: dict[int, Outputs] = field(default_factory=dict)  # by index into its batch

    def forget(self) -> None:
        """Note that the weights have changed, so that no log-probs computed so far are on-policy."""
        self.computed_here, self.weights_have_moved = set(), True

    def expect_placeholders(self) -> None:
        """Note that the driver has decided to send placeholders in the coming update."""
        self.may_get_placeholders, self.weights_have_moved, self.for_driver = True, False, {}

    def hand_over(self) -> dict[int, Outputs]:
        """Return the real values of the placeholders, on the host, and stop expecting any."""
        kept, self.for_driver, self.may_get_placeholders = self.for_driver, {}, False
        return {
            index: {name: values.to("cpu", copy=True).float() for name, values in outputs.items()}
            for index, outputs in kept.items()
        }

    def begin_pass(self, adapter: BatchAdapter, micro_batches: list[MicroBatch]) -> None:
        """Look for placeholders in a training pass. Raise an error if the weights have moved since they were sent."""
        olds = (old for batch in micro_batches if self.may_get_placeholders for old in adapter.old_log_probs(batch))
        self.has_placeholders, self.computed_anywhere = (
            any(index_of_placeholder(old) is not None for old in olds),
            set(),
        )
        if self.has_placeholders and self.weights_have_moved:
            raise UnsupportedError(
                "a sample came to a later optimizer step than foreseen. Set skip.old_log_probs=False."
            )

    def remember(self, adapter: BatchAdapter, results: list[object], micro_batches: list[MicroBatch]) -> None:
        """Keep the checksums of a log-prob pass's results, by which training will recognise on-policy samples."""
        for result, micro_batch in zip(results, micro_batches, strict=False):
            self.computed_here.update(map(checksum, adapter.response_log_probs(result, micro_batch)))

    def on_policy_samples(self, adapter: BatchAdapter, micro_batch: MicroBatch) -> dict[int, int | None]:
        """Return the positions of the samples whose old log-probs come from the current weights.

        Each maps to its index in the driver's batch if it has a placeholder, and otherwise to None.
        """
        on_policy: dict[int, int | None] = {}
        if self.has_placeholders or self.computed_anywhere:
            for index, old in enumerate(adapter.old_log_probs(micro_batch)):
                driver_index = index_of_placeholder(old) if self.has_placeholders else None
                if driver_index is not None or checksum(old) in self.computed_anywhere:
                    on_policy[index] = driver_index
        return on_policy

    def substitute(
        self, adapter: BatchAdapter, micro_batch: MicroBatch, outputs: list[Outputs], tolerance: float
    ) -> MicroBatch:
        """Return a copy of the micro-batch in which each on-policy sample's old log-probs are its new ones."""
        on_policy, copy = self.on_policy_samples(adapter, micro_batch), adapter.copy(micro_batch)
        if not on_policy or LOG_PROBS not in outputs[0]:  # a critic has none, nor has pure distillation
            return copy
        olds, spans = adapter.old_log_probs(copy), adapter.response_spans(micro_batch)
        for index, driver_index in on_policy.items():
            new = outputs[index][LOG_PROBS].detach()[spans[index]]
            old = olds[index][len(olds[index]) - len(new) :]
            if driver_index is None:  # more than rounding means that this is another policy after all
                old.copy_(new.where((new - old).abs().mean() <= tolerance, old))
            else:
                olds[index].zero_()
                old.copy_(new)
        return copy

    def keep_for_driver(
        self, adapter: BatchAdapter, micro_batch: MicroBatch, outputs: list[Outputs], estimated: Collection[int] = ()
    ) -> None:
        """Keep the response's outputs of each sample with a placeholder. Estimated log-probs are not passed on."""
        if self.has_placeholders:
            spans = adapter.response_spans(micro_batch)
            for index, driver_index in self.on_policy_samples(adapter, micro_batch).items():
                if driver_index is not None:
                    names = (ENTROPY,) if index in estimated else (ENTROPY, LOG_PROBS)
                    self.for_driver[driver_index] = {
                        name: outputs[index][name].detach()[spans[index]] for name in names
                    }
