"""verl's config, at the point where its entry points check it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from rlpatch import seams
from rlpatch.core import Site, UpstreamCall
from rlpatch.job import Observed
from rlpatch.seams import LaunchConfig, Setup
from rlpatch.trainers.megatron.settings import setup_of
from rlpatch.trainers.verl.job import MEGATRON, VerlJob, live_job

Facts = TypeVar("Facts")


def _setup(config: Any) -> Setup:
    from omegaconf import OmegaConf

    def set_in(section: str, key: str, value: object) -> None:
        OmegaConf.update(config, f"{section}.{key}", value, force_add=True)

    job = live_job(config, Observed())
    set_ddp, set_model = (functools.partial(set_in, each) for each in (VerlJob.ddp_key, VerlJob.transformer_key))
    stages = job.get(f"{MEGATRON}.virtual_pipeline_model_parallel_size")
    return setup_of(job, stages, dict(job.get(job.ddp_key) or {}), set_ddp, set_model)


def _launch_config(config: Any) -> LaunchConfig:
    from omegaconf import OmegaConf

    # Unresolved: a resolver may be the user's own code, and the rules follow plain references themselves.
    values: Any = OmegaConf.to_container(config, resolve=False)
    return LaunchConfig("verl", values)


def _read(read: Callable[[Any], Facts], call: UpstreamCall) -> Facts:
    return read(call.argument("config") or call.args[0].config)


def _sites(read: Callable[[Any], Facts]) -> tuple[Site[Facts], ...]:
    return (
        Site("verl.trainer.ppo.ray_trainer:RayPPOTrainer._validate_config", "<0.6", "", functools.partial(_read, read)),
        Site("verl.utils.config:validate_config", ">=0.6", "config", functools.partial(_read, read)),
    )


SETUP_SITES = seams.CONFIGURE.at(*_sites(_setup)) | seams.READ_CONFIG.at(*_sites(_launch_config))
