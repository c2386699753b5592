"""Adapt SkyRL's micro-batches to the batch pipeline. They are dicts of left-padded tensors and of ragged containers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlpatch.batching.interfaces import (
    ENTROPY,
    LOG_PROBS,
    ForwardStep,
    Loss,
    LossResult,
    MicroBatch,
    Sample,
    SampleInfo,
)
from rlpatch.batching.objections import unknown_code
from rlpatch.core import Incompatible, origins
from rlpatch.core.bindings import swapped
from rlpatch.trainers import known_code, results
from rlpatch.trainers.skyrl import outputs as loss_inputs
from rlpatch.trainers.skyrl.outputs import WRAPPER
from rlpatch.trainers.torch import on_device

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from skyrl.train.config import TrainerConfig
    from torch import Tensor

    from rlpatch.batching.interfaces import Outputs

IMAGES = ("pixel_values", "image_grid_thw")


@dataclass(frozen=True)
class Dicts:
    """SkyRL's implementation of `rlpatch.batching.interfaces.BatchAdapter`.

    The policy loss is a plain sum. The KL is a mean over a micro-batch's samples, and the entropy over its tokens.
    """

    training: bool
    config: TrainerConfig
    blocker: Incompatible | None = None  # to replaying the loss
    reads_whole_window: bool = False  # also the prompts' log-probs within the width of the longest response
    computes_entropy = True

    def describe(self, micro_batch: MicroBatch) -> list[SampleInfo]:
        """Return each sample's info. In training that says whether it is masked, and whether it is zero-advantage."""
        lengths, responses = micro_batch["attention_mask"].sum(-1).tolist(), self._response_lengths(micro_batch)
        if not self.training:
            return list(map(SampleInfo, lengths, responses))
        mask = micro_batch["loss_mask"] != 0
        is_masked, is_zero = ~mask.any(-1), ~(mask & (micro_batch["advantages"] != 0)).any(-1)
        return list(map(SampleInfo, lengths, responses, is_masked.tolist(), is_zero.tolist()))

    def _window_lengths(self, micro_batch: MicroBatch) -> list[int]:
        """Return how many log-probs SkyRL returns for each sample: up to the width of the longest response."""
        return list((micro_batch["attention_mask"].sum(-1) - 1).clamp(0, micro_batch["num_actions"]).tolist())

    def _response_lengths(self, micro_batch: MicroBatch) -> list[int]:
        window = self._window_lengths(micro_batch)
        if self.reads_whole_window or not self.training:
            return window
        masks = [mask != 0 for key in ("loss_mask", "response_mask") if (mask := micro_batch.get(key)) is not None]
        return list(map(min, ((masks[0] | masks[-1]).cumsum(-1) > 0).sum(-1).tolist(), window))

    def token_ids(self, micro_batch: MicroBatch) -> list[NDArray[Any]]:
        """Return each sample's `sequences` under its attention mask."""
        ids, attended = (micro_batch[key].cpu().numpy() for key in ("sequences", "attention_mask"))
        return [row[mask.astype(bool)] for row, mask in zip(ids, attended, strict=True)]

    def images(self, micro_batch: MicroBatch) -> list[Mapping[str, Tensor]]:
        """Return each sample's pixels and grid, or nothing for a batch of text."""
        images = {key: micro_batch[key].tensors for key in IMAGES if micro_batch.get(key) is not None}
        return [dict(zip(images, row, strict=True)) for row in zip(*images.values(), strict=True)]

    def split(self, micro_batch: MicroBatch, count: int) -> list[Sample]:
        """Return the samples. In training, each has the weights that this micro-batch gives a sample and a token."""
        size = len(micro_batch["sequences"])
        columns = {key: value for key, value in micro_batch.items() if hasattr(value, "__len__")}
        origin: dict[str, Any] = {"shared": {key: value for key, value in micro_batch.items() if key not in columns}}
        if self.training:
            real = max(micro_batch.get("num_real_microbatches", count), 1)
            origin |= {"sample": 1 / (real * size), "token": 1 / (real * max(float(micro_batch["loss_mask"].sum()), 1))}
        return [
            Sample({key: column[index : index + 1] for key, column in columns.items()}, origin) for index in range(size)
        ]

    def collate(self, samples: list[Sample], count: int, like: MicroBatch, *, is_whole: bool = False) -> MicroBatch:
        """Concatenate the samples into a micro-batch. A repacked one also gets the new count of micro-batches."""
        import torch

        joined, device = dict(samples[0].origin["shared"]), like["sequences"].device
        for key, first in samples[0].fields.items():
            concatenate = torch.cat if isinstance(first, torch.Tensor) else type(first).cat
            joined[key] = concatenate([sample.fields[key].to(device) for sample in samples])
        if self.training and not is_whole:
            joined |= {"num_microbatches": count, "num_real_microbatches": count}
        return joined

    def copy(self, micro_batch: MicroBatch) -> MicroBatch:
        """Return a shallow copy of the micro-batch, with its tensors on the device."""
        tensor = sys.modules["torch"].Tensor
        return {key: on_device(value) if isinstance(value, tensor) else value for key, value in micro_batch.items()}

    @contextlib.contextmanager
    def stock_weights(self, samples: list[Sample], count: int) -> Iterator[None]:
        """Return a context in which the loss's `masked_mean` uses the weights that `split` recorded."""
        module = sys.modules[WRAPPER]
        stock_mean = module.masked_mean

        def mean(values: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
            weights = values.new_tensor(
                [count * sample.origin["token" if dim is None else "sample"] for sample in samples]
            )
            if dim is None:
                return ((values * mask).sum(-1) * weights).sum()
            return stock_mean(values, mask, dim) * weights * len(samples)

        with swapped(module, "masked_mean", mean):
            yield

    def num_counted_tokens(self, micro_batch: MicroBatch) -> int:
        """Return `num_tokens_local`, which SkyRL's loss gives Megatron."""
        return int(micro_batch["num_tokens_local"])

    def replay_blocker(self, loss: Loss, output: Tensor, micro_batch: MicroBatch) -> Incompatible | None:
        """Return an objection unless the loss gets its log-probs from the logits as a known release does."""
        if not (isinstance(loss, functools.partial) and inspect.isfunction(loss.func) and "data" in loss.keywords):
            return unknown_code("the forward step returns its loss in a form that rlpatch does not know")
        if not known_code.is_known(loss.func.__code__, known_code.LOGITS):
            return unknown_code(f"{origins.name_of(loss.func)} uses the logits in a way that rlpatch does not know")
        return self.blocker

    def outputs(self, loss: Loss, output: Tensor, micro_batch: MicroBatch) -> list[Outputs]:
        """Compute each sample's log-probs and entropy from the logits, by the first part of SkyRL's loss."""
        log_probs, entropy = loss_inputs.from_logits(loss, output, self.config)
        return [
            {LOG_PROBS: sample_log_probs, ENTROPY: sample_entropy}
            for sample_log_probs, sample_entropy in zip(log_probs.unbind(), entropy.unbind(), strict=True)
        ]

    def evaluate(self, loss: Loss, micro_batch: MicroBatch, outputs: list[Outputs]) -> tuple[Any, ...]:
        """Call the rest of SkyRL's loss on the samples' log-probs and entropy."""
        import torch

        log_probs, entropy = (torch.stack([sample[name] for sample in outputs]) for name in (LOG_PROBS, ENTROPY))
        return loss_inputs.call_loss(loss, micro_batch, log_probs, entropy)

    def output_lengths(self, micro_batch: MicroBatch) -> list[int]:
        """Return the padded width less one for each sample, since its last token predicts nothing."""
        return [micro_batch["sequences"].shape[1] - 1] * len(micro_batch["sequences"])

    def response_spans(self, micro_batch: MicroBatch) -> list[slice]:
        """Return the positions that predict each response. Samples are left-padded, so all end together."""
        end = micro_batch["sequences"].shape[1] - 1
        return [slice(end - length, end) for length in self._response_lengths(micro_batch)]

    def old_log_probs(self, micro_batch: MicroBatch) -> list[Tensor]:
        """Return a view of each sample's `old_action_log_probs`, or nothing if the micro-batch has none."""
        return self._tails(micro_batch.get("old_action_log_probs"), self._window_lengths(micro_batch))

    def with_entropy(self, forward_step: ForwardStep) -> ForwardStep:
        """Return the forward step as it is, since `outputs` always computes the entropy."""
        return forward_step

    def response_log_probs(self, result: LossResult, micro_batch: MicroBatch) -> list[Tensor]:
        """Return each sample's log-probs from a forward-only result, or from a training one's `loss_fn_outputs`."""
        import torch

        if not self.training:
            return self._tails(result[LOG_PROBS], self._response_lengths(micro_batch))
        return [torch.tensor(sample.get("logprobs", [])) for sample in result.get("loss_fn_outputs", ())]

    def _tails(self, rows: Tensor | None, lengths: list[int]) -> list[Tensor]:
        return [] if rows is None else [row[len(row) - length :] for row, length in zip(rows, lengths, strict=True)]

    def split_result(self, result: LossResult, count: int) -> list[list[Tensor]]:
        """Return each sample's rows of the tensors in a forward-only result."""
        return results.split_result(result, count)

    def join_results(self, like: LossResult, by_sample: list[list[list[Tensor] | None]]) -> list[LossResult]:
        """Rebuild the results of stock's micro-batches from their samples' rows."""
        return results.join_results(like, by_sample)
