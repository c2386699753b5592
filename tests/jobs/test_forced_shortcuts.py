"""Conditions that only a whole job has. By default the gradient is stock's, and with the shortcut forced it is not."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import sweep_models
from rlpatch.rehearsal.launch import host, runs
from rlpatch.rehearsal.launch.plan import Plan
from rlpatch.rehearsal.launch.reading import Command
from rlpatch.rehearsal.launch.result import result_of
from tests.jobs.matrix import ACTOR, VERL_BASE, on_ranks, under
from tests.support import NEWEST, TRAINER

pytestmark = [pytest.mark.slow, pytest.mark.skipif(TRAINER != "verl" or not NEWEST, reason="one release is enough")]
BASE = [*VERL_BASE, *on_ranks(1), "algorithm.adv_estimator=grpo", "data.shuffle=False"]  # the first group is dead
CORRECTION = ["actor_rollout_ref.rollout.calculate_log_probs=True", "++algorithm.rollout_correction.rollout_is=token"]
MTP = under("actor_rollout_ref.model", "mtp.enable=True", "mtp.enable_train=True", "trust_remote_code=True")
BY_TOKENS = under(ACTOR, "use_dynamic_bsz=True", "ppo_max_token_len_per_gpu=4096")
# The model, the settings, what is forced, and the reason that `skip` gives.
CASES = {
    "KL reward": ("qwen3", ["algorithm.use_kl_in_reward=True"], "old_log_probs", "the KL reward reads them"),
    "rollout correction": ("qwen3", CORRECTION, "old_log_probs", "rollout correction reads them"),
    "router replay": ("qwen3-a3b", [f"{ACTOR}.megatron.router_replay.mode=R2"], "old_log_probs", "router's routes"),
    "MTP": ("mimo", MTP, "dead_rows", "the MTP loss"),
    "images": (
        "qwen3.5",
        BY_TOKENS,
        "prefixes_whatever_the_images",
        "",
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with host.start(TRAINER, tmp_path_factory.mktemp("forced") / "server", {}) as started:
        yield started


@pytest.mark.parametrize(("model", "settings", "shortcut", "reason"), CASES.values(), ids=CASES)
def test_only_the_forced_shortcut_loses_stocks_gradient(server, tmp_path, model, settings, shortcut, reason):
    command = Command(TRAINER, [*BASE, *settings], {}, Path(__file__).parent)
    config = sweep_models.write([model], tmp_path / "model")
    plan = Plan(TRAINER, command.arguments, str(tmp_path / "rehearsal"), steps=1, counts_memory=False, model=config)
    stock = runs.run(server, command, plan, lambda _: None)
    assert stock.error is None

    def patched(*more):
        own = replace(plan, patched=True, command=[*plan.command, *more])
        shutil.rmtree(own.own, ignore_errors=True)
        return result_of(command, [stock, runs.run(server, command, own, lambda _: None)])

    careful = patched()
    assert careful["verdict"] == "equal", (careful["error"], careful["gap"])
    assert reason in (tmp_path / "rehearsal/patched/journal.jsonl").read_text()  # the driver's outcomes are there too
    forced = patched(f"++ray_kwargs.ray_init.runtime_env.worker_process_setup_hook=forcing.{shortcut}")
    print(forced["verdict"], forced["gap"], forced["error"])
    assert forced["verdict"] == "differs"
