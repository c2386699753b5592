import gc
from collections import Counter

import pytest

from tests.harness.rollouts import make_rollouts
from tests.integration.workers.checks import (
    ENGINE_WORKERS_OF_0_7,
    STRICT,
    assert_every_patch_ran,
    assert_identical,
    assert_leak_is_fixed,
    for_actor_and_ref,
    layout,
)
from tests.support import RELEASE, TRAINER, claimed, events, with_model

TRAINING_PHASES = {"forward", "backward", "grad_norm", "optimizer", "log_prob"}
TOKENS = sum(make_rollouts(seed).tokens for seed in range(2))


@pytest.fixture(scope="module")
def pipelined(train):
    often = STRICT | {"gc": {"every": 1}, "allocator": {"every": 1}}
    heap = {"before": gc.unfreeze, "after": lambda *_: len(gc.get_objects())}
    return [train(layout(pp=2), flags, **heap) for flags in (None, often)]


@claimed("Megatron workers")
def test_training_is_identical_and_every_patch_ran(pipelined):
    assert_identical(*pipelined)
    assert_every_patch_ran(pipelined[1])


@claimed("`logits`, `gc`, `allocator` and `autotune`")
def test_collections_skip_the_start_up_heap_and_every_rank_tidies_up_after_a_step(pipelined):
    for before, after in zip(*(run.ranks for run in pipelined), strict=True):
        assert after.extra < before.extra / 20
    scheduled = [event for event in events(pipelined[1].folder, "gc") if event["label"] == "scheduled"]
    assert list(Counter(event["process"] for event in scheduled).values()) == [1, 1]  # the first step froze instead
    assert len({event["process"] for event in events(pipelined[1].folder, "cleanup")}) == 2


@claimed("mbridge")
def test_mbridge_leaks_only_when_stock(pipelined):
    assert_leak_is_fixed(*pipelined)


@pytest.mark.skipif(TRAINER != "skyrl", reason="verl has no guard")
def test_skyrls_own_guard_is_named(pipelined):
    stock, patched = pipelined
    assert set(stock.ranks[0].hooks) == {0}
    leak = patched.report["patches"]["autograd_leak"]
    assert leak["state"] == "not_needed"
    assert "SkyRL runs dist.broadcast under no_grad" in leak["reason"]


@claimed("Megatron workers")
def test_each_rank_reports_its_position_phases_and_tokens(pipelined):
    ranks = with_model(pipelined[1].report)
    assert [(rank["rank"], rank["dp"], rank["tp"], rank["pp"]) for rank in ranks] == [(0, 0, 0, 0), (1, 0, 0, 1)]
    for rank in ranks:
        assert {name for name, s in rank["phases"].items() if s > 0} >= TRAINING_PHASES | {"grad_sync", "pipeline"}
        assert rank["wait"]["pipeline"] == rank["phases"]["pipeline"]
        assert rank["tokens"] == TOKENS
        assert rank["micro_batches"] >= 4
        assert rank["memory"]["host"] > 100 << 20


@pytest.mark.slow
@claimed("Offload")
def test_offload_is_timed_and_changes_nothing(train):
    shape = layout(dp=2, offload=True)
    patched = train(shape, STRICT, steps=1)
    assert_identical(train(shape, steps=1), patched)
    ranks = with_model(patched.report)
    assert [(rank["dp"], "offload" in rank["phases"], "forward" in rank["wait"]) for rank in ranks] == [
        (0, True, False),
        (1, True, False),
    ]


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(for_actor_and_ref("megatron.use_mbridge=False"), marks=claimed("verl's own exporter"), id="own"),
        pytest.param(
            for_actor_and_ref("megatron.vanilla_mbridge=False"),
            marks=[claimed("Megatron-Bridge under verl"), pytest.mark.slow],
            id="Megatron-Bridge",
        ),
        pytest.param(
            ENGINE_WORKERS_OF_0_7,
            marks=claimed("Engine workers beside the legacy ones"),
            id="engine workers",
        ),
    ],
)
def test_other_exporters_and_workers_leak_only_when_stock(train, overrides):
    stock, patched = train(layout(*overrides, pp=2)), train(layout(*overrides, pp=2), STRICT)
    assert_leak_is_fixed(stock, patched)
    assert_identical(stock, patched)
    assert_every_patch_ran(patched)
    assert set(with_model(patched.report)[0]["phases"]) >= TRAINING_PHASES


@pytest.mark.slow
@claimed("FSDP and FSDP2 workers")
@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp"])
def test_fsdp_is_timed_and_identical(train, strategy):
    shape = layout(*for_actor_and_ref(f"strategy={strategy}"), dp=2)
    patched = train(shape, STRICT, steps=1)
    assert_identical(train(shape, steps=1), patched)
    assert_every_patch_ran(patched)
    ranks = with_model(patched.report)
    assert [rank["dp"] for rank in ranks] == [0, 1]
    assert sum(rank["tokens"] for rank in ranks) == make_rollouts(0).tokens
    assert all(set(rank["phases"]) >= TRAINING_PHASES and rank["micro_batches"] >= 2 for rank in ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "experts"),
    [
        pytest.param({"tp": 2}, 0, marks=claimed("Megatron workers"), id="tp"),
        pytest.param({"dp": 2, "pp": 2}, 0, marks=claimed("Megatron workers"), id="dp and pp"),
        pytest.param({"dp": 2}, 4, marks=claimed("MoE"), id="moe"),
    ],
)
def test_other_layouts_are_identical(train, shape, experts):
    patched = train(layout(**shape), STRICT, experts=experts)
    assert_identical(train(layout(**shape), experts=experts), patched)
    assert_every_patch_ran(patched)
    positions = {(rank["dp"], rank["tp"], rank["pp"]) for rank in with_model(patched.report)}
    assert len(positions) == layout(**shape).ranks


@pytest.mark.slow
@claimed("Checkpoints")
def test_a_resumed_checkpoint_repeats_the_step_that_followed_it(train):
    def save_step_resume_step(trainer, folder):
        trainer.save(folder / "checkpoint")
        first = trainer.step(make_rollouts(9))
        trainer.load(folder / "checkpoint")
        return first.log_probs.tolist(), trainer.step(make_rollouts(9)).log_probs.tolist()

    # With mbridge, verl 0.5.0 cannot load what it saves.
    overrides = for_actor_and_ref("megatron.use_mbridge=False") if str(RELEASE) == "verl 0.5.0" else ()
    patched = train(layout(*overrides, dp=2), STRICT, steps=1, after=save_step_resume_step)
    first, resumed = patched.ranks[0].extra
    assert resumed == first
    assert all(rank["phases"]["checkpoint"] > 0 for rank in with_model(patched.report))
