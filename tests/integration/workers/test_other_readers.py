"""Real workers in which something besides the trainer's own log-prob code touches the logits, stock beside patched."""

import functools
import itertools
import os

import pytest
import torch

import rlpatch
from rlpatch.core import origins
from tests.harness import collectives
from tests.harness.layout import Layout
from tests.harness.rollouts import make_conversations, make_rollouts
from tests.integration.workers.checks import (
    FROZEN,
    ONLY_LOGITS,
    TOLERANCE,
    assert_same_learning,
    by_rows,
    for_actor_and_ref,
    gradient_gap,
    setting,
)
from tests.integration.workers.teacher import TEACHER, learn_from_a_teacher
from tests.integration.workers.test_logits import ENTROPY, WARM
from tests.support import NEWEST, RELEASE, TRAINER, claimed, slow_unless_newest
from tests.unit.ops.logits_uses import USES, run_use, term

pytestmark = claimed("`logits`, `gc`, `allocator` and `autotune`")
newest_verl = pytest.mark.skipif(not NEWEST or TRAINER != "verl", reason="a feature of the newest verl's")
FSDP = for_actor_and_ref("strategy=fsdp2")
ROW_BY_ROW = (
    ("trainer.micro_train_batch_size_per_gpu=1", "trainer.micro_forward_batch_size_per_gpu=1")
    if TRAINER == "skyrl"
    else (
        *(setting(text, "") for text in ("actor.use_dynamic_bsz=False", "actor.ppo_micro_batch_size_per_gpu=1")),
        *(setting(f"{role}.log_prob_micro_batch_size_per_gpu=1", "") for role in ("rollout", "ref")),
    )
)
found = []  # for each use, what it gives after backward


def use_on_first_rank(is_watched, uses):
    """The micro-batches take turns with the uses, in passes with gradients and without."""
    from megatron.core.pipeline_parallel import schedules

    turns, terms = {mode: itertools.cycle(uses) for mode in (False, True)}, []

    def on_output(module, _, output):
        if is_watched(module) and os.environ["RANK"] == "0":
            added, later = run_use(next(turns[torch.is_grad_enabled()]), output[0] if type(output) is tuple else output)
            terms.append(added)
            found.append(later)

    @functools.wraps(schedules.forward_step)
    def with_terms(*args, forward_step=schedules.forward_step, **kwargs):
        loss, tokens = forward_step(*args, **kwargs)
        added = terms.pop() if terms else 0
        return (loss + added if torch.is_grad_enabled() else loss), tokens

    collectives.record()
    schedules.forward_step = with_terms
    torch.nn.modules.module.register_module_forward_hook(on_output)


def compare_at_tp_2(train, is_watched, uses, rows=32, overrides=()):
    options = {
        "batches": [make_rollouts(0, rows, longest=8)],
        "before": functools.partial(use_on_first_rank, is_watched, uses),
        "after": lambda *_: ([later() for later in found], collectives.sequences()),
    }
    layout = Layout(tp=2, overrides=(FROZEN, ENTROPY, WARM, *overrides))
    stock, patched = (train(layout, flags, **options) for flags in (None, ONLY_LOGITS))
    assert_same_learning(stock, patched)
    assert collectives.mismatches([rank.extra[1] for rank in patched.ranks]) == []
    assert len(stock.ranks[0].extra[0]) >= 2 * len(uses)
    reader, other = (rank.patches["logits"] for rank in patched.ranks)
    assert (reader.state, other.state) == ("applied", "applied")
    assert "something else reads the logits in training passes" in reader.reason
    assert "something else" not in other.reason
    return stock.ranks[0].extra[0], patched.ranks[0].extra[0]


def is_model(module):
    return type(module).__name__ == "GPTModel"


@slow_unless_newest
def test_one_rank_of_two_may_read_the_logits(train):
    stock, patched = compare_at_tp_2(train, is_model, [USES["a metric"]])
    assert patched == pytest.approx(stock)


@pytest.mark.slow
@pytest.mark.skipif(not NEWEST, reason="the newest release of each trainer is enough")
def test_one_rank_of_two_may_do_anything_with_the_logits(train):
    stock, patched = compare_at_tp_2(train, is_model, list(USES.values()), rows=64, overrides=ROW_BY_ROW)
    torch.testing.assert_close(patched, stock, rtol=TOLERANCE, atol=TOLERANCE / 10)


@pytest.mark.slow
def test_a_hook_on_the_head_that_keeps_its_output_finds_no_gradient_in_it(train):
    def keep(raw):
        before = raw.detach().clone()
        return term(raw), lambda: (before, raw.detach())

    def is_head(module):
        return type(module).__name__ == "ColumnParallelLinear" and module.output_size >= 320 and module.bias is None

    _, patched = compare_at_tp_2(train, is_head, [keep])
    for before, after in patched:  # the trainer may have divided it by the temperature
        assert torch.equal(after.sign(), before.sign())


@pytest.mark.slow
@pytest.mark.parametrize("use", ["a loss term", "scaling the gradient"])
def test_a_hook_on_one_rank_of_two_turns_prefix_off_on_both(train, use):
    options = {
        "batches": [make_conversations(0, turn=8)],  # no padding, whose logits mean nothing
        "before": lambda: (origins.LIBRARIES.remove("tests"), use_on_first_rank(is_model, [USES[use]])),
        "after": lambda *_: collectives.sequences(),
    }
    layout = Layout(tp=2, overrides=(FROZEN, ENTROPY, WARM, *by_rows(8)))
    stock, patched = (train(layout, flags, **options) for flags in (None, ONLY_LOGITS | {"prefix": True}))
    assert_same_learning(stock, patched)
    assert collectives.mismatches([rank.extra for rank in patched.ranks]) == []
    for rank in patched.ranks:
        assert "on_output watches the model" in rank.patches["prefix"].reason


@newest_verl
@pytest.mark.slow
@pytest.mark.parametrize("tp", [1, 2])
def test_top_k_distillation_trains_as_stock(train, tp):
    layout = Layout(tp=tp, overrides=(FROZEN, *TEACHER))
    stock, patched = (train(layout, flags, steps=1, before=learn_from_a_teacher) for flags in (None, {}))
    assert_same_learning(stock, patched)
    assert "in training passes (by _VocabParallelKLDivergence)" in patched.ranks[0].patches["logits"].reason


@newest_verl
@pytest.mark.slow
def test_on_policy_nothing_is_clipped_though_only_the_old_log_probs_come_from_real_logits(train):
    settings = ["actor.calculate_sum_pi_squared=True", "actor.policy_loss.loss_mode=gspo"]
    settings += ["actor.clip_ratio_low=1e-6", "actor.clip_ratio_high=1e-6"]
    layout = Layout(overrides=(FROZEN, WARM, *FSDP, *ROW_BY_ROW, *(setting(text, "") for text in settings)))
    stock, patched = (train(layout, flags, steps=1) for flags in (None, {}))
    reason = patched.ranks[0].patches["logits"].reason
    assert "in log-prob passes" in reason
    assert "in training passes" not in reason
    assert [run.ranks[0].steps[0].metrics["actor/pg_clipfrac"] for run in (stock, patched)] == [0, 0]
    assert gradient_gap(stock, patched) < 3e-2  # this runs in bf16


def run_a_critic(trainer, _):
    """In the actor's process, where verl puts it."""
    from transformers import AutoModelForTokenClassification as Values
    from verl.utils import tensordict_utils
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.engine_workers import TrainingWorker, TrainingWorkerConfig
    from verl.workers.utils.padding import left_right_2_no_padding

    from tests.harness.verl import workers

    Values.from_pretrained = lambda *a, own=Values.from_pretrained, **k: own(*a, **k | {"attn_implementation": "sdpa"})
    config = omega_conf_to_dataclass(trainer.config.critic)
    config.engine.infer_max_token_len_per_gpu = config.engine.max_token_len_per_gpu = 384
    parts = {"model_config": config.model, "engine_config": config.engine, "optimizer_config": config.optim}
    critic = TrainingWorker(
        TrainingWorkerConfig(model_type="value_model", checkpoint_config=config.checkpoint, **parts)
    )
    critic.reset()
    batch = left_right_2_no_padding(workers._as_batch(make_rollouts(0)).to_tensordict())
    tensordict_utils.assign_non_tensor(batch, compute_loss=False, temperature=1.0, global_token_num=None)
    assert batch["input_ids"].offsets().dtype == torch.int32
    before = rlpatch.status()["logits"]
    assert "values" in critic.infer_batch(batch).keys()  # noqa: SIM118
    return before


@newest_verl
def test_a_critics_values_are_not_taken_for_logits_and_its_int32_lengths_are_packed(train):
    critic = ("enable=True", "strategy=fsdp2", "fsdp.strategy=fsdp2", "fsdp.use_torch_compile=False")
    critic += ("model.path=${actor_rollout_ref.model.path}", "model.override_config.attn_implementation=sdpa")
    critic += ("optim.total_training_steps=9", "ppo_mini_batch_size=4", "ppo_micro_batch_size_per_gpu=2")
    layout = Layout(overrides=(*FSDP, *(f"++critic.{text}" for text in critic)))
    (rank,) = train(layout, {}, steps=1, after=run_a_critic).ranks
    before, after = rank.extra, rank.patches["logits"]
    assert after.calls > before.calls
    assert (after.state, after.reason) == ("applied", before.reason)
    assert "other passes are packed" in rank.patches["pack"].reason


def pass_labels_as_for_mtp():
    from megatron.core.models.gpt import GPTModel
    from verl.models.mcore.mtp_patch import patch_postprocess

    def with_labels(module, args, kwargs):
        return args, kwargs | {"labels": kwargs["input_ids"]}

    def init(self, *args, own=GPTModel.__init__, **kwargs):
        own(self, *args, **kwargs)
        patch_postprocess(self)
        self.register_forward_pre_hook(with_labels, with_kwargs=True)
        self.register_forward_hook(lambda *args: found.append(type(args[2]).__name__))

    GPTModel.__init__ = init


@newest_verl
@pytest.mark.slow
def test_labels_that_verl_passes_for_mtp_are_not_taken_for_a_fused_head(train):
    options = {"steps": 1, "before": pass_labels_as_for_mtp, "after": lambda *_: set(found)}
    stock, patched = (train(Layout(overrides=(FROZEN,)), flags, **options) for flags in (None, ONLY_LOGITS))
    assert_same_learning(stock, patched)
    assert patched.ranks[0].extra == {"Deferred"}


@pytest.mark.slow
@pytest.mark.skipif(TRAINER != "verl" or RELEASE.version.release < (0, 8), reason="verl has the operation for NPUs")
def test_on_another_accelerator_the_trainers_own_operation_stays(train):
    def score_on(device):
        from verl.utils import torch_functional

        torch_functional.NPU_CROSS_ENTROPY_LOSS_AVAILABLE = True
        torch_functional.logprobs_from_logits_torch_npu = lambda *_: "verl's own"
        logits, labels = torch.zeros(2, 5, device=device), torch.zeros(2, dtype=torch.long, device=device)
        return type(torch_functional.logprobs_from_logits(logits, labels)).__name__

    run = train(Layout(), ONLY_LOGITS, steps=1, after=lambda *_: [score_on("cpu"), score_on("meta")])
    assert run.ranks[0].extra == ["Tensor", "str"]
