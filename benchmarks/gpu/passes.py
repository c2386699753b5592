"""One policy-gradient pass through Megatron's own schedule, and the sites at which the real patches attach to it."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from rlpatch import seams
from rlpatch.config.launch import Form, Launch
from rlpatch.config.lookup import Release
from rlpatch.config.model import Model
from rlpatch.core import LivePatch, Site, Upstream, UpstreamCall
from rlpatch.core.engine import Engine
from rlpatch.job import Job, Observed
from rlpatch.patches import PATCHES
from rlpatch.planning.regrouping import Outline
from rlpatch.trainers import MEGATRON, TORCH
from rlpatch.trainers.logits_readers import parallel_log_probs, reader
from rlpatch.trainers.megatron.sharing import MegatronModel

ROWS_PER_MICRO_BATCH = 8


@dataclass(frozen=True)
class Sample:
    tokens: Tensor
    scored: int
    weight: float  # its advantage, over the batch's scored tokens


@dataclass(frozen=True)
class MicroBatch:
    samples: list[Sample]
    of: int  # Megatron divides each loss by the number of micro-batches


def log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    return -tensor_parallel.vocab_parallel_cross_entropy(logits, labels)


def train(model: Any, samples: list[Sample]) -> None:
    parts = [samples[start : start + ROWS_PER_MICRO_BATCH] for start in range(0, len(samples), ROWS_PER_MICRO_BATCH)]
    model.zero_grad_buffer()
    get_forward_backward_func()(
        forward_step_func=_forward,
        data_iterator=iter([MicroBatch(each, len(parts)) for each in parts]),
        model=[model],
        num_microbatches=len(parts),
        seq_length=1,
        micro_batch_size=1,
        forward_only=False,
    )


def _forward(iterator: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
    micro_batch = next(iterator)
    lengths = [len(each.tokens) for each in micro_batch.samples]
    bounds, weights = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), torch.zeros(sum(lengths))
    for sample, end in zip(micro_batch.samples, bounds[1:].tolist(), strict=True):
        weights[end - 1 - sample.scored : end - 1] = sample.weight * micro_batch.of
    tokens, weights = torch.cat([each.tokens for each in micro_batch.samples])[None].cuda(), weights.cuda()
    packed = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=max(lengths), max_seqlen_kv=max(lengths))
    logits = model(tokens, None, None, packed_seq_params=packed)
    return log_probs(logits, tokens.roll(-1, 1))[0], lambda output: (-(output * weights).sum(), {})


class Samples:
    """As `rlpatch.seams.Format` asks."""

    def outline(self, micro_batch: MicroBatch) -> list[Outline]:
        return [Outline(len(each.tokens), each.scored, each.scored, not each.weight) for each in micro_batch.samples]

    def tokens(self, micro_batch: MicroBatch) -> list[Any]:
        return [each.tokens.numpy() for each in micro_batch.samples]

    def log_probs(self, output: Tensor, result: object, micro_batch: MicroBatch) -> list[Tensor]:
        rows = output.cpu().split([len(each.tokens) for each in micro_batch.samples])
        return [row[-1 - each.scored : -1] for row, each in zip(rows, micro_batch.samples, strict=True)]

    def split(self, micro_batch: MicroBatch, count: int) -> list[seams.Row]:
        return [seams.Row({"sample": each}, {}) for each in micro_batch.samples]

    def join(self, rows: list[seams.Row], count: int, is_whole: bool, like: object) -> MicroBatch:
        return MicroBatch([row.fields["sample"] for row in rows], count)

    def weighing(self, rows: list[seams.Row], count: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def by_row(self, result: object, rows: int) -> list[None]:
        return [None] * rows

    def as_stock(self, results: list[Any], by_row: object, share: float) -> list[Any]:
        return results


class PlainJob(Job):
    """Its loss is a sum over tokens, so nothing depends on how rows are grouped."""

    megatron = has_known_workers = True
    why_ranks_matter = why_micro_batches_matter = why_dead_rows_matter = why_prefixes_differ = None


def _packing(call: UpstreamCall) -> seams.Packing:
    model = call.argument("model")
    observed = Observed(dp=1, model=Model("", {}), transformer={})
    job = PlainJob(Launch(None, Form.RESOLVED), Release("megatron", None, "installed"), observed=observed)
    budget = seams.BudgetSetting("train", "tokens", 1, functools.partial(sum, map(Tensor.numel, model.parameters())))
    return seams.Packing(job, seams.Padding(), budget, Samples(), None, True, MegatronModel([model]))


def _pass(call: UpstreamCall) -> seams.Pass:
    return seams.Pass(True, sum(len(each.tokens) for each in call.argument("samples")), [call.argument("model")])


SITES = {
    **seams.PASS.at(Site(f"{__name__}:train", read=_pass)),
    **seams.PACKED_PASS.at(Site(f"{__name__}:train", read=_packing)),
    **seams.SCORE.at(reader(f"{__name__}:log_probs", "", "logits labels", parallel_log_probs)),
}


@contextlib.contextmanager
def patched(folder: str, **options: Mapping[str, Any]) -> Iterator[list[LivePatch[Any]]]:
    """With the patches that are named."""
    defaults = {patch.name: {name: each.default for name, each in patch.options.items()} for patch in PATCHES}
    chosen = [each for each in PATCHES if each.name in options]
    live = [LivePatch(each, defaults[each.name] | dict(options[each.name]), folder=folder) for each in chosen]
    engine = Engine(live, (TORCH, MEGATRON, Upstream("rlpatch", __name__, SITES)), seams.NESTING)
    engine.start()
    try:
        yield live
    finally:
        engine.stop()
