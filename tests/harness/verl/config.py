"""The Hydra overrides of a verl test job, for each release."""

import verl
from packaging.version import Version

from rlpatch.tools.rehearsal import task as task_module
from rlpatch.tools.rehearsal.task import GROUP_SIZE, PROMPTS_PER_STEP, RESPONSE_TOKENS, Task
from rlpatch.tools.rehearsal.verl.platform import ROLLOUT
from tests.harness.layout import Layout

RELEASE = Version(verl.__version__).release[:2]


def is_fsdp(layout: Layout) -> bool:
    """Return whether the layout's overrides choose FSDP in place of Megatron."""
    return any(override.endswith(("strategy=fsdp", "strategy=fsdp2")) for override in layout.overrides)


def config_name(layout: Layout) -> str:
    """Return the name of the Hydra config that this release needs for the layout."""
    return "ppo_trainer" if RELEASE >= (0, 9) or is_fsdp(layout) else "ppo_megatron_trainer"


def overrides(task: Task, layout: Layout, steps: int) -> list[str]:
    """Return the arguments that train the toy task on a CPU with this layout."""
    workers = {
        "model.path": task.model,
        "model.use_remove_padding": RELEASE >= (0, 7) or not is_fsdp(layout),
        "actor.optim.lr": layout.learning_rate,
        "actor.optim.total_training_steps": 1000,
        "actor.ppo_mini_batch_size": PROMPTS_PER_STEP,
        "actor.ppo_micro_batch_size_per_gpu": 2,
        "actor.use_dynamic_bsz": True,
        "actor.ppo_max_token_len_per_gpu": 384,
        "actor.use_kl_loss": True,
        "ref.log_prob_micro_batch_size_per_gpu": 4,
        "rollout.log_prob_micro_batch_size_per_gpu": 4,
        "rollout.name": ROLLOUT,
        "rollout.mode": "async",
        "rollout.n": GROUP_SIZE,
        "rollout.tensor_model_parallel_size": layout.ranks,
        "rollout.calculate_log_probs": True,
        "rollout.agent.num_workers": 1,
    }
    for role in ("actor", "ref"):
        backend = _fsdp(layout) if is_fsdp(layout) else _megatron(layout, role)
        workers |= {f"{role}.{key}": value for key, value in backend.items()}
    if is_fsdp(layout):
        workers["model.override_config.attn_implementation"] = "sdpa"
    settings = {f"actor_rollout_ref.{key}": value for key, value in workers.items()} | _driver(task, layout, steps)
    engine = ["model_engine=megatron"] if RELEASE >= (0, 9) and not is_fsdp(layout) else []
    return [*engine, *(f"++{key}={_quoted(value)}" for key, value in settings.items()), *layout.overrides]


def _megatron(layout: Layout, role: str) -> dict[str, object]:
    settings: dict[str, object] = {
        "pipeline_model_parallel_size": layout.pp,
        "tensor_model_parallel_size": layout.tp,
        "use_mbridge": True,
        "param_offload": layout.offload,
    }
    if role == "actor":
        settings["optimizer_offload"] = layout.offload
    if RELEASE >= (0, 6):
        settings["dtype"] = "float32"
    if RELEASE >= (0, 7):
        settings["vanilla_mbridge"] = True
    return {f"megatron.{key}": value for key, value in settings.items()}


def _fsdp(layout: Layout) -> dict[str, object]:
    return {"fsdp_config.param_offload": layout.offload, "use_torch_compile": False}


def _driver(task: Task, layout: Layout, steps: int) -> dict[str, object]:
    settings: dict[str, object] = {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": task.prompts,
        "data.val_files": task.prompts,
        "data.train_batch_size": PROMPTS_PER_STEP,
        "data.max_prompt_length": 64,
        "data.max_response_length": RESPONSE_TOKENS,
        "data.dataloader_num_workers": 0,
        "data.seed": 0,
        "trainer.nnodes": 1,
        "trainer.n_gpus_per_node": layout.ranks,
        "trainer.logger": ["console"],
        "trainer.val_before_train": False,
        "trainer.total_training_steps": steps,
        "trainer.default_local_dir": task.folder / "checkpoints",
    }
    if RELEASE >= (0, 7):
        settings |= {"reward.num_workers": 1, "reward.custom_reward_function.path": task_module.__file__}
    if RELEASE >= (0, 9):  # earlier releases use the device only to name Ray's resource
        settings |= {"trainer.device": "cpu", "trainer.use_v1": not layout.second_trainer}
    if RELEASE >= (0, 8):
        settings["transfer_queue.backend.SimpleStorage.num_data_storage_units"] = 1
    return settings


def _quoted(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_quoted, value))}]"
    return str(value) if isinstance(value, int | float) else "'" + str(value).replace("'", "\\'") + "'"
