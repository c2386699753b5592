import functools

import pytest
import torch

from rlpatch.tools.rehearsal.ranks import RankFailedError
from tests.harness.rollouts import make_rollouts
from tests.integration.workers.checks import (
    BASE,
    EXACT,
    FROZEN,
    GATHERS_ITSELF,
    LEGACY,
    OLDEST,
    TOLERANCE,
    by_rows,
    ddp,
    for_actor_and_ref,
    gradient_gap,
    largest,
    layout,
    setting,
    token_budget,
)
from tests.integration.workers.grpo_groups import HALF_ZERO_ADVANTAGE, NO_KL, transformer_settings
from tests.support import RELEASE, TRAINER, claimed

pytestmark = claimed("`balance`, `pack` and `overlap`")
ONLY = EXACT  # the others round differently, and the tests compare bits
BOTH = (ddp("overlap_grad_reduce=true"), ddp("overlap_param_gather=true"))


def norms(training):
    return [step.grad_norm for step in training.ranks[0].steps]


def weight_gap(first, second):
    return largest((first[name].float() - second[name].float()).abs().max() for name in first)


@pytest.fixture(scope="module")
def without_overlap(train):
    return train(layout(*BASE, dp=2))


@pytest.mark.skipif(OLDEST, reason="0.5.0 exports in its sharding managers, which need vLLM or SGLang")
@pytest.mark.parametrize("offload", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_exports_are_stale_only_when_stock(train, without_overlap, offload):
    shape = layout(*BOTH, dp=2, offload=offload)
    stock, patched = train(shape), train(shape, ONLY)
    right = without_overlap.ranks[0].weights[-1]
    stale_by = weight_gap(stock.ranks[0].weights[-1], right)
    assert stale_by == 0 if GATHERS_ITSELF else stale_by > 1e-3
    assert [weight_gap(rank.weights[-1], right) for rank in patched.ranks] == [0, 0]
    assert norms(patched) == norms(without_overlap)
    assert "confirmed to hold the same weights" in patched.ranks[0].patches["overlap"].reason


@pytest.mark.skipif(TRAINER != "skyrl", reason="verl sets no_sync_func itself")
def test_gradients_go_wrong_only_when_stock_as_micro_batches_grow(train):
    batches = [make_rollouts(0, rows=16, longest=8), make_rollouts(1, rows=16)]
    plain = layout(token_budget(128), dp=2)
    overlapped = layout(token_budget(128), ddp("overlap_grad_reduce=true"), dp=2)
    right = norms(train(plain, batches=batches))
    assert norms(train(overlapped, batches=batches))[-1] != pytest.approx(right[-1], rel=0.05)
    assert norms(train(overlapped, ONLY, batches=batches)) == pytest.approx(right, rel=1e-6)


def test_by_default_gradient_reduction_overlaps_and_changes_nothing(train, without_overlap, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "7")
    patched = train(layout(*BASE, dp=2), ONLY)
    outcome = patched.ranks[1].patches["overlap"]
    assert outcome.state == "applied"
    assert outcome.reason == "overlapping gradient reduction; CUDA_DEVICE_MAX_CONNECTIONS is 7"
    torch.testing.assert_close(patched.ranks[0].weights, without_overlap.ranks[0].weights, rtol=0, atol=0)


def buckets(trainer, _):
    import gc

    gc.unfreeze()  # the gc patch froze the model, and get_objects() omits what is frozen
    models = (obj for obj in gc.get_objects() if type(obj).__name__ == "DistributedDataParallel")
    return max(len(buffer.buckets) for model in models for buffer in model.buffers)


@pytest.mark.slow
@pytest.mark.skipif(OLDEST, reason="0.5.0 exports in its sharding managers, which need vLLM or SGLang")
def test_the_options_for_parameter_gathering_and_small_buckets(train, without_overlap):
    flags = ONLY | {"overlap": {"param_gather": True, "bucket_size": 20_000}}
    patched = train(layout(dp=2), flags, after=buckets)
    assert patched.ranks[0].extra > 3
    assert "parameter gathering" in patched.ranks[0].patches["overlap"].reason
    assert norms(patched) == pytest.approx(norms(without_overlap), rel=1e-4)
    assert weight_gap(patched.ranks[0].weights[-1], patched.ranks[1].weights[-1]) == 0


@pytest.mark.slow
@pytest.mark.skipif(OLDEST, reason="0.5.0 exports in its sharding managers, which need vLLM or SGLang")
def test_ranks_that_still_differ_are_reported(train):
    def break_gathering():
        from rlpatch.trainers.megatron.ddp import MegatronReplicas

        MegatronReplicas.gather_parameters = lambda _: None

    patched = train(layout(*BOTH, dp=2), ONLY, steps=1, before=break_gathering)
    assert [rank.patches["overlap"].state for rank in patched.ranks] == ["failed"] * 2


def test_tp_comm_overlap_is_refused(train):
    refused = setting(
        "actor.megatron.override_transformer_config.tp_comm_overlap=true",
        "policy.megatron_config.transformer_config_kwargs.tp_comm_overlap=true",
    )
    with pytest.raises(RankFailedError, match="tp_comm_overlap needs one fixed sequence length"):
        train(layout(refused), {})


@pytest.mark.slow
@pytest.mark.skipif(str(RELEASE) != "verl 0.9.1", reason="one release is enough")
def test_pipeline_transfers_overlap_with_a_virtual_pipeline(train):
    def overlaps(trainer, _):
        return trainer.worker.actor.engine.tf_config.overlap_p2p_comm

    virtual = for_actor_and_ref("megatron.virtual_pipeline_model_parallel_size=2")
    off = setting("actor.megatron.override_transformer_config.overlap_p2p_comm=false", "")  # mbridge's default is on
    stock = train(layout(*virtual, pp=2), steps=1)
    patched = train(layout(*virtual, off, pp=2), ONLY | {"overlap": {"pipeline": True}}, steps=1, after=overlaps)
    assert patched.ranks[0].extra is True
    assert norms(patched) == norms(stock)


@pytest.mark.slow
@pytest.mark.skipif(TRAINER != "verl" or OLDEST, reason="only later verl asserts that each chunk has its own config")
def test_with_a_virtual_pipeline_gradient_reduction_overlaps_where_stock_refuses(train):
    settings = (FROZEN, *for_actor_and_ref("megatron.virtual_pipeline_model_parallel_size=2"))
    with pytest.raises(RankFailedError, match="no_sync_func must be None"):
        train(layout(*settings, ddp("overlap_grad_reduce=true"), dp=2, pp=2), steps=1)
    stock = train(layout(*settings, dp=2, pp=2))
    patched = train(layout(*settings, dp=2, pp=2), {}, after=lambda trainer, folder: trainer.save(folder / "saved"))
    assert gradient_gap(stock, patched) < TOLERANCE
    assert all(rank.patches["overlap"].reason.startswith("overlapping gradient reduction") for rank in patched.ranks)


def make_passes(counts):
    """As a Tinker client may: each optimizer step follows this many passes over its mini-batch."""
    from skyrl.backends.skyrl_train.workers.worker_dispatch import WorkerDispatch

    run, counts = WorkerDispatch.forward_backward_from_staged, iter(counts)
    WorkerDispatch.forward_backward_from_staged = lambda *args: [run(*args) for _ in range(next(counts))][-1]


@pytest.mark.slow
@pytest.mark.skipif(TRAINER != "skyrl" or RELEASE.version.release < (0, 4), reason="others reduce in every pass")
@pytest.mark.parametrize("counts", [(1, 1, 3, 1), (2, 1, 3, 2)], ids=str)
@pytest.mark.parametrize("by_user", [True, False], ids=["set by the user", "set by rlpatch"])
def test_gradients_add_up_over_any_number_of_passes(train, counts, by_user):
    options = {"before": lambda: make_passes(counts)}
    unclipped = (FROZEN, "trainer.policy.optimizer_config.max_grad_norm=1e9")  # clipping would hide a lost pass
    overlapped = layout(*unclipped, ddp("overlap_grad_reduce=true"), dp=2)
    plain = layout(*unclipped, dp=2)
    right, patched = train(plain, **options), train(overlapped if by_user else plain, ONLY, **options)
    assert gradient_gap(right, patched) < 1e-5
    try:
        stock_gap = gradient_gap(right, train(overlapped, **options))
    except RankFailedError as error:  # Megatron notices some of it
        stock_gap = float("AssertionError" in str(error))
    assert stock_gap > 0.1


def copies_after_a_step(trainer, _):
    from verl.utils.megatron_utils import copy_megatron_model_to_cpu

    trainer.step(make_rollouts(5))
    (chunk,) = copy_megatron_model_to_cpu(trainer.worker.actor.engine.module).values()
    return chunk["buffer_states"][0][0]["param_data"]


@pytest.mark.slow
@pytest.mark.skipif(TRAINER != "verl" or LEGACY, reason="verl's async trainers make these copies")
def test_the_weights_that_async_trainers_set_aside_are_stale_only_when_stock(train):
    runs = (train(layout(*BOTH, dp=2), flags, steps=1, after=copies_after_a_step) for flags in (None, ONLY))
    assert [torch.equal(*(rank.extra for rank in run.ranks)) for run in runs] == [False, True]


@pytest.mark.slow
@pytest.mark.skipif(TRAINER != "skyrl" or RELEASE.version.release < (0, 4), reason="older Megatrons stage nothing")
def test_weights_are_staged_before_each_gather_as_mxfp8_needs(train):
    calls = []

    def watch():
        from megatron.core.distributed import DistributedDataParallel
        from megatron.core.optimizer import ChainedOptimizer

        for owner, name in (
            (ChainedOptimizer, "prepare_model_params_for_param_sync"),
            (DistributedDataParallel, "start_param_sync"),
        ):
            true = getattr(owner, name)
            setattr(owner, name, lambda *args, true=true, name=name, **kw: calls.append(name) or true(*args, **kw))

    run = train(layout(*BOTH, dp=2), ONLY, steps=1, before=watch, after=lambda *_: calls)
    assert run.ranks[0].extra[:2] == ["prepare_model_params_for_param_sync", "start_param_sync"]


def scale_by_floats_too():
    """SkyRL 0.5 passes a float, and megatron-core 0.21.0 takes only a tensor."""
    from megatron.core.distributed import DistributedDataParallel as Model

    scale = Model.scale_gradients
    Model.scale_gradients = lambda model, factor: scale(model, torch.as_tensor(factor))


@pytest.mark.slow
@pytest.mark.skipif(not GATHERS_ITSELF, reason="SkyRL refuses the two together from 0.5")
def test_it_stays_off_under_a_per_token_loss(train):
    per_token = "trainer.policy.megatron_config.transformer_config_kwargs.calculate_per_token_loss=true"
    with pytest.raises(RankFailedError, match="requires overlap_grad_reduce=false"):
        train(layout(per_token, ddp("overlap_grad_reduce=true"), dp=2), steps=1)
    shape = layout(FROZEN, per_token, token_budget(135), dp=2)
    stock, patched = (train(shape, flags, steps=1, before=scale_by_floats_too) for flags in (None, {}))
    assert gradient_gap(stock, patched) < 1e-5
    assert "calculate_per_token_loss" in patched.ranks[0].patches["overlap"].reason


def delay_weight_gradients(is_marked):
    """Have Transformer Engine put off one layer's weight gradients, as some of Megatron's MoE schedules do."""
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.transformer.mlp import MLP
    from transformer_engine.pytorch import Linear

    layers, init, backward_step = [], MLP.__init__, schedules.backward_step

    def init_with_delay(self, *args, **kwargs):
        init(self, *args, **kwargs)
        layers.append(layer := self.linear_fc2)
        layer.wgrad_store, layer.fuse_wgrad_accumulation = type(layer.wgrad_store)(True), True
        layer.weight.skip_backward_post_hook = is_marked

    @functools.wraps(backward_step)
    def backward_then_weights(*args, **kwargs):
        result = backward_step(*args, **kwargs)
        for layer in layers:
            if not layer.wgrad_store.context.empty():
                torch.no_grad()(Linear.backward_dw)(layer)
        return result

    MLP.__init__, schedules.backward_step = init_with_delay, backward_then_weights


@pytest.mark.skipif(OLDEST, reason="its Transformer Engine cannot delay them")
def test_overlap_stops_for_a_model_that_delays_its_weight_gradients(train):
    def run(flags, is_marked=True):
        shape = layout(FROZEN, *BASE, dp=2)
        return train(shape, flags, steps=1, before=functools.partial(delay_weight_gradients, is_marked))

    stock, patched, unwarned = run(None), run(ONLY), run(ONLY, is_marked=False)
    assert gradient_gap(stock, patched) < TOLERANCE < 0.05 < gradient_gap(stock, unwarned)
    assert "delays weight gradients" in patched.ranks[0].patches["overlap"].reason


@pytest.mark.skipif(str(RELEASE) != "skyrl 0.5.0", reason="the setting came with megatron-core 0.18")
def test_experts_whose_weight_gradients_megatron_delays_get_stocks_with_every_patch(train):
    delayed = ("overlap_dispatch_backward_with_experts_wgrad=true", "gradient_accumulation_fusion=true")
    shape = layout(FROZEN, *BASE, *transformer_settings(*delayed), dp=2)
    stock, patched = (train(shape, flags, experts=4) for flags in (None, {"overlap": {"bucket_size": 10_000}}))

    assert gradient_gap(stock, patched) < TOLERANCE
    assert patched.ranks[0].patches["overlap"].state == "unsupported"


@pytest.mark.parametrize("is_repaired", [False, True])
def test_a_users_own_overlap_gets_stocks_gradients_with_the_other_patches(train, is_repaired):
    shape = layout(FROZEN, NO_KL, ddp("overlap_grad_reduce=true"), *by_rows(2), *BASE, dp=2)
    options = {"batches": [*HALF_ZERO_ADVANTAGE, make_rollouts(0)]}
    stock, patched = train(shape, **options), train(shape, {"overlap": is_repaired}, **options)

    assert gradient_gap(stock, patched) < TOLERANCE
    counts_micro_batches = not is_repaired and (TRAINER == "skyrl" or OLDEST)
    assert ("number of micro-batches must stay" in patched.ranks[0].patches["pack"].reason) == counts_micro_batches
