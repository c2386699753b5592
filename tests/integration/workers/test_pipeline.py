"""The batch pipeline's guards and costs, and what a GPU would show that a CPU hides. Most run without `verify`."""

import gc
import inspect
from collections import Counter

import pytest
import torch

from rlpatch.batching import pipeline, state
from rlpatch.batching.examination import FLAGS
from rlpatch.batching.execution import Execution
from rlpatch.batching.interfaces import Sample
from rlpatch.config import lookup
from rlpatch.core import votes
from rlpatch.tools.rehearsal.cpu import memory
from tests.harness.rollouts import make_groups, make_rollouts
from tests.integration.workers.checks import (
    BASE,
    FROZEN,
    OLDEST,
    SMOOTH,
    UNVERIFIED,
    assert_same_learning,
    by_rows,
    differing_metrics,
    layout,
    own_code,
    token_budget,
)
from tests.integration.workers.grpo_groups import (
    HALF_ZERO_ADVANTAGE,
    LARGE_BUDGET,
    NO_KL,
    ONE_OPTIMIZER_STEP,
    RECOMPUTE,
    add_expert_bias,
    expert_biases,
    force_dropping,
    force_sharing,
    fraction_computed,
    outcome_of,
    train_stock_and_patched,
    transformer_settings,
)
from tests.integration.workers.micro_batches import UNEVEN, as_they_come, micro_batches, trained_on, watch_micro_batches
from tests.support import NEWEST, RELEASE, TRAINER, claimed

pytestmark = claimed("`skip` and `prefix`")
slow = pytest.mark.slow
only_newest = pytest.mark.skipif(not NEWEST, reason="the edit is in the newest releases' words")
LOSS = {
    "verl": "from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY as losses\nname, key = 'vanilla', 'log_prob'",
    "skyrl": "from skyrl.backends.skyrl_train.utils.ppo_utils import PolicyLossRegistry\n"
    "losses, name, key = PolicyLossRegistry._functions, 'regular', 0",
}[TRAINER]


SHAPES = [
    {"dp": 2},
    *(pytest.param(shape, marks=() if NEWEST else slow) for shape in ({"tp": 2}, {"pp": 2})),
    pytest.param({"dp": 2, "pp": 2}, marks=slow),
]


@pytest.fixture(scope="module", params=SHAPES, ids=str)
def with_skip_and_prefix(train, request):
    """Return a stock and a patched run of a job on which both act."""
    return train_stock_and_patched(train, layout(SMOOTH, NO_KL, LARGE_BUDGET, *BASE, **request.param))


def test_skip_and_prefix_compute_a_fraction_of_the_tokens_for_the_same_gradients(with_skip_and_prefix):
    stock, patched = with_skip_and_prefix
    assert_same_learning(stock, patched)
    assert fraction_computed(stock, patched, "training") < 0.45
    # SkyRL's log-prob pass is told only the width of the longest response, which here covers the prompts too.
    assert fraction_computed(stock, patched, "head") < (1 / 3 if TRAINER == "verl" else 0.55)
    assert [outcome_of(patched, name).state for name in ("skip", "prefix")] == ["applied"] * 2


@pytest.mark.skipif(OLDEST, reason="verl 0.5 keeps its whole old log-prob pass")
def test_skip_and_prefix_compute_fewer_tokens_in_forward_only_passes_too(with_skip_and_prefix):
    assert fraction_computed(*with_skip_and_prefix, "forward_only") < 0.8


def changed_loss(statement):
    """The statement may change `loss`, given the micro-batch's `log_probs`."""
    return lambda: own_code(f"""{LOSS}
def edited(*args, stock=losses[name], **kwargs):
    (loss, metrics), log_probs = stock(*args, **kwargs), (dict(enumerate(args)) | kwargs)[key]
    {statement}
    return loss, metrics
losses[name] = edited
""")


@only_newest
@pytest.mark.parametrize(
    ("statement", "reason", "shape"),
    [
        ("loss = loss * (2 if len(log_probs) == 8 else 1)", "depends on the others", {"dp": 2}),
        pytest.param("loss = loss + log_probs.mean() * (len(log_probs) == 8)", "has a gradient", {"pp": 2}, marks=slow),
        pytest.param("assert len(log_probs) in (1, 2, 4, 8)", "failed on a repacked", {"dp": 2}, marks=slow),
    ],
    ids=["a weight", "a term", "an error"],
)
def test_a_fault_that_the_probe_cannot_see_is_found_before_the_optimizer_steps(train, capfd, statement, reason, shape):
    batches = [make_groups(seed, prompt=8, response=30, dead=0.375) for seed in range(2)]
    job = layout(FROZEN, NO_KL, ONE_OPTIMIZER_STEP, *by_rows(8), **shape)
    stock, patched = train_stock_and_patched(train, job, batches=batches, before=changed_loss(statement))
    assert_same_learning(stock, patched)
    assert reason in patched.ranks[0].patches["skip"].reason
    assert capfd.readouterr().err.count("a pass was run again") == 1


@slow
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("output = MoEAuxLossAutoScaler.apply(output, output.square().mean())", "MoEAuxLossAutoScaler adds"),
        ("output = output - output.mean(0)", "depend on the other samples"),
        ("self.calls = getattr(self, 'calls', 0) + 1; output = output * (1 + self.calls / 50)", "keeps state"),
    ],
    ids=["a loss inside the model", "mixing samples", "state"],
)
def test_an_edited_layer_keeps_stocks_micro_batches(train, change, reason):
    source = f"""
        from megatron.core.transformer.mlp import MLP
        from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

        def forward(self, *args, stock=MLP.forward, **kwargs):
            output, bias = stock(self, *args, **kwargs)
            {change}
            return output, bias

        MLP.forward = forward
    """
    stock, patched = train_stock_and_patched(
        train, layout(FROZEN, NO_KL, LARGE_BUDGET, *BASE, dp=2), before=lambda: own_code(source)
    )
    assert_same_learning(stock, patched)
    assert reason in patched.ranks[0].patches["prefix"].reason


@slow
@pytest.mark.skipif(OLDEST, reason="its Megatron cannot recompute only the MLP")
def test_the_first_stages_peak_is_no_higher_when_the_mlp_is_recomputed(train):
    recomputed = transformer_settings("recompute_granularity=selective", "recompute_modules=[mlp]")
    if TRAINER == "skyrl":
        recomputed += ("trainer.gradient_checkpointing=false",)
    batches = [make_groups(seed, prompt=200, response=40, groups=2, samples=16) for seed in range(2)]
    options = {"device": 1 << 32, "before": None, "after": lambda *_: torch.cuda.max_memory_allocated()}
    stock, patched = train_stock_and_patched(
        train, layout(FROZEN, token_budget(1000), *recomputed, pp=2), batches=batches, **options
    )
    assert patched.ranks[0].patches["prefix"].state == "applied"
    assert all(after.extra <= before.extra for before, after in zip(stock.ranks, patched.ranks, strict=True))


READS_LOGITS = """
from verl.workers.engine.megatron.transformer_impl import MegatronEngineWithLMHead as Engine
sharpness = []
def measure(engine, logits, *args, stock=Engine._lm_head_logits_processor, **kwargs):
    sharpness.append(logits.detach().softmax(-1).square().log1p().mean().item())
    return stock(engine, logits, *args, **kwargs)
Engine._lm_head_logits_processor = measure
"""


@pytest.mark.skipif(not NEWEST or TRAINER != "verl", reason="the edit is in the newest verl's words")
def test_where_code_reads_the_logits_the_peak_is_not_a_byte_above_stocks(train):
    batches = [make_groups(seed, prompt=100, response=8, groups=2, samples=8) for seed in range(2)]
    options = {"device": 1 << 32, "vocabulary": 4000, "after": lambda *_: memory.counter().training_peak}
    job = layout(FROZEN, NO_KL, token_budget(350))
    stock, patched = train_stock_and_patched(
        train, job, batches=batches, before=lambda: own_code(READS_LOGITS), **options
    )
    assert "something else reads the logits" in patched.ranks[0].patches["logits"].reason
    assert patched.ranks[0].extra <= stock.ranks[0].extra


def test_a_pass_has_at_most_four_votes_once_the_job_is_under_way(train, workers):
    per_step = []

    def count_votes():
        cast, step = votes.Votes.cast, workers.Trainer.step
        workers.Trainer.step = lambda *args: (per_step.append(Counter()), step(*args))[1]
        votes.Votes.cast = lambda self, *args, **kwargs: (
            per_step and per_step[-1].update([self.patch]),
            cast(self, *args, **kwargs),
        )[1]

    job = layout(FROZEN, NO_KL, ONE_OPTIMIZER_STEP, LARGE_BUDGET, *BASE, dp=2)
    run = train(job, {}, batches=HALF_ZERO_ADVANTAGE * 2, device=1 << 32, before=count_votes, after=lambda *_: per_step)
    passes = 2 if OLDEST else 1  # elsewhere the training pass replaces the log-prob pass
    assert 0 < run.ranks[0].extra[-1].total() <= 4 * passes, run.ranks[0].extra[-1]


def only(*flags):
    return UNVERIFIED | {flag: flag in flags for flag in FLAGS}


def test_without_pack_the_number_of_micro_batches_stays(train):
    options = {"batches": [make_rollouts(1)], "before": watch_micro_batches, "after": lambda *_: micro_batches}
    job = layout(FROZEN, *BASE, *by_rows(1), dp=2)
    stock, unpacked, packed = (
        train(job, flags, **options) for flags in (None, only(*{*FLAGS} - {"pack"}), only("pack"))
    )
    assert len(trained_on(stock.ranks[0])) == len(trained_on(unpacked.ranks[0])) > len(trained_on(packed.ranks[0]))


def test_without_balance_no_sample_changes_rank(train):
    def bytes_sent(*_):
        return sum(history.bytes_sent for history in state.current().histories.values())

    job, options = layout(FROZEN, *BASE, *by_rows(2), dp=2), {"batches": UNEVEN, "before": as_they_come}
    kept, moved = (train(job, flags, after=bytes_sent, **options) for flags in (only(*FLAGS[1:]), only("balance")))
    assert [rank.extra for rank in kept.ranks] == [0, 0]
    assert moved.ranks[0].extra > 0
    assert differing_metrics(kept, moved) == {}


def test_without_skip_and_prefix_every_token_is_computed(train):
    stock, patched = train_stock_and_patched(
        train, layout(FROZEN, NO_KL, LARGE_BUDGET, *BASE), only("balance", "pack", "autotune")
    )
    assert fraction_computed(stock, patched, "training") == pytest.approx(1, abs=0.01)  # SkyRL adds fillers


@slow
@pytest.mark.parametrize(
    ("name", "force"), [("skip", force_dropping), ("prefix", force_sharing)], ids=["skip", "prefix"]
)
def test_neither_skip_nor_prefix_changes_the_counts_that_update_an_expert_bias(train, name, force):
    shape, flags = layout(FROZEN, NO_KL, *by_rows(8)), UNVERIFIED | {"skip": False, "prefix": False, name: True}

    def run(flags, before=lambda: None):
        return train(
            shape,
            flags,
            experts=4,
            batches=HALF_ZERO_ADVANTAGE[:1],
            before=lambda: (add_expert_bias(), before()),
            after=lambda *_: expert_biases,
        )

    stock, guarded, forced = run(None), run(flags), run(flags, force)
    before, after, changed = (torch.stack(run.ranks[0].extra) for run in (stock, guarded, forced))
    assert before.any()
    assert torch.equal(after, before)
    assert not torch.equal(changed, before)
    assert "bias" in outcome_of(guarded, name).reason


@slow
@pytest.mark.parametrize("shape", [{}, {"pp": 2}], ids=str)
@pytest.mark.parametrize("overrides", [(), RECOMPUTE], ids=["stored", "recomputed"])
def test_skip_and_prefix_raise_no_stages_peak(train, shape, overrides):
    batches = [make_groups(seed, prompt=200, response=50, dead=0.25) for seed in range(2)]
    options = {
        "batches": batches,
        "device": 1 << 32,
        "after": lambda *_: torch.cuda.max_memory_allocated(),
        "before": None,
    }
    stock, patched = train_stock_and_patched(
        train, layout(FROZEN, NO_KL, token_budget(700), *BASE, *overrides, **shape), **options
    )
    for before, after in zip(stock.ranks, patched.ranks, strict=True):
        assert after.extra <= before.extra


@pytest.mark.skipif(TRAINER != "verl" or RELEASE.version.release < (0, 8), reason="verl's nested tensors")
@pytest.mark.usefixtures("workers")
@pytest.mark.parametrize("count", [1, 3])
def test_a_vision_models_samples_may_all_be_equally_long(count):
    from tensordict import TensorDict
    from verl.utils import tensordict_utils

    import rlpatch

    def positions_of_each_sample():
        fields = {"input_ids": [torch.arange(7)] * count, "position_ids": rows}
        data = TensorDict({k: torch.nested.as_nested_tensor(v, layout=torch.jagged) for k, v in fields.items()}, count)
        tensordict_utils.maybe_fix_3d_position_ids(data)
        return list(data["position_ids"].unbind())

    rows = list(torch.arange(count * 28).view(count, 4, 7))
    with pytest.raises((RuntimeError, AssertionError)):
        torch.testing.assert_close(positions_of_each_sample(), rows)
    rlpatch.apply(timing=False)
    torch.testing.assert_close(positions_of_each_sample(), rows)


HOLD_TENSORS = {Sample, Execution, pipeline.forward_backward.__code__, lookup.Config.get.__code__}


def left_in_cycles(*_):
    """Return which of those objects and frames only the collector can free. A frame keeps its callers' tensors."""
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    kinds = {garbage.f_code if inspect.isframe(garbage) else type(garbage) for garbage in gc.garbage}
    return {getattr(kind, "co_name", None) or kind.__name__ for kind in kinds & HOLD_TENSORS}


def plant_cycles():
    """Leave a frame in a cycle below each of them, as an exception that is caught and kept does."""

    def leaking(function):
        def leak(*args, **kwargs):
            frame = inspect.currentframe()  # noqa: F841 - the frame now refers to itself
            return function(*args, **kwargs)

        return leak

    Execution.collate, lookup._inside = leaking(Execution.collate), leaking(lookup._inside)


def test_no_samples_wait_for_a_collection_to_be_freed(train):
    def garbage_of_a_step(plant):
        job = layout(NO_KL, LARGE_BUDGET, *BASE, dp=2)
        options = {"before": lambda: (plant(), gc.collect(), gc.disable()), "after": left_in_cycles}
        return train(job, {"gc": False}, batches=HALF_ZERO_ADVANTAGE[:1], **options).ranks[0].extra

    assert garbage_of_a_step(plant_cycles) == {"Sample", "Execution", "forward_backward", "get"}
    assert garbage_of_a_step(lambda: None) == set()
