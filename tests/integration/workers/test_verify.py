"""`verify`: equal where the patches are right, a name where one is not, and no trace in what is learned."""

import pytest
import torch

from rlpatch.tools.rehearsal.ranks import RankFailedError
from tests.harness.rollouts import make_groups
from tests.integration.workers import planted
from tests.integration.workers.checks import (
    BASE,
    BF16,
    LEGACY,
    NO_SPENDING,
    OLDEST,
    SMOOTH,
    TOLERANCE,
    by_rows,
    layout,
    setting,
    token_budget,
)
from tests.support import TRAINER, claimed

pytestmark = claimed("`verify`")
slow = pytest.mark.slow
BATCHES = [make_groups(seed, prompt=40, response=12, dead=0.25) for seed in range(2)]
NO_KL = setting("actor.use_kl_loss=False", "algorithm.use_kl_loss=false")
JOB = (NO_KL, token_budget(300), *BASE)
VERIFY = {"verify": True, "overlap": {"bucket_size": 20_000}}
DROPOUT = setting(
    "actor.megatron.override_transformer_config.hidden_dropout=0.1",
    "policy.megatron_config.transformer_config_kwargs.hidden_dropout=0.1",
)
trials = []


def everything_learned(trainer, _):
    import gc

    gc.unfreeze()
    found = gc.get_objects()
    optimizers = [value for value in found if isinstance(value, torch.optim.Optimizer)]
    schedules = [value.num_steps for value in found if type(value).__name__ == "OptimizerParamScheduler"]
    return [list(optimizer.state.values()) for optimizer in optimizers], schedules, torch.get_rng_state()


@pytest.mark.parametrize(
    ("overrides", "shape"),
    [
        (JOB, {"dp": 2}),
        pytest.param((*BASE, *by_rows(2), *BF16), {"dp": 2, "pp": 2}, marks=slow),
        pytest.param((*JOB, DROPOUT), {"tp": 2, "offload": not OLDEST}, marks=slow),
    ],
    ids=["dp", "pipeline in bf16", "dropout and offload"],
)
def test_it_says_equal_and_training_goes_on_to_the_bit_as_without_it(train, overrides, shape):
    options = {"batches": BATCHES, "after": everything_learned, "before": lambda: torch.manual_seed(0)}
    # The verified batch gets stock's log-probs, which `logits` and `prefix` would have rounded differently.
    flags = VERIFY | {"logits": False, "prefix": False, "pack": False, "balance": False}
    plain, verified = (train(layout(*overrides, **shape), flags | {"verify": on}, **options) for on in (False, True))
    found = verified.report["verify"]
    assert (found["verdict"], plain.report["verify"]["verdict"]) == ("equal", "not_run")
    assert found["gap"] <= 2 * found["noise"] + 1e-5
    assert min(found["stock_s"], found["patched_s"]) > 0
    for before, after in zip(plain.ranks, verified.ranks, strict=True):
        assert before.extra[0][0]
        torch.testing.assert_close((after.weights, after.extra), (before.weights, before.extra), rtol=0, atol=0)


@pytest.mark.parametrize(
    "fault", [name if name == "denominator" else pytest.param(name, marks=slow) for name in planted.FAULTS]
)
def test_in_bf16_it_names_the_faulty_patch_and_every_rank_turns_that_off(train, fault):
    culprit, plant = planted.FAULTS[fault]
    batches = [make_groups(0, prompt=60, response=20, dead=0.5)]  # each patch finds work to save, even alone
    run = train(layout(*JOB, *BF16, dp=2), VERIFY, batches=batches, before=plant)
    assert (run.report["verify"]["verdict"], run.report["verify"]["patches"]) == ("differs", [culprit])
    assert [rank.patches[culprit].state for rank in run.ranks] == ["failed"] * 2
    assert "verify found" in run.ranks[0].patches[culprit].reason
    stock = train(layout(*JOB, *BF16, dp=2), batches=batches)
    assert run.ranks[0].steps[0].grad_norm == pytest.approx(stock.ranks[0].steps[0].grad_norm, rel=0.03)


def freeze_the_last_stage():
    """As Megatron-Bridge does by default to the language model of Qwen3-VL with experts."""
    from megatron.core.models.gpt import GPTModel

    def init(self, *args, own=GPTModel.__init__, **kwargs):
        own(self, *args, **kwargs)
        self.requires_grad_(not self.post_process)

    GPTModel.__init__ = init


@slow
@pytest.mark.skipif(TRAINER != "verl" or LEGACY, reason="the others cannot train a stage without parameters")
def test_a_pipeline_stage_may_be_frozen_whole(train):
    run = train(layout(*JOB, dp=2, pp=2), VERIFY, batches=BATCHES[:1], before=freeze_the_last_stage)
    assert run.report["verify"]["verdict"] == "equal"
    assert [rank.patches["overlap"].state for rank in run.ranks] == ["applied"] * 4


def with_own_step():
    """As SkyRL has for an MTP head. It is set on the object, so that no wrapper on the class sees it."""
    from megatron.core.optimizer.optimizer import ChainedOptimizer

    def step(self):
        return (
            all(
                optimizer.prepare_grads() or optimizer.step_with_ready_grads() for optimizer in self.chained_optimizers
            ),
            1.0,
            0,
        )

    def init(self, *args, own=ChainedOptimizer.__init__, **kwargs):
        own(self, *args, **kwargs)
        self.step = step.__get__(self)

    ChainedOptimizer.__init__ = init


@slow
def test_a_trainers_own_optimizer_step_never_changes_the_weights_in_a_trial(train):
    options = {"batches": BATCHES[:1], "before": with_own_step}
    plain, verified = (train(layout(*JOB, SMOOTH), {"verify": on}, **options) for on in (False, True))
    assert verified.report["verify"]["verdict"] == "equal"
    torch.testing.assert_close(verified.ranks[0].weights, plain.ranks[0].weights, rtol=0, atol=TOLERANCE)


def count_training_passes():
    from rlpatch.patches.verify.trials import Trials

    def run(self, *args, own=Trials.run, **kwargs):
        trials.append(self.training)
        return own(self, *args, **kwargs)

    Trials.run = run


def test_by_default_it_costs_three_passes_once_and_stocks_memory(train):
    options = {"batches": BATCHES, "device": 1 << 32, "after": lambda *_: (trials, torch.cuda.max_memory_allocated())}
    stock, patched = (
        train(layout(*JOB), flags, before=count_training_passes, **options) for flags in (None, NO_SPENDING)
    )
    assert patched.report["verify"]["verdict"] == "equal"
    assert patched.ranks[0].extra[0].count(True) == 3
    assert patched.ranks[0].extra[1] <= 1.01 * stock.ranks[0].extra[1]


@slow
def test_where_noise_would_hide_a_fault_it_says_that_it_cannot_tell(train):
    def make_rounding_matter():
        from megatron.core.transformer.transformer_block import TransformerBlock

        def forward(self, hidden_states, own=TransformerBlock.forward, **kwargs):
            return own(self, hidden_states + (1e7 * hidden_states.detach()).sin(), **kwargs)

        TransformerBlock.forward = forward

    run = train(layout(*JOB), {}, batches=BATCHES[:1], before=make_rounding_matter)
    assert (run.report["verify"]["verdict"], run.report["verify"]["patches"]) == ("cannot_tell", [])
    assert "would hide a fault" in run.ranks[0].patches["verify"].reason


@slow
def test_strict_stops_the_job_on_a_difference(train):
    with pytest.raises(RankFailedError, match=r"turned off skip. strict stops the job"):
        train(layout(*JOB), VERIFY | {"strict": True}, batches=BATCHES[:1], before=planted.FAULTS["denominator"][1])


@slow
def test_it_repeats_and_waits_for_a_batch_with_a_gradient(train):
    from rlpatch.telemetry.record import find_record, read_record

    batches = [make_groups(0, 40, 12, dead=1), *BATCHES, *BATCHES]
    run = train(layout(*JOB), {"verify": {"every": 3}}, batches=batches)
    events = [event.label for event in read_record(find_record(run.folder)).events if event.name == "verify"]
    assert events == ["log_probs", "not_run", "equal", "log_probs", "equal"]


@slow
@pytest.mark.skipif(LEGACY and TRAINER == "verl", reason="one kind of worker for each trainer is enough")
def test_it_keeps_logits_on_where_stock_would_run_out_of_memory(train):
    shape, options = layout(NO_KL, token_budget(600)), {"batches": BATCHES[:1], "vocabulary": 32_000}

    def peak(flags):
        return (
            train(shape, flags, device=1 << 33, after=lambda *_: torch.cuda.max_memory_allocated(), **options)
            .ranks[0]
            .extra
        )

    flags = {"prefix": False, "autotune": False, "recompute": False, "verify": False}
    size = (2 * peak(flags) + peak(None)) / 3
    with pytest.raises(RankFailedError, match="out of memory"):
        train(shape, device=size, **options)
    run = train(shape, flags | VERIFY, device=size, **options)
    assert run.report["verify"]["verdict"] == "equal"
    assert "logits stayed on both ways" in run.ranks[0].patches["verify"].reason
