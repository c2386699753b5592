"""The command-line overrides of a SkyRL test job."""

import json

from rlpatch.tools.rehearsal.task import GROUP_SIZE, PROMPTS_PER_STEP, RESPONSE_TOKENS, Task
from tests.harness.layout import Layout


def overrides(task: Task, layout: Layout, steps: int, server_url: str | None = None) -> list[str]:
    """Return the arguments that train the toy task on a CPU with this layout."""
    trainer: dict[str, object] = {
        "strategy": "megatron",
        "logger": "console",
        "bf16": False,
        "epochs": 100,
        "max_training_steps": steps,
        "train_batch_size": PROMPTS_PER_STEP,
        "policy_mini_batch_size": PROMPTS_PER_STEP,
        "micro_train_batch_size_per_gpu": 4,
        "micro_forward_batch_size_per_gpu": 4,
        "policy.model.path": str(task.model),
        "policy.optimizer_config.lr": layout.learning_rate,
        "policy.megatron_config.optimizer_config_kwargs.bf16": False,
        "policy.megatron_config.optimizer_config_kwargs.params_dtype": "float32",
        "algorithm.use_kl_loss": True,
        "placement.colocate_all": False,
        "placement.colocate_policy_ref": layout.offload,  # sharing devices is what makes SkyRL offload
        "eval_interval": -1,
        "ckpt_interval": -1,
        "enable_ray_gpu_monitor": False,
        "export_path": str(task.folder / "exports"),
        "ckpt_path": str(task.folder / "checkpoints"),
        "log_path": str(task.folder / "logs"),
    }
    for role in ("policy", "ref"):
        shares_layout = role == "policy" or layout.offload
        trainer[f"placement.{role}_num_gpus_per_node"] = layout.ranks if shares_layout else 1
        trainer[f"{role}.megatron_config.pipeline_model_parallel_size"] = layout.pp if shares_layout else 1
        trainer[f"{role}.megatron_config.tensor_model_parallel_size"] = layout.tp if shares_layout else 1
    settings = {f"trainer.{key}": value for key, value in trainer.items()} | {
        "data.train_data": [str(task.prompts)],
        "data.val_data": [],
        "data.dataloader.num_workers": 0,
        "environment.env_class": "letters",
        "generator.batched": True,
        "generator.n_samples_per_prompt": GROUP_SIZE,
        "generator.sampling_params.max_generate_length": RESPONSE_TOKENS,
        "generator.inference_engine.model_dtype": "float32",
        "generator.inference_engine.enable_ray_prometheus_stats": False,
        "generator.inference_engine.external_proxy_url": server_url,
    }
    return [*(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()), *layout.overrides]
