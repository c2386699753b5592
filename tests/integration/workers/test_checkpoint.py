"""Each fault in saving and resuming, in bf16: there with the patch off, and gone with it on."""

import functools
import time
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from rlpatch.tools.rehearsal.ranks import RankFailedError
from tests.harness.layout import Layout
from tests.harness.rollouts import make_rollouts
from tests.integration.workers.checks import BF16, OLDEST, STRICT, setting
from tests.support import RELEASE, SAVES_ASYNC, TRAINER

pytestmark = pytest.mark.skipif(OLDEST, reason="with mbridge, 0.5.0 cannot resume at all: see test_later_fixes.py")
slow = pytest.mark.slow
SHAPES = ["dp", pytest.param("pp", marks=slow)]
SAVED = 3  # steps before the save
IS_VERL = TRAINER == "verl"
HAS_NEWEST_MEGATRON = Version(version("megatron-core")) >= Version("0.21")
ON, OFF = STRICT, STRICT | {"checkpoint": False}
PLAIN = (*BF16, *(["actor_rollout_ref.actor.use_kl_loss=False"] if IS_VERL else ["trainer.ckpt_interval=1"]))
WEIGHTS_ONLY = [
    f"++actor_rollout_ref.actor.checkpoint.{key}_contents=[model,extra]" for key in ("save", "load") if IS_VERL
]
ASYNC = setting("actor.checkpoint.async_save=True", "policy.megatron_config.async_dist_ckpt_save=true")
KEEP_ONE = "trainer.max_actor_ckpt_to_keep=1" if IS_VERL else "trainer.max_ckpts_to_keep=1"
LATEST = "latest_checkpointed_iteration.txt" if IS_VERL else "latest_ckpt_global_step.txt"
saves_async = pytest.mark.skipif(not SAVES_ASYNC, reason="SkyRL's asynchronous saves need the session async_saves")


def optimizer_settings(*settings):
    verls, skyrls = "actor.optim.override_optimizer_config", "policy.megatron_config.optimizer_config_kwargs"
    return [setting(f"{verls}.{text}", f"{skyrls}.{text}") for text in settings]


def cpu_adam(fraction, is_precision_aware=True):
    offload = ("optimizer_cpu_offload=true", f"optimizer_offload_fraction={fraction}")
    return optimizer_settings(*offload, f"use_precision_aware_optimizer={str(is_precision_aware).lower()}")


def exported(trainer):
    """Return the weights that the rollout engine gets, as one vector."""
    return torch.cat([torch.zeros(0), *(part.flatten().float() for _, part in sorted(trainer.sync_weights().items()))])


def go_on(trainer, steps):
    """Return the exported weights now, and after each of these steps."""
    weights = [exported(trainer)]
    for step in steps:
        trainer.step(make_rollouts(step))
        weights.append(exported(trainer))
    return weights


@pytest.fixture
def job(train, tmp_path):
    """Return a function that runs `work(trainer)` in new ranks. All jobs of a test share a checkpoint folder."""
    key = "trainer.default_local_dir" if IS_VERL else "trainer.ckpt_path"

    def job(shape, settings, flags, work):
        layout = Layout(**{shape: 2}, overrides=(*PLAIN, f"{key}='{tmp_path}'", *settings))
        return train(layout, flags, steps=0, after=lambda trainer, _: work(trainer)).ranks[0]

    return job


def unbroken(trainer):
    """Return the weights at the start, at the save, and after each of two more steps."""
    base = go_on(trainer, range(SAVED))[0]
    trainer.save_step(SAVED)
    return [base, *go_on(trainer, range(SAVED, SAVED + 2))]


def resumed(trainer):
    assert trainer.resume() == SAVED
    return go_on(trainer, range(SAVED, SAVED + 2))


def share_kept(weights, base, saved):
    """Return how much of what was learned before the save is in these weights."""
    learned = saved - base
    return float((weights - base) @ learned / (learned @ learned))


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param([], id="Adam"),
        pytest.param(cpu_adam(1.0), id="CPU Adam", marks=slow),
    ],
)
@pytest.mark.parametrize("shape", SHAPES)
def test_weights_that_are_loaded_alone_survive_the_next_step(job, tmp_path, shape, optimizer):
    def resumed_without_state(trainer):
        if IS_VERL:
            return resumed(trainer)
        trainer.load(tmp_path / f"global_step_{SAVED}/policy", load_optimizer_states=False)
        return go_on(trainer, [SAVED])

    settings = [*WEIGHTS_ONLY, *optimizer]
    base, saved, *_ = job(shape, settings, OFF, unbroken).extra
    stock, patched = (job(shape, settings, flags, resumed_without_state) for flags in (OFF, ON))

    assert torch.equal(stock.extra[0], saved)
    assert torch.equal(patched.extra[0], saved)
    print(*(f"{share_kept(rank.extra[1], base, saved):.2f} kept" for rank in (stock, patched)))
    assert share_kept(stock.extra[1], base, saved) < 0.4
    assert share_kept(patched.extra[1], base, saved) > 0.9
    assert patched.patches["checkpoint"].reason == "restored the optimizer's master weights"


@slow
def test_a_precision_aware_adam_that_has_stepped_takes_the_loaded_weights(job, tmp_path):
    def go_back(trainer):
        base = exported(trainer)
        trainer.step(make_rollouts(0))
        trainer.save(tmp_path / "early")
        early, *_, late = go_on(trainer, range(1, 7))
        trainer.load(tmp_path / "early", **{} if IS_VERL else {"load_optimizer_states": False})
        return base, early, late, go_on(trainer, [1])[1]

    settings = [*WEIGHTS_ONLY, *optimizer_settings("use_precision_aware_optimizer=true")]
    for flags, goes_back in ((OFF, False), (ON, True)):
        _, early, late, after = job("dp", settings, flags, go_back).extra
        assert (share_kept(after, late, early) > 0.5) == goes_back


@pytest.mark.parametrize("fraction", [1.0, pytest.param(0.5, marks=slow)])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_job_with_the_cpu_optimizer_goes_on_as_the_unbroken_one(job, shape, fraction):
    _, *expected = job(shape, cpu_adam(fraction), OFF, unbroken).extra

    torch.testing.assert_close(job(shape, cpu_adam(fraction), ON, resumed).extra, expected, rtol=0, atol=0)
    if IS_VERL and RELEASE.version.release >= (0, 8):  # stock resumes rightly on the others
        stock = job(shape, cpu_adam(fraction), OFF, resumed).extra
        assert not all(map(torch.equal, stock, expected))


@slow
@pytest.mark.skipif(IS_VERL and RELEASE.version.release < (0, 7, 1), reason="this release has no such setting")
@pytest.mark.parametrize("is_precision_aware", [True] if HAS_NEWEST_MEGATRON else [True, False])  # it refuses False
def test_the_cpu_optimizer_resumes_from_a_fully_reshardable_checkpoint(job, is_precision_aware):
    key = "dist_ckpt_optim_fully_reshardable"
    reshardable = setting(f"actor.megatron.{key}=True", f"policy.megatron_config.{key}=true")
    settings = [*cpu_adam(1.0, is_precision_aware), reshardable]
    _, *expected = job("dp", settings, OFF, unbroken).extra

    torch.testing.assert_close(job("dp", settings, ON, resumed).extra, expected, rtol=0, atol=0)


@slow
@pytest.mark.parametrize(("saver", "loader"), [(None, ON), (ON, None)], ids=["from stock", "into stock"])
@pytest.mark.parametrize("shape", ["dp", "pp"])
def test_a_whole_checkpoint_goes_on_as_the_unbroken_job_and_needs_no_correction(job, shape, saver, loader):
    _, *expected = job(shape, [], saver, unbroken).extra
    restarted = job(shape, [], loader, resumed)

    torch.testing.assert_close(restarted.extra, expected, rtol=0, atol=0)
    assert loader is None or restarted.patches["checkpoint"].state == "not_needed"


def saves_twice(trainer):
    """Save after each of the last two steps, and return the weights then and after two more."""
    for step in range(SAVED):
        trainer.step(make_rollouts(step))
        if step:
            trainer.save_step(step + 1)
    return go_on(trainer, range(SAVED, SAVED + 2))


def whole_steps(folder):
    return {file.relative_to(folder).parts[0] for file in Path(folder).rglob(".metadata")}


@saves_async
@pytest.mark.parametrize("shape", SHAPES)
def test_an_asynchronous_save_is_finalized_and_stock_resumes_it(job, tmp_path, shape):
    expected = job(shape, [ASYNC, KEEP_ONE], ON, saves_twice).extra

    assert (tmp_path / LATEST).read_text() == str(SAVED)
    assert whole_steps(tmp_path) == {f"global_step_{SAVED}"}
    torch.testing.assert_close(job(shape, [], None, resumed).extra, expected, rtol=0, atol=0)


@saves_async
@pytest.mark.parametrize("shape", SHAPES)
def test_stock_leaves_nothing_to_resume_from_after_asynchronous_saves(job, tmp_path, shape):
    job(shape, [ASYNC, KEEP_ONE], OFF, saves_twice)

    assert whole_steps(tmp_path) == set()
    if (tmp_path / LATEST).exists():  # it names a checkpoint without metadata
        with pytest.raises(RankFailedError):
            job(shape, [], None, resumed)
    else:
        assert job(shape, [], None, lambda trainer: trainer.resume()).extra == 0


@slow
@pytest.mark.skipif(not IS_VERL, reason="the fault is verl's")
@pytest.mark.parametrize("flags", [OFF, ON], ids=["off", "on"])
def test_the_only_checkpoint_outlives_a_save_that_fails(job, tmp_path, flags):
    def disk_is_full(*_, **__):
        raise OSError("No space left on device")

    def second_save_fails(trainer):
        from megatron.core import dist_checkpointing

        trainer.step(make_rollouts(0))
        trainer.save_step(1)
        dist_checkpointing.save = disk_is_full
        trainer.save_step(2)

    with pytest.raises(RankFailedError, match="No space left"):
        job("dp", [KEEP_ONE], flags, second_save_fails)
    is_lost = flags is OFF and RELEASE.version.release < (0, 7, 1)
    assert whole_steps(tmp_path) == (set() if is_lost else {"global_step_1"})


@slow
@pytest.mark.skipif(not IS_VERL or RELEASE.version.release >= (0, 7, 1), reason="only then are deletions put off")
def test_a_step_that_is_saved_twice_is_kept_and_the_one_before_is_deleted(job, tmp_path):
    def save_again(trainer):
        trainer.step(make_rollouts(0))
        for step in (1, 2, 2):
            trainer.save_step(step)

    job("dp", [KEEP_ONE], ON, save_again)
    assert whole_steps(tmp_path) == {"global_step_2"}


@slow
@pytest.mark.skipif(
    not IS_VERL or RELEASE.version.release < (0, 9), reason="only verl 0.9 starts several writes at once"
)
@pytest.mark.parametrize("has_own_queues", [True, False])
def test_writes_that_end_out_of_order_keep_their_own_results(job, monkeypatch, has_own_queues):
    from megatron.core.dist_checkpointing.strategies.filesystem_async import FileSystemWriterAsync

    write = FileSystemWriterAsync.write_preloaded_data_multiproc

    @functools.wraps(write)
    def optimizer_is_slow(transforms, use_msc, rank, buckets, results):
        time.sleep(any("/optimizer/" in str(file) for file, *_ in buckets))
        return write(transforms, use_msc, rank, buckets, results)

    monkeypatch.setattr(FileSystemWriterAsync, "write_preloaded_data_multiproc", staticmethod(optimizer_is_slow))

    def save_and_resume():
        _, *expected = job("dp", [ASYNC], ON, unbroken).extra
        torch.testing.assert_close(job("dp", [], None, resumed).extra, expected, rtol=0, atol=0)

    if has_own_queues:
        save_and_resume()
    else:
        monkeypatch.setattr("rlpatch.trainers.megatron.async_saves.WRITERS", ())
        with pytest.raises(RankFailedError, match="CheckpointException"):
            save_and_resume()
