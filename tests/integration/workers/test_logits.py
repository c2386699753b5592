"""The memory between a model's logits and their gradient, inside the real workers."""

import gc

import pytest
import torch

from rlpatch.tools.rehearsal.cpu import memory
from rlpatch.tools.rehearsal.ranks import RankFailedError
from tests.harness.layout import Layout
from tests.integration.workers.checks import (
    FROZEN,
    OLDEST,
    ONLY_LOGITS,
    assert_same_learning,
    for_actor_and_ref,
    gradient_gap,
    setting,
    token_budget,
)
from tests.support import NEWEST, RELEASE, TRAINER, claimed, slow_unless_newest

pytestmark = claimed("`logits`, `gc`, `allocator` and `autotune`")
VOCABULARY = 4096
# With an entropy loss, stock verl 0.5.0 crashes on Megatron.
ENTROPY = setting(f"actor.entropy_coeff={0 if OLDEST else 0.05}", "algorithm.use_entropy_loss=true")
WARM = setting("rollout.temperature=0.7", "algorithm.temperature=0.7")
extras = []


def watch_the_head():
    def on_output(module, _, output):
        logits = output[0] if isinstance(output, tuple) else output
        is_head = "Linear" in type(module).__name__ and logits.shape[-1] >= VOCABULARY // 2
        if is_head and logits.requires_grad:
            live = memory.counter()
            size, base, live.peak = logits.nbytes, live.allocated, live.allocated
            logits.register_hook(lambda _: extras.append((live.peak - base) / size))

    gc.disable()  # the saving must not rest on a lucky collection
    torch.nn.modules.module.register_module_forward_hook(on_output)


def compare(train, *overrides, watch=watch_the_head, **shape):
    """Stock and patched, each with its worst extra memory in logits tensors."""
    layout = Layout(**shape, overrides=(FROZEN, ENTROPY, WARM, token_budget(2048), *overrides))
    options = {"steps": 1, "vocabulary": VOCABULARY, "device": 1 << 40, "before": watch}
    runs = [train(layout, flags, after=lambda *_: extras, **options) for flags in (None, ONLY_LOGITS)]
    before, after = (max(extra for rank in run.ranks for extra in rank.extra) for run in runs)
    print(f"{RELEASE} {shape} {overrides}: extra {before:.2f} -> {after:.3f}, gap {gradient_gap(*runs):.1e}")
    return *runs, before, after


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=() if NEWEST else pytest.mark.slow)])
def test_megatron_needs_no_copy_and_learns_the_same(train, tp):
    stock, patched, before, after = compare(train, tp=tp)
    assert before > 1.9
    assert after < 0.1
    assert_same_learning(stock, patched)
    assert patched.report["patches"]["logits"]["state"] == "applied"


@pytest.mark.slow
def test_a_model_with_a_forward_of_its_own_hands_over_its_logits_too(train):
    def bypass_the_patched_forward():
        from megatron.core.models.gpt import GPTModel

        init, forward = GPTModel.__init__, GPTModel.forward

        def with_own_forward(self, *args, **kwargs):
            init(self, *args, **kwargs)
            self.forward = forward.__get__(self)

        GPTModel.__init__ = with_own_forward
        watch_the_head()

    stock, patched, before, after = compare(train, watch=bypass_the_patched_forward)
    assert after < 0.1 < 1.9 < before
    assert_same_learning(stock, patched)


@pytest.mark.slow
@pytest.mark.skipif(not OLDEST, reason="later releases clone the logits first")
def test_an_entropy_loss_no_longer_crashes(train):
    layout = Layout(overrides=(setting("actor.entropy_coeff=0.05", ""),))
    with pytest.raises(RankFailedError, match="modified by an inplace operation"):
        train(layout, steps=1)
    assert train(layout, ONLY_LOGITS, steps=1).ranks[0].steps[0].grad_norm > 0


@pytest.mark.slow
def test_with_a_pipeline_only_the_last_stage_has_logits(train):
    stock, patched, _, after = compare(train, pp=2)
    assert after < 0.1
    assert_same_learning(stock, patched)
    assert [rank.patches["logits"].state for rank in patched.ranks] == ["not_needed", "applied"]


@pytest.mark.slow
@pytest.mark.skipif(OLDEST, reason="it only trains in bf16")
def test_a_bf16_models_logits_are_never_cast_to_fp32(train):
    bf16 = for_actor_and_ref("megatron.dtype=bfloat16") if TRAINER == "verl" else ["trainer.bf16=true"]
    if TRAINER == "skyrl":
        optimizer = "trainer.policy.megatron_config.optimizer_config_kwargs"
        bf16 += [f"{optimizer}.bf16=true", f"{optimizer}.params_dtype=bfloat16"]
    stock, patched, before, after = compare(train, *bf16)
    assert before > 6
    assert after < 0.1
    assert gradient_gap(stock, patched) < 3e-2


@pytest.mark.slow
@pytest.mark.skipif(TRAINER != "skyrl", reason="verl's padded Megatron batches need Transformer Engine's mask")
def test_skyrl_without_packing(train):
    stock, patched, before, after = compare(train, "trainer.remove_microbatch_padding=false")
    assert before > 2
    assert after < 1.1  # GPTModel's own transpose, before it hands them over
    assert_same_learning(stock, patched)
    assert patched.ranks[0].patches["logits"].state == "applied"


@claimed("FSDP and FSDP2 workers")
@slow_unless_newest
@pytest.mark.parametrize(
    "overrides",
    [
        [],
        pytest.param(["++actor_rollout_ref.model.use_remove_padding=False"], marks=pytest.mark.slow),
        pytest.param(for_actor_and_ref("entropy_checkpointing=True"), marks=pytest.mark.slow),
        pytest.param(for_actor_and_ref("strategy=fsdp"), marks=pytest.mark.slow),
    ],
    ids=["default", "padded", "checkpointed entropy", "FSDP 1"],
)
def test_fsdp_needs_no_copy(train, overrides):
    entropy = "++actor_rollout_ref.actor.entropy_coeff=0.05"  # verl 0.5 fails with it only on Megatron
    stock, patched, before, after = compare(train, *for_actor_and_ref("strategy=fsdp2"), entropy, *overrides, dp=2)
    assert before > 2
    assert after < 0.1
    assert gradient_gap(stock, patched) < 3e-2  # these run in bf16
    assert patched.report["patches"]["logits"]["state"] == "applied"


@pytest.mark.slow
@pytest.mark.skipif(OLDEST, reason="its fused head needs Triton")
def test_a_fused_head_is_left_alone(train):
    fused = ["trainer.fused_lm_head_logprob=true"]
    if TRAINER == "verl":
        fused = [*for_actor_and_ref("strategy=fsdp"), "++actor_rollout_ref.model.use_fused_kernels=True"]
    layout = Layout(overrides=tuple(fused))
    stock, patched = train(layout, steps=1), train(layout, ONLY_LOGITS, steps=1)
    assert gradient_gap(stock, patched) == 0
    outcome = patched.ranks[0].patches["logits"]
    assert (outcome.state, outcome.reason) == ("not_needed", "a fused head is on")
