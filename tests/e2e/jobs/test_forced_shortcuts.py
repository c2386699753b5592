"""Conditions that only a whole job has. By default the gradient is stock's, and with the shortcut forced it is not."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import sweep_models
from rlpatch.tools.rehearsal.launch import host, runs
from rlpatch.tools.rehearsal.launch.plan import Plan
from rlpatch.tools.rehearsal.launch.reading import Command
from rlpatch.tools.rehearsal.launch.result import result_of
from tests.e2e.jobs.matrix import ACTOR, VERL_BASE, on_megatron, on_ranks, under
from tests.support import RELEASE, TRAINER

pytestmark = [pytest.mark.slow, pytest.mark.skipif(str(RELEASE) != "verl 0.9.0", reason="the session newer_models")]
BASE = [*VERL_BASE, *on_ranks(1), "algorithm.adv_estimator=grpo", "data.shuffle=False"]  # first group: no advantage
BASE += [*on_megatron(vanilla_mbridge=False), "actor_rollout_ref.rollout.tensor_model_parallel_size=1"]
CORRECTION = ["actor_rollout_ref.rollout.calculate_log_probs=True", "++algorithm.rollout_correction.rollout_is=token"]
CORRECTION += ["++algorithm.rollout_correction.rollout_is_threshold=0.5"]  # a rehearsal's weights are otherwise all 1
MTP = under("actor_rollout_ref.model", "mtp.enable=True", "mtp.enable_train=True", "trust_remote_code=True")
KL_REWARD, REPLAY = ["algorithm.use_kl_in_reward=True"], [f"{ACTOR}.megatron.router_replay.mode=R2"]
# The model, the settings, what is forced, the reason that `skip` gives, and what forcing leads to.
CASES = {
    "KL reward": ("qwen3", KL_REWARD, "old_log_probs", "the KL reward reads them", "differs"),
    "rollout correction": ("qwen3", CORRECTION, "old_log_probs", "rollout correction reads them", "differs"),
    "router replay": ("qwen3-a3b", REPLAY, "old_log_probs", "router's routes", "patched_fails"),  # none were recorded
    "MTP": ("mimo", MTP, "dead_rows", "the MTP loss", "differs"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with host.start(TRAINER, tmp_path_factory.mktemp("forced") / "server", {}) as started:
        yield started


@pytest.mark.parametrize(("model", "settings", "shortcut", "reason", "end"), CASES.values(), ids=CASES)
def test_only_the_forced_shortcut_loses_stocks_gradient(server, tmp_path, model, settings, shortcut, reason, end):
    command = Command(TRAINER, [*BASE, *settings], {}, Path(__file__).parent)
    config = sweep_models.write([model], tmp_path / "model")
    plan = Plan(TRAINER, command.arguments, str(tmp_path / "rehearsal"), steps=2, counts_memory=False, model=config)
    stock = runs.run(server, command, plan, lambda _: None)
    assert stock.error is None

    def patched(*more):
        patched_plan = replace(plan, patched=True, command=[*plan.command, *more])
        shutil.rmtree(patched_plan.own, ignore_errors=True)
        return result_of(command, [stock, runs.run(server, command, patched_plan, lambda _: None)])

    careful = patched()
    assert careful["verdict"] == "equal", (careful["error"], careful["gap"])
    assert reason in (tmp_path / "rehearsal/patched/journal.jsonl").read_text()  # the driver's outcomes are there too
    command.variables["RLPATCH_VERIFY"] = "0"
    forced = patched(f"++ray_kwargs.ray_init.runtime_env.worker_process_setup_hook=tests.harness.forcing.{shortcut}")
    assert forced["verdict"] == end


@pytest.mark.parametrize("fused", [True, False], ids=["fused head", "logits"])
def test_a_vision_model_takes_a_micro_batch_of_one_where_stock_fails(server, tmp_path, fused):
    settings = [*on_ranks(2), *on_megatron(tensor_model_parallel_size=2), f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"]
    settings += under("actor_rollout_ref", f"model.use_fused_kernels={fused}")
    command = Command(TRAINER, [*BASE, *settings], {}, Path(__file__).parent)
    config = sweep_models.write(["qwen3-vl"], tmp_path / "model")
    plan = Plan(TRAINER, command.arguments, str(tmp_path / "rehearsal"), steps=1, counts_memory=False, model=config)
    stock, patched = (
        runs.run(server, command, replace(plan, patched=is_patched), lambda _: None) for is_patched in (False, True)
    )
    assert "divisible by tensor parallel size" in stock.error
    assert stock.reported("raised")[0]["text"] == stock.error
    assert patched.error is None
