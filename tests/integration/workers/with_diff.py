"""What each diff must achieve. test_diffs.py runs these tests on a changed copy of the trainer."""

import asyncio
import contextlib
import functools
import importlib
import multiprocessing
import os
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from rlpatch.tools.rehearsal.ranks import RankFailedError
from tests.harness import probe
from tests.harness.rollouts import make_rollouts
from tests.integration.workers.checks import (
    BASE,
    ENGINE_WORKERS_OF_0_7,
    EXACT,
    OLDEST,
    assert_identical,
    ddp,
    for_actor_and_ref,
    layout,
    token_budget,
)
from tests.integration.workers.test_overlap import BOTH, norms, weight_gap
from tests.integration.workers.test_rollout_adapters import pretend_engines_are_installed, without_engine
from tests.support import RELEASE, TRAINER

# The patches that change the rounding would hide a small harm. They do not touch what the diffs do.
ON_TOP = {"strict": True} | EXACT
OWN_EXPORTER = for_actor_and_ref("megatron.use_mbridge=False")
ENGINE_WORKERS = [ENGINE_WORKERS_OF_0_7] if str(RELEASE) == "verl 0.7.1" else []
OTHER_EXPORTERS = {
    "verl 0.5.0": [OWN_EXPORTER],
    "verl 0.6.1": [OWN_EXPORTER],
    "verl 0.7.1": [OWN_EXPORTER, *ENGINE_WORKERS],
    "verl 0.9.1": [for_actor_and_ref("megatron.vanilla_mbridge=False")],
}.get(str(RELEASE), [])


def sync_through_sharding_managers():
    """0.5.0 exports in these two classes, which the rehearsal goes round. Only the engines are mocked."""
    from verl.models.mcore import get_mcore_weight_converter

    from tests.harness.verl.workers import Trainer

    pretend_engines_are_installed(Path(tempfile.mkdtemp(dir=os.environ[probe.FOLDER_VARIABLE])))
    vllm = importlib.import_module("verl.workers.sharding_manager.megatron_vllm")
    sglang = importlib.import_module("verl.workers.sharding_manager.megatron_sglang")
    vllm.patch_vllm_moe_model_weight_loader = id

    def sync_weights(trainer):
        worker, received = trainer.worker, {}

        def load(weights):
            received.update((name, tensor.detach().clone()) for name, tensor in weights)
            return received

        async def load_later(weights):
            load(weights)

        state = {
            "actor_module": worker.actor_module,
            "bridge": worker.bridge,
            "model_config": worker.hf_config,
            "transformer_config": worker.tf_config,
            "weight_converter": get_mcore_weight_converter(worker.hf_config, worker.dtype),
            "layer_name_mapping": {
                "qkv_layer_name": "self_attention.linear_qkv.",
                "gate_proj_layer_name": "linear_fc1.",
            },
            "offload_param": False,
            "device_mesh": None,
        }
        runner = MagicMock(model=MagicMock(load_weights=load))
        without_engine(vllm.MegatronVLLMShardingManager, model_runner=runner, **state).__enter__()
        asyncio.run(without_engine(sglang.MegatronSGLangShardingManager, update_weights=load_later, **state).wake_up())
        return received

    Trainer.sync_weights = sync_weights


def import_before_forking():
    """Or every rank of every training would."""
    if TRAINER == "verl":
        importlib.import_module("verl.models.mcore.mbridge")


def save_sooner():
    """Megatron would spawn a process for this queue, and its import of torch takes longer than the training."""
    with contextlib.suppress(ModuleNotFoundError):  # megatron-core 0.21 has no such writer
        writer = importlib.import_module("megatron.core.dist_checkpointing.strategies.filesystem_async")
        writer._results_queue = multiprocessing.get_context("fork").Manager().Queue()


def before_export():
    save_sooner()
    if OLDEST:
        sync_through_sharding_managers()


def save_then_step(trainer, folder):
    trainer.save(folder / "checkpoint")
    trainer.step(make_rollouts(9))


def export_and_save(train, overrides=(), flags=None):
    return train(layout(*overrides, pp=2), flags, before=before_export, after=save_then_step)


def leaks(training):
    return any(rank.hooks[-1] > rank.hooks[0] for rank in training.ranks)


def export_from_a_checkpoint(trainer, folder):
    """No export comes between the step and the save, so it cannot gather in the checkpoint's place."""
    trainer.step(make_rollouts(9))
    trainer.save(folder / "checkpoint")
    trainer.load(folder / "checkpoint")
    return trainer.sync_weights()


def one_micro_batch(*overrides, offload=False):
    """That keeps the fault in gradients out of it."""
    return layout(*BASE, token_budget(4096), *overrides, dp=2, offload=offload)


@functools.cache
def without_overlap(train, *overrides):
    return train(one_micro_batch(*overrides), before=save_sooner, after=export_from_a_checkpoint)


def what_is_stale(train, overrides=(), flags=None, offload=False):
    right = without_overlap(train, *overrides)
    overlapped = train(
        one_micro_batch(*overrides, *BOTH, offload=offload), flags, before=save_sooner, after=export_from_a_checkpoint
    )
    assert norms(overlapped) == norms(right)
    gaps = {
        "exports": [weight_gap(rank.weights[-1], right.ranks[0].weights[-1]) for rank in overlapped.ranks],
        "checkpoints": [weight_gap(rank.extra, right.ranks[0].extra) for rank in overlapped.ranks],
    }
    return {what for what, by_rank in gaps.items() if any(by_rank)}


def gradients_go_wrong(train, flags=None):
    few, many = make_rollouts(0, rows=16, longest=8), make_rollouts(1, rows=16)
    options = {"batches": [few, many, few], "before": save_sooner, "after": save_then_step}
    right = norms(train(layout(*BASE, token_budget(128), dp=2), **options))
    try:
        overlapped = train(layout(*BASE, token_budget(128), ddp("overlap_grad_reduce=true"), dp=2), flags, **options)
    except RankFailedError as error:
        if "param_and_grad_buffer.py" not in str(error):
            raise
        return True
    return norms(overlapped) != pytest.approx(right, rel=1e-6)


HAS_FAULT = {
    "autograd-leak": lambda train: leaks(export_and_save(train)),
    "stale-weights": lambda train: what_is_stale(train) == {"exports", "checkpoints"},
    "overlap-gradients": gradients_go_wrong,
}


@pytest.fixture(autouse=True)
def _imported_once(workers):
    import_before_forking()


def test_the_changed_copy_is_the_one_imported(workers):
    assert importlib.import_module(TRAINER).__path__[0].endswith(f"fork/{TRAINER}")


def test_autograd_leak(train):
    alone, under_rlpatch = export_and_save(train), export_and_save(train, flags=ON_TOP)
    assert not leaks(alone)
    assert not any(leaks(export_and_save(train, overrides)) for overrides in OTHER_EXPORTERS)
    assert_identical(alone, under_rlpatch)
    assert under_rlpatch.ranks[0].patches["autograd_leak"].state == "applied"


def test_stale_weights(train):
    assert not what_is_stale(train)
    assert not what_is_stale(train, offload=not OLDEST)  # 0.5.0 reloads in its sharding managers
    assert not any(what_is_stale(train, overrides) for overrides in ENGINE_WORKERS)
    assert not what_is_stale(train, flags=ON_TOP)


def test_overlap_gradients(train):
    assert not gradients_go_wrong(train)
    assert not gradients_go_wrong(train, ON_TOP)
