"""SkyRL's config, at the point where its entry point checks it."""

import dataclasses
import functools
import os
from typing import Any

from rlpatch.core import Call, Seam, Site
from rlpatch.core.seams import LaunchConfig, Setup
from rlpatch.trainers import model_config


def _setup(call: Call) -> Setup | None:
    config = call.argument("cfg").trainer
    if config.strategy != "megatron":
        return None
    settings, placement = config.policy.megatron_config, config.placement
    per_replica = settings.tensor_model_parallel_size * settings.pipeline_model_parallel_size
    hugging_face, transformer = model_config.read(config.policy.model.path), settings.transformer_config_kwargs
    saved_before = "://" in config.ckpt_path or os.path.exists(
        os.path.join(config.ckpt_path, "latest_ckpt_global_step.txt")
    )
    checkpoints = config.ckpt_interval > 0 or config.resume_mode == "from_path"
    checkpoints = checkpoints or (config.resume_mode == "latest" and saved_before)
    fix = "trainer.policy.megatron_config.dist_ckpt_optim_fully_reshardable=true"
    per_token = transformer.get("calculate_per_token_loss")
    return Setup(
        dp=placement.policy_num_nodes * placement.policy_num_gpus_per_node // per_replica,
        virtual_pipeline=(transformer.get("virtual_pipeline_model_parallel_size") or 1) > 1,
        not_dense_text=model_config.why_not_dense_text(hugging_face),
        # Its defaults are false, and cannot be told from a user's choice.
        ddp={key: value for key, value in _fields(settings.ddp_config).items() if value},
        transformer=transformer,
        has_adapters=bool(config.policy.model.lora.rank or getattr(getattr(config, "mtp", None), "enabled", False)),
        buckets_in_checkpoints=fix if checkpoints and not settings.dist_ckpt_optim_fully_reshardable else None,
        obstacle="SkyRL does not allow it with calculate_per_token_loss" if per_token else None,
        set_ddp=functools.partial(_set_ddp, settings),
        set_transformer=transformer.__setitem__,
    )


def _fields(config: Any) -> dict[str, Any]:
    return config if isinstance(config, dict) else vars(config)


def _set_ddp(settings: Any, key: str, value: object) -> None:
    if hasattr(settings.ddp_config, key):
        setattr(settings.ddp_config, key, value)
    else:  # it has no bucket size, but copies every entry of a plain dict
        settings.ddp_config = {**_fields(settings.ddp_config), key: value}


def _launch_config(call: Call) -> LaunchConfig:
    return LaunchConfig("skyrl", dataclasses.asdict(call.argument("cfg")))


_VALIDATE = "skyrl.train.utils.utils:validate_cfg"
# The later seam's wrapper is the outer one, so the rules see the config before any patch has changed it.
SETUP_SITES = {
    Seam.CONFIGURE: [Site(_VALIDATE, takes="cfg", read=_setup)],
    Seam.READ_CONFIG: [Site(_VALIDATE, takes="cfg", read=_launch_config)],
}
