"""One policy-gradient pass through Megatron's own schedule, and the sites at which the real patches attach to it."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.model import uses_transformer_engine
from rlpatch import seams
from rlpatch.batching.interfaces import LOG_PROBS, BudgetSetting, PassContext, Sample, SampleInfo
from rlpatch.core import LivePatch, Site, Upstream, UpstreamCall
from rlpatch.core.engine import Engine
from rlpatch.core.patch import with_hosts
from rlpatch.patches import PATCHES
from rlpatch.trainers import MEGATRON, TORCH
from rlpatch.trainers.logits_readers import parallel_log_probs, reader
from rlpatch.trainers.megatron.model import MegatronModel

ROWS_PER_MICRO_BATCH = 8


MicroBatch = list[Sample]  # each has `tokens`, and `advantages` for its response


def log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    return -tensor_parallel.vocab_parallel_cross_entropy(logits, labels)


def train(model: Any, samples: list[Sample]) -> None:
    parts = [samples[start : start + ROWS_PER_MICRO_BATCH] for start in range(0, len(samples), ROWS_PER_MICRO_BATCH)]
    model.zero_grad_buffer()
    get_forward_backward_func()(
        forward_step_func=_forward,
        data_iterator=iter([Lists().collate(own, len(parts), own) for own in parts]),
        model=[model],
        num_microbatches=len(parts),
        seq_length=1,
        micro_batch_size=1,
        forward_only=False,
    )


def _forward(iterator: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
    micro_batch = next(iterator)
    lengths = Lists().output_lengths(micro_batch)
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    tokens = torch.cat([sample.fields["tokens"] for sample in micro_batch])[None].cuda()
    if uses_transformer_engine(model.config.params_dtype):  # torch's attention reads them on the host
        bounds = bounds.cuda()
    packed = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=max(lengths), max_seqlen_kv=max(lengths))
    logits = model(tokens, None, None, packed_seq_params=packed)
    return log_probs(logits, tokens.roll(-1, 1))[0], functools.partial(_loss, data=micro_batch)


def _loss(output: Tensor, data: MicroBatch) -> tuple[Tensor, dict[str, float]]:
    """Megatron divides each loss by the number of micro-batches."""
    weights = [
        functional.pad(own.fields["advantages"], (span.start, 1)) for own, span in zip(data, _spans(data), strict=True)
    ]
    return -(output * torch.cat(weights).to(output.device)).sum() * data[0].origin["count"], {}


def _spans(micro_batch: MicroBatch) -> list[slice]:
    sizes = ((len(own.fields["tokens"]) - 1, len(own.fields["advantages"])) for own in micro_batch)
    return [slice(end - response, end) for end, response in sizes]


class Lists:
    """The part of `rlpatch.batching.interfaces.BatchAdapter` that a training pass needs."""

    response_spans = staticmethod(_spans)

    def describe(self, micro_batch: MicroBatch) -> list[SampleInfo]:
        fields = [(own.fields["tokens"], own.fields["advantages"]) for own in micro_batch]
        return [SampleInfo(len(tokens), len(gains), is_zero_advantage=not gains.any()) for tokens, gains in fields]

    def token_ids(self, micro_batch: MicroBatch) -> list[Any]:
        return [own.fields["tokens"].numpy() for own in micro_batch]

    def output_lengths(self, micro_batch: MicroBatch) -> list[int]:
        return [len(own.fields["tokens"]) for own in micro_batch]

    def collate(self, samples: list[Sample], count: int, like: object, *, is_whole: bool = False) -> MicroBatch:
        return [Sample(own.fields, {"count": count}) for own in samples]

    def split(self, micro_batch: MicroBatch, count: int = 0) -> list[Sample]:
        return list(micro_batch)

    def stock_weights(self, samples: list[Sample], count: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def outputs(self, loss: Any, output: Tensor, micro_batch: MicroBatch) -> list[dict[str, Tensor]]:
        return [{LOG_PROBS: row} for row in output.split(self.output_lengths(micro_batch))]

    def evaluate(self, loss: Any, micro_batch: MicroBatch, outputs: list[dict[str, Tensor]]) -> tuple[Any, ...]:
        return loss(torch.cat([own[LOG_PROBS] for own in outputs]), data=micro_batch)

    def _nothing(self, *_: object) -> list[Any]:
        return []

    def replay_blocker(self, *_: object) -> None:
        return None

    copy, images, old_log_probs = split, _nothing, _nothing


def _context(call: UpstreamCall) -> PassContext:
    model = call.argument("model")
    budget = BudgetSetting("train", "tokens", 1, functools.partial(sum, map(Tensor.numel, model.parameters())))
    return PassContext(True, budget_setting=budget, adapter=Lists(), model=MegatronModel([model]))


def _pass(call: UpstreamCall) -> seams.Pass:
    return seams.Pass(
        True, sum(len(own.fields["tokens"]) for own in call.argument("samples")), [call.argument("model")]
    )


SITES = {
    **seams.PASS.at(Site(f"{__name__}:train", read=_pass)),
    **seams.BATCH_PASS.at(Site(f"{__name__}:train", read=_context)),
    **seams.SOFTMAX.at(reader(f"{__name__}:log_probs", "", "logits labels", parallel_log_probs)),
}


@contextlib.contextmanager
def patched(folder: str, **options: Mapping[str, Any]) -> Iterator[list[LivePatch[Any]]]:
    """With the patches that are named."""
    defaults = {patch.name: {name: option.default for name, option in patch.options.items()} for patch in PATCHES}
    chosen = [patch for patch in PATCHES if patch.name in options]
    live = [LivePatch(patch, defaults[patch.name] | dict(options[patch.name]), folder=folder) for patch in chosen]
    engine = Engine(with_hosts(live), (TORCH, MEGATRON, Upstream("rlpatch", __name__, SITES)), seams.NESTING)
    engine.start()
    try:
        yield live
    finally:
        engine.stop()
