"""verl's config, at the point where every entry point checks it."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from rlpatch.core import Call, Seam, Site
from rlpatch.core.seams import LaunchConfig, Setup
from rlpatch.trainers import model_config


def _setup(config: Any) -> Setup | None:
    from omegaconf import OmegaConf

    workers = config.actor_rollout_ref
    if workers.actor.strategy != "megatron":
        return None
    megatron, model = workers.actor.megatron, workers.model
    per_replica = megatron.tensor_model_parallel_size * megatron.pipeline_model_parallel_size
    ignored = megatron.use_mbridge and is_before("0.6")

    def set_in(group: str, key: str, value: object) -> None:
        OmegaConf.update(megatron, f"{group}.{key}", value, force_add=True)

    return Setup(
        dp=config.trainer.nnodes * config.trainer.n_gpus_per_node // per_replica,
        virtual_pipeline=(megatron.virtual_pipeline_model_parallel_size or 1) > 1,
        not_dense_text=model_config.why_not_dense_text(model_config.read(model.path)),
        ddp=dict(megatron.get("override_ddp_config") or {}),
        transformer=dict(megatron.override_transformer_config),
        has_adapters=bool((model.get("lora") or {}).get("rank") or (model.get("mtp") or {}).get("enable")),
        buckets_in_checkpoints=_buckets_in_checkpoints(config),
        obstacle="verl 0.5 ignores its DDP settings under mbridge" if ignored else None,
        set_ddp=functools.partial(set_in, "override_ddp_config"),
        set_transformer=functools.partial(set_in, "override_transformer_config"),
    )


def is_before(release: str) -> bool:
    """A development version counts as the release that it leads to, and one that cannot be read as the newest."""
    try:
        return Version(Version(sys.modules["verl"].__version__).base_version) < Version(release)
    except InvalidVersion:
        return False


def _buckets_in_checkpoints(config: Any) -> str | None:
    actor, trainer = config.actor_rollout_ref.actor, config.trainer
    if actor.megatron.get("dist_ckpt_optim_fully_reshardable", True) or not actor.megatron.use_distributed_optimizer:
        return None
    saved_before = Path(trainer.default_local_dir, "latest_checkpointed_iteration.txt").exists()
    if (
        trainer.save_freq > 0
        or trainer.resume_mode == "resume_path"
        or (trainer.resume_mode == "auto" and saved_before)
    ):
        return "actor_rollout_ref.actor.megatron.dist_ckpt_optim_fully_reshardable=True"
    return None


def _launch_config(config: Any) -> LaunchConfig:
    from omegaconf import OmegaConf

    # Unresolved: a resolver may be the user's own code, and the rules follow plain references themselves.
    values: Any = OmegaConf.to_container(config, resolve=False)
    return LaunchConfig("verl", values)


def _read_argument(read: Callable[[Any], object], call: Call) -> object:
    return read(call.argument("config"))


def _read_trainer(read: Callable[[Any], object], call: Call) -> object:
    return read(call.args[0].config)


def _sites(read: Callable[[Any], object]) -> list[Site]:
    method = "verl.trainer.ppo.ray_trainer:RayPPOTrainer._validate_config"
    return [
        Site(method, "<0.6", read=functools.partial(_read_trainer, read)),
        Site("verl.utils.config:validate_config", ">=0.6", "config", functools.partial(_read_argument, read)),
    ]


# The later seam's wrapper is the outer one, so the rules see the config before any patch has changed it.
SETUP_SITES = {Seam.CONFIGURE: _sites(_setup), Seam.READ_CONFIG: _sites(_launch_config)}
