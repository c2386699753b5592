"""The gradient buckets that rlpatch turns on: in checkpoints, and where a parameter gets no gradient."""

import os

import pytest
import torch

from rlpatch.tools.rehearsal.ranks import RankFailedError
from tests.harness.rollouts import make_rollouts
from tests.integration.workers.checks import BASE, EXACT, OLDEST, ddp, layout, setting
from tests.support import RELEASE, TRAINER, claimed

pytestmark = claimed("`balance`, `pack` and `overlap`")
SMALL_BUCKETS = EXACT | {"overlap": {"bucket_size": 20_000}}
SAVES = "trainer.save_freq=5" if TRAINER == "verl" else "trainer.ckpt_interval=5"
# Clipping divides by a norm whose rounding depends on the shards, and these tests compare bits.
UNCLIPPED = {
    "verl": "++actor_rollout_ref.actor.optim.clip_grad=1e9",
    "skyrl": "trainer.policy.optimizer_config.max_grad_norm=1e9",
}[TRAINER]
by_bucket = pytest.mark.skipif(TRAINER == "verl" and RELEASE.version.release < (0, 7), reason="it saves by parameter")


def reshardable(fully):
    key = f"dist_ckpt_optim_fully_reshardable={fully}"
    return setting(f"actor.megatron.{key}", f"policy.megatron_config.{key}")


def optimizer_state():
    """Return this rank's part of each parameter's state, by name, with NaN for the other ranks' parts."""
    import gc

    gc.unfreeze()  # the gc patch froze the model, and get_objects() omits what is frozen
    state = {}
    for optimizer in (obj for obj in gc.get_objects() if type(obj).__name__ == "DistributedOptimizer"):
        for name, parameter in optimizer.model_chunks[0].named_parameters():
            if parameter in optimizer.model_param_gbuf_map:
                span = optimizer._get_model_param_range_map(parameter)["param"]
                for kind, values in optimizer._get_main_param_and_optimizer_states(parameter).items():
                    if values.dim():
                        state[name, kind] = torch.full((parameter.numel(),), torch.nan)
                        state[name, kind][span.start : span.end] = values.detach()
        state["buckets"] = len(optimizer.buffers[0].buckets)
    return state


def whole_state(training, stages):
    """Return the optimizer state of each pipeline stage, joined over its ranks."""
    size, by_stage = len(training.ranks) // stages, []
    for start in range(0, len(training.ranks), size):
        parts = [rank.extra for rank in training.ranks[start : start + size]]
        keys = {key for part in parts for key in part} - {"buckets"}
        by_stage.append({key: torch.stack([part[key] for part in parts if key in part]).nansum(0) for key in keys})
    return by_stage


@by_bucket
@pytest.mark.parametrize(
    ("shape", "experts"),
    [({}, 0), *(pytest.param(*case, marks=pytest.mark.slow) for case in (({"pp": 2}, 0), ({}, 4)))],
    ids=["dense", "pipeline", "experts"],
)
def test_a_job_resumes_with_or_without_rlpatch_whichever_saved_it(train, tmp_path, shape, experts):
    job = layout(SAVES, UNCLIPPED, dp=2, **shape)

    def then_step(action):
        def after(trainer, _):
            action(trainer)
            trainer.step(make_rollouts(7))
            return optimizer_state()

        return after

    def run(flags, steps, action):
        return train(job, flags, steps=steps, experts=experts, after=then_step(action))

    unbroken = run(None, 1, lambda trainer: trainer.save(tmp_path / "stock"))
    patched = run(SMALL_BUCKETS, 1, lambda trainer: trainer.save(tmp_path / "patched"))
    resumed_stock = run(None, 0, lambda trainer: trainer.load(tmp_path / "patched"))
    resumed_patched = run(SMALL_BUCKETS, 0, lambda trainer: trainer.load(tmp_path / "stock"))
    assert unbroken.ranks[0].extra["buckets"] == 1 < resumed_patched.ranks[0].extra["buckets"]
    assert "overlapping gradient reduction" in patched.ranks[0].patches["overlap"].reason
    expected = whole_state(unbroken, job.pp)
    assert {kind for _, kind in expected[0]} == {"param", "exp_avg", "exp_avg_sq"}
    for other in (patched, resumed_stock, resumed_patched):
        torch.testing.assert_close(whole_state(other, job.pp), expected, rtol=0, atol=0)


@by_bucket
@pytest.mark.slow
def test_fully_reshardable_checkpoints_hold_the_right_state_in_spite_of_padded_buckets(train, tmp_path):
    job = layout(SAVES, UNCLIPPED, reshardable(True), dp=2)
    saved = train(job, SMALL_BUCKETS, steps=1, after=lambda t, _: t.save(tmp_path / "saved") or optimizer_state())
    loaded = train(job, steps=0, after=lambda t, _: t.load(tmp_path / "saved") or optimizer_state())
    torch.testing.assert_close(whole_state(loaded, 1), whole_state(saved, 1), rtol=0, atol=0)


@by_bucket
@pytest.mark.slow
def test_buckets_that_the_user_chose_show_in_checkpoints_as_they_do_in_stock(train, tmp_path):
    users_overlap = layout(SAVES, reshardable(False), ddp("overlap_grad_reduce=true"), dp=2)
    train(users_overlap, SMALL_BUCKETS, steps=1, after=lambda trainer, _: trainer.save(tmp_path / "saved"))
    assert (
        train(users_overlap, SMALL_BUCKETS, steps=0, after=lambda t, _: t.load(tmp_path / "saved") or True)
        .ranks[0]
        .extra
    )
    with pytest.raises(RankFailedError):
        train(
            layout(SAVES, reshardable(False), dp=2), steps=0, after=lambda trainer, _: trainer.load(tmp_path / "saved")
        )


started_in_backward = []


class Deaf(torch.autograd.Function):
    forward = staticmethod(lambda _, weight: weight.clone())
    backward = staticmethod(lambda *_: None)


def starve_some_parameters():
    """One never gets a gradient, one gets None, one has none on rank 0, and one has none there from the third step."""
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Group
    from megatron.core.models.gpt import GPTModel
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    init, start, steps, is_first = GPTModel.__init__, Group.start_grad_sync, [], os.environ["RANK"] == "0"
    uses = [
        lambda weight: weight.detach() if is_first and len(steps) >= 2 else weight,
        lambda weight: weight.detach() if is_first else weight,
        Deaf.apply,
        torch.Tensor.detach,
    ]

    def starve(linear, use):
        linear.forward = lambda hidden: (torch.nn.functional.linear(hidden, use(linear.weight)), None)

    def starved(self, *args, **kwargs):
        init(self, *args, **kwargs)
        for layer, use in zip(self.decoder.layers, uses, strict=True):
            starve(layer.mlp.linear_fc2, use)

    def note(group, *args, **kwargs):
        started_in_backward.append((len(steps), torch._C._current_graph_task_id() >= 0))
        return start(group, *args, **kwargs)

    GPTModel.__init__, Group.start_grad_sync = starved, note
    register_optimizer_step_pre_hook(lambda *_: steps.append(None))


@pytest.mark.skipif(OLDEST, reason="0.5.0 exports in its sharding managers, which need vLLM or SGLang")
def test_parameters_may_go_without_gradients_where_megatrons_overlap_fails(train):
    options = {"before": starve_some_parameters, "after": lambda *_: started_in_backward}
    with pytest.raises(RankFailedError, match="AssertionError"):
        train(layout(ddp("overlap_grad_reduce=true"), dp=2), **options)
    stock, patched = (train(layout(UNCLIPPED, dp=2), flags, **options) for flags in (None, SMALL_BUCKETS))
    torch.testing.assert_close(patched.ranks[0].weights, stock.ranks[0].weights, rtol=0, atol=0)
    for rank in patched.ranks:
        assert {step for step, in_backward in rank.extra if in_backward} == {1, 2, 3}
    assert not any(in_backward for _, in_backward in stock.ranks[0].extra)


@pytest.mark.skipif(TRAINER != "verl" or OLDEST, reason="verl's entry points from 0.6")
def test_it_is_turned_on_for_an_entry_point_that_skips_validate_config(train):
    def only_construct_the_trainer():
        from verl.trainer.ppo import utils
        from verl.utils import config

        config.validate_config = lambda settings, *_: utils.need_critic(settings)

    def keep_it_replaced():
        import rlpatch

        apply = rlpatch.apply
        rlpatch.apply = lambda **flags: (apply(**flags), only_construct_the_trainer())

    patched = train(layout(*BASE, dp=2), SMALL_BUCKETS, steps=1, before=keep_it_replaced)
    assert "overlapping gradient reduction" in patched.ranks[0].patches["overlap"].reason
