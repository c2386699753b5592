"""verl's config, at the first point where an entry point hands it over whole."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from rlpatch import seams
from rlpatch.core import Site, UpstreamCall
from rlpatch.job import Observed
from rlpatch.seams import LaunchConfig, Setup
from rlpatch.trainers.megatron.settings import setup_of
from rlpatch.trainers.verl.job import MEGATRON, WORKERS, VerlJob, live_job

Facts = TypeVar("Facts")
NOTES = "rlpatch"  # a section of the workers' config
_last_read: dict[str, object] = {}  # by reader


def _setup(config: Any) -> Setup:
    from omegaconf import OmegaConf

    def set_in(section: str, key: str, value: object) -> None:
        OmegaConf.update(config, f"{section}.{key}", value, force_add=True)

    job = live_job(config, Observed())
    set_ddp, set_model = (functools.partial(set_in, each) for each in (VerlJob.ddp_key, VerlJob.transformer_key))
    stages = job.get(f"{MEGATRON}.virtual_pipeline_model_parallel_size")
    given = dict(job.get(job.ddp_key) or {})
    return setup_of(job, stages, given, set_ddp, set_model, lambda name: set_in(f"{WORKERS}.{NOTES}", name, True))


def _launch_config(config: Any) -> LaunchConfig:
    from omegaconf import OmegaConf

    # Unresolved: a resolver may be the user's own code, and the rules follow plain references themselves.
    values: Any = OmegaConf.to_container(config, resolve=False)
    return LaunchConfig("verl", values)


def _read(read: Callable[[Any], Facts], call: UpstreamCall) -> Facts | None:
    config = call.argument("config") or call.args[0].config
    is_known = _last_read.get(read.__name__) is config or WORKERS not in config or NOTES in config[WORKERS]
    _last_read[read.__name__] = config
    return None if is_known else read(config)


def _sites(read: Callable[[Any], Facts]) -> tuple[Site[Facts | None], ...]:
    once = functools.partial(_read, read)
    return (
        Site("verl.trainer.ppo.ray_trainer:RayPPOTrainer._validate_config", "<0.6", "", once),
        Site("verl.utils.config:validate_config", ">=0.6", "config", once),
        # Some entry points skip that, but every trainer's constructor asks this.
        Site("verl.trainer.ppo.utils:need_critic", ">=0.6", "config", once),
    )


SETUP_SITES = seams.CONFIGURE.at(*_sites(_setup)) | seams.READ_CONFIG.at(*_sites(_launch_config))
