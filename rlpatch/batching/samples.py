"""Describe this rank's samples, and number them among those of all DP ranks."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from rlpatch.batching import prefix_tree
from rlpatch.batching.exchange import DistinctTensors
from rlpatch.batching.interfaces import BatchAdapter, MicroBatch, SampleInfo

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

IMAGE_SHIFT = 24  # bits, beyond any vocabulary


class RankReport(NamedTuple):
    """What a rank tells the other DP ranks as a pass begins."""

    samples: list[list[tuple[Any, ...]]]  # each `SampleInfo` as a plain tuple, which unpickles several times as fast
    least_width: int  # see `Padding`
    log_prob_checksums: set[int]  # see `OldLogProbs`


@dataclass(frozen=True)
class GlobalBatch:
    """The samples of one pass on all DP ranks."""

    samples: list[SampleInfo]
    stock: list[list[list[int]]]  # each rank's micro-batches, as indices into `samples`

    @classmethod
    def of(cls, reports: Sequence[RankReport]) -> GlobalBatch:
        """Number the samples of all ranks' reports, in the order of the ranks and their micro-batches."""
        numbers = itertools.count()
        samples = [SampleInfo._make(fields) for report in reports for infos in report.samples for fields in infos]
        return cls(
            samples, [[list(itertools.islice(numbers, len(infos))) for infos in report.samples] for report in reports]
        )


def describe(adapter: BatchAdapter, micro_batches: list[MicroBatch], *, with_prefixes: bool) -> list[list[SampleInfo]]:
    """Return the `SampleInfo` of each micro-batch's samples. Only with `with_prefixes` are their tokens hashed."""
    distinct, digests = DistinctTensors(), dict[int, tuple["Tensor", int]]()

    def digest_of(inputs: Mapping[str, Tensor]) -> int:
        import torch

        tensors = [value for _, value in sorted(inputs.items()) if isinstance(value, torch.Tensor) and value.numel()]
        parts = []
        for tensor in map(distinct.first_like, tensors):
            if id(tensor) not in digests:
                digests[id(tensor)] = (
                    tensor,
                    zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data),
                )
            parts.append(digests[id(tensor)][1])
        return zlib.crc32(repr(parts).encode()) if parts else 0

    described = []
    for micro_batch in micro_batches:
        infos = adapter.describe(micro_batch)
        for index, inputs in enumerate(adapter.images(micro_batch)):
            if inputs:
                digest = digest_of(inputs) if with_prefixes else 0
                infos[index] = infos[index]._replace(num_image_patches=_image_patches(inputs), image_digest=digest)
        if with_prefixes:
            hashes = map(prefix_tree.prefix_hashes, sharable_ids(adapter, micro_batch, infos))
            infos = [
                info._replace(prefix_hashes=sample_hashes) for info, sample_hashes in zip(infos, hashes, strict=True)
            ]
        described.append(infos)
    return described


def sharable_ids(adapter: BatchAdapter, micro_batch: MicroBatch, infos: Sequence[SampleInfo]) -> list[NDArray[Any]]:
    """Return each sample's token ids, shifted so that they equal another's only if its images do too."""
    return [
        ids.astype("int64") + (info.image_digest << IMAGE_SHIFT) if info.image_digest else ids
        for ids, info in zip(adapter.token_ids(micro_batch), infos, strict=True)
    ]


def _image_patches(inputs: Mapping[str, Tensor]) -> int:
    """Return the number of image patches in a sample. Later pipeline stages may get grids without pixels."""
    given = {key: value for key, value in inputs.items() if value is not None}
    grids = [int(value.prod(-1).sum()) for key, value in given.items() if key.endswith("grid_thw")]
    return sum(grids or [len(value) for key, value in given.items() if key.startswith("pixel_values")])
