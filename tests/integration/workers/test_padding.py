"""The tokens that the model really gets in a micro-batch, against what `pack` and `autotune` count."""

import copy
import inspect
from dataclasses import asdict, replace

import pytest
import torch

from rlpatch.planning.padding import PaddedRows
from rlpatch.trainers import padding
from tests.harness.layout import Layout
from tests.harness.rollouts import make_rollouts
from tests.integration.workers.checks import (
    EXACT,
    FROZEN,
    LEGACY,
    NO_SPENDING,
    assert_same_learning,
    for_actor_and_ref,
    layout,
    setting,
    token_budget,
)
from tests.integration.workers.micro_batches import is_real_pass
from tests.support import RELEASE, TRAINER, claimed, events, slow_unless_newest

pytestmark = [
    claimed("`balance`, `pack` and `overlap`"),
    pytest.mark.skipif(LEGACY, reason="the legacy workers' loss depends on the packing"),
]
UNPACKED = (
    (*for_actor_and_ref("megatron.use_remove_padding=False"), setting("model.use_remove_padding=False", ""))
    if TRAINER == "verl"
    else ("trainer.remove_microbatch_padding=false",)
)
BUCKETS = [setting(f"actor.megatron.{option}", "") for option in ("pad_to_length=True", "pad_to_length_bucket=96")]
only_newest_verl = pytest.mark.skipif(TRAINER != "verl" or RELEASE.version.release < (0, 9), reason="verl 0.9 has it")
trained_on = []


def watch_tokens():
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.models.gpt import GPTModel

    # Older ones cache a table for each of 32 lengths. Any real job fills that, but in one step it is luck.
    RotaryEmbedding.forward = inspect.unwrap(RotaryEmbedding.forward)

    def note(decoder, _, kwargs):
        shares = decoder.config.tensor_model_parallel_size if decoder.config.sequence_parallel else 1
        if torch.is_grad_enabled() and is_real_pass():
            trained_on.append(kwargs["hidden_states"].shape[:2].numel() * shares)

    init = GPTModel.__init__

    def watched(self, *args, **kwargs):
        init(self, *args, **kwargs)
        self.decoder.register_forward_pre_hook(note, with_kwargs=True)

    GPTModel.__init__ = watched


def tokens_and_peak(*_):
    return trained_on, torch.cuda.max_memory_allocated()


@slow_unless_newest
@pytest.mark.parametrize(
    ("overrides", "tp"),
    [
        pytest.param(UNPACKED, 1, id="rectangles", marks=pytest.mark.slow),
        pytest.param(BUCKETS, 1, id="buckets", marks=[only_newest_verl, pytest.mark.slow]),
        pytest.param((), 2, id="filler samples", marks=pytest.mark.skipif(TRAINER != "skyrl", reason="only SkyRL's")),
    ],
)
def test_only_stock_passes_the_budget(train, overrides, tp):
    budget, options = 240 if tp == 1 else 135, {"steps": 1, "before": watch_tokens, "after": tokens_and_peak}
    shape = layout(FROZEN, token_budget(budget), *overrides, tp=tp)
    stock, patched = (
        train(shape, flags, device=1 << 40, **options)
        for flags in (None, NO_SPENDING | {"logits": False, "verify": False})
    )
    (stock_tokens, stock_peak), (tokens, peak) = stock.ranks[0].extra, patched.ranks[0].extra
    print(f"{RELEASE}: up to {max(stock_tokens)} and {max(tokens)} tokens, and {stock_peak} and {peak} bytes")
    assert_same_learning(stock, patched)
    assert max(tokens) <= budget < max(stock_tokens)
    assert peak <= stock_peak
    if not (TRAINER == "skyrl" and overrides):  # there the logits are wider than what the decoder gets
        counted = [event["figures"]["tokens"] for event in events(patched.folder, "pass") if event["label"] == "train"]
        assert max(counted) == max(tokens)


@pytest.mark.slow
def test_autotune_alone_finds_a_budget_for_padded_rows(train):
    shape = Layout(overrides=(FROZEN, token_budget(600), *UNPACKED))
    options = {"batches": [make_rollouts(0)] * 5, "vocabulary": 4096, "after": tokens_and_peak}
    size = 1.01 * train(shape, device=1 << 40, **options).ranks[0].extra[1]
    run = train(shape, EXACT | {"autotune": {"target": 0.7}}, device=size, **options)
    peaks = [event["figures"]["peak"] for event in events(run.folder, "pass") if event["label"] == "train"]
    assert peaks[-1] < 0.72 * size < peaks[0]


def fp8_sizes(trainer, _):
    """Return a micro-batch's size under FP8 by the trainer's own code, and by rlpatch's. Nothing runs in FP8."""
    from rlpatch.trainers.megatron import sites as megatron

    lengths = [5, 300, 17]
    if TRAINER == "verl":
        from verl.models.mcore.util import preprocess_thd_engine

        engine = trainer.worker.actor.engine
        ids = torch.nested.nested_tensor([torch.ones(n, dtype=torch.long) for n in lengths], layout=torch.jagged)
        config = copy.copy(megatron.config_of(engine.module))
        vars(config)["fp8"] = "hybrid"  # the rehearsal would undo an assignment
        real = preprocess_thd_engine(ids, use_fp8_padding=True)[0]
        added = padding.of_verl_megatron(engine.engine_config, config, ids)
    else:
        from skyrl.backends.skyrl_train.distributed.megatron.megatron_utils import preprocess_packed_seqs

        mask = torch.arange(300) < torch.tensor(lengths)[:, None]
        config = copy.copy(megatron.config_of(trainer.worker.actor_module))
        vars(config)["fp8"] = "hybrid"  # the rehearsal would undo an assignment
        real = preprocess_packed_seqs(mask.long(), mask, fp8_enabled=True)[0]
        added = padding.of_skyrl(trainer.worker.model, config, {})
    padded = PaddedRows(lengths, **asdict(added))
    return (
        real.numel(),
        padded.sizes([[0, 1, 2]])[0],
        replace(padded, alignment=16, total_multiple=1).sizes([[0, 1, 2]])[0],
    )


@pytest.mark.slow
def test_fp8_padding_is_the_trainers_own(train):
    real, counted, by_sixteens = train(layout(tp=2), batches=[make_rollouts(0)], after=fp8_sizes).ranks[0].extra
    assert counted == real
    assert by_sixteens < real or str(RELEASE) == "skyrl 0.3.0"
