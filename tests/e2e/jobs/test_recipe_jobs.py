"""`rlpatch recipe run`, whole. Overrides shrink the job and move it to the CPU, and the rest is the recipe's."""

import json
import os
import re
import runpy

import pytest

from rlpatch.tools.recipes import all_recipes
from rlpatch.tools.rehearsal import task
from tests.harness.job import DemoJob, JobFailedError
from tests.harness.layout import Layout
from tests.support import RELEASE, ROOT, TRAINER, status, with_model
from tests.unit.tools.recipes.sources import prepare_all

pytestmark = pytest.mark.slow
RECIPES = [recipe for recipe in all_recipes() if f"{recipe.trainer} {recipe.releases[0]}" == str(RELEASE)]
QWEN_MOE = "skyrl-qwen3-30b-a3b"


def shrink_verl(recipe, model):
    """Yield the overrides that run a verl recipe on two CPU ranks."""
    yield from (
        f"actor_rollout_ref.model.path='{model}'",
        "actor_rollout_ref.actor.optim.lr=3e-3",
        "actor_rollout_ref.actor.ppo_mini_batch_size=4",
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=512",
        "data.train_batch_size=4",
        "data.max_response_length=8",
        "data.max_prompt_length=256",
        "trainer.nnodes=1",
        "trainer.n_gpus_per_node=2",
        "trainer.total_training_steps=2",
        # A random model solves no problem, so it is rewarded for something that it can learn.
        f"reward.custom_reward_function.path='{task.__file__}'",
        "trainer.device=cpu",
        "actor_rollout_ref.rollout.name=transformers",
        "actor_rollout_ref.rollout.agent.num_workers=1",
        "reward.num_workers=1",
        "data.dataloader_num_workers=0",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    )
    if recipe.name.endswith("fsdp"):
        yield "+actor_rollout_ref.model.override_config.attn_implementation=sdpa"


def shrink_skyrl(recipe, model):
    """Start a rollout server, and yield the overrides that run a SkyRL recipe on two CPU ranks."""
    from rlpatch.tools.rehearsal.skyrl.server import Server

    yield from (
        f"trainer.policy.model.path='{model}'",
        "trainer.policy.optimizer_config.lr=3e-3",
        "trainer.train_batch_size=16",
        "trainer.policy_mini_batch_size=16",
        "trainer.max_prompt_length=256",
        "generator.sampling_params.max_generate_length=8",
        "trainer.placement.policy_num_nodes=1",
        "trainer.placement.policy_num_gpus_per_node=2",
        "trainer.placement.ref_num_gpus_per_node=2",
        "trainer.max_training_steps=2",
        "environment.env_class=letters",
        "trainer.placement.colocate_all=false",
        f"generator.inference_engine.external_proxy_url={Server(str(model)).url}",
        "generator.inference_engine.enable_ray_prometheus_stats=false",
        "trainer.enable_ray_gpu_monitor=false",
        "data.dataloader.num_workers=0",
        f"trainer.log_path='{model.parent}/logs'",
    )
    if recipe.name == QWEN_MOE:
        yield "trainer.policy.megatron_config.tensor_model_parallel_size=1"
        yield "trainer.policy.megatron_config.expert_model_parallel_size=2"
        yield "trainer.max_tokens_per_microbatch=512"


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_unedited_it_passes_rehearse(recipe, shell):
    names = [*re.findall(r"model\.path=\S+/(\S+)", " ".join(recipe.settings())), "qwen2"]  # SkyRL's default
    model = runpy.run_path(str(ROOT / "benchmarks/sweep_models.py"))["write"](names[:1], shell.folder / "model")
    done = shell.rlpatch("rehearse", str(recipe.file), f"--model={model}", "--steps=1", "--json", timeout=900)
    result = json.loads(done.stdout)
    assert (result["verdict"], result["gap"] < 1e-5) == ("equal", True)
    acting = {name for name, outcome in result["patches"].items() if outcome["state"] == "applied"}
    on_megatron = {"overlap", "logits", "prefix"} if "fsdp" not in recipe.name else set()
    assert {"balance", "pack", *on_megatron} <= acting
    assert "failed" not in {outcome["state"] for outcome in result["patches"].values()}


# The task's model has no latent attention, which that recipe's settings need.
@pytest.mark.parametrize(
    "recipe", [recipe for recipe in RECIPES if "deepseek" not in recipe.name], ids=lambda recipe: recipe.name
)
def test_shrunk_it_trains_two_steps_and_saves(recipe, tmp_path, monkeypatch):
    prepare_all(tmp_path / "home")
    model = task.Task(tmp_path).write(experts=4 if recipe.name == QWEN_MOE else 0).model
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/harness/boot"), prepend=os.pathsep)
    monkeypatch.setenv("SKYRL_DUMP_INFRA_LOG_TO_STDOUT", "1")
    overrides = {"verl": shrink_verl, "skyrl": shrink_skyrl}[TRAINER](recipe, model)
    command = ("-m", "rlpatch", "recipe", "run", recipe.name, "--dir", str(tmp_path), "--set=strict=true", *overrides)
    job = DemoJob(TRAINER, tmp_path, Layout(dp=2), steps=2, driver=command)
    try:
        job.run()
    except JobFailedError:
        print(job.log.read_text()[-8000:])
        raise
    report = status(tmp_path)
    print(job.series("grad_norm"), report["patches"])
    assert len(job.metrics()) == report["steps"] == 2
    assert all(0 < norm < float("inf") for norm in job.series("grad_norm"))
    assert [rank["phases"]["checkpoint"] > 0 for rank in with_model(report) if rank["role"] != "ref"] == [True, True]
    assert any(key.startswith(("val-core/", "eval/")) for key in job.metrics()[-1])
    assert list(tmp_path.glob(f"home/ckpts/{recipe.name}/global_step_*"))
    inactive = {name for name, outcome in report["patches"].items() if outcome["state"] in ("unsupported", "failed")}
    assert inactive == ({"skip"} if recipe.name == "skyrl-starter" else set())  # its KL loss acts on every sample
