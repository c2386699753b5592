"""verl's config, at the first point where an entry point hands it over whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from rlpatch import seams
from rlpatch.core import Site, UpstreamCall
from rlpatch.job import Observed
from rlpatch.seams import LaunchConfig, Setup
from rlpatch.trainers.megatron.settings import setup_of
from rlpatch.trainers.verl.job import MEGATRON, ROLLOUT, WORKERS, VerlJob, live_job

if TYPE_CHECKING:
    from omegaconf import DictConfig

Facts = TypeVar("Facts")
NOTES = "rlpatch"  # a section of the workers' config
WITHOUT_OUTPUTS: dict[str, object] = {
    "trainer.logger": ["console"],
    **dict.fromkeys(("trainer.val_before_train", "trainer.val_only", "trainer.del_local_ckpt_after_load"), False),
    **dict.fromkeys(("trainer.save_freq", "trainer.test_freq", "rollout.test_freq"), -1),
    **dict.fromkeys(("trainer.rollout_data_dir", "trainer.validation_data_dir", f"{ROLLOUT}.trace.backend"), None),
    **dict.fromkeys(("global_profiler.steps", "trainer.profile_steps"), None),
    **{f"skip.{kind}.enable": False for kind in ("rollout", "rollout_tq", "async_rollout")},  # caches of rollouts
    **dict.fromkeys((f"{ROLLOUT}.skip_rollout", f"{ROLLOUT}.skip.enable"), False),
    "trainer.critic_warmup": 0,  # or the policy's first update would be many steps away
}
_last_read: dict[str, tuple[object, str]] = {}  # by reader: the config, and at which site


def _setup(config: DictConfig) -> Setup:
    from omegaconf import OmegaConf

    def set_in(section: str, key: str, value: object) -> None:
        OmegaConf.update(config, f"{section}.{key}", value, force_add=True)

    job = live_job(config, Observed())
    set_ddp, set_model = (functools.partial(set_in, section) for section in (VerlJob.ddp_key, VerlJob.transformer_key))
    stages = job.get(f"{MEGATRON}.virtual_pipeline_model_parallel_size")
    given = dict(job.get(job.ddp_key) or {})
    setup = setup_of(job, stages, given, set_ddp, set_model, lambda name: set_in(f"{WORKERS}.{NOTES}", name, True))

    def drop_unread_reference() -> None:
        for key in job.unread_kl_switches:
            OmegaConf.update(config, key, False)

    def drop_outputs() -> None:
        for key, value in WITHOUT_OUTPUTS.items():
            if OmegaConf.select(config, key, default=None) is not None:
                OmegaConf.update(config, key, value, merge=False)

    def set_values(values: Mapping[str, object]) -> None:
        for key, value in values.items():
            OmegaConf.update(config, key, value, force_add=True)

    setup = replace(setup, notes=job.get(f"{WORKERS}.{NOTES}") or {}, set_values=set_values)
    return replace(setup, drop_unread_reference=drop_unread_reference, drop_outputs=drop_outputs)


def _launch_config(config: DictConfig) -> LaunchConfig:
    from omegaconf import OmegaConf

    # Unresolved: a resolver may be the user's own code, and the rules follow plain references themselves.
    values: Any = OmegaConf.to_container(config, resolve=False)
    return LaunchConfig("verl", values)


def _read(read: Callable[[DictConfig], Facts], where: str, call: UpstreamCall) -> Facts | None:
    """Return `read(config)` at the first site that sees a config, and None at later ones and in the workers."""
    config = call.argument("config") or call.args[0].config
    # Several patches may read the same call, each after the last has changed the config.
    last_config, last_call = _last_read.get(read.__name__, (None, None))
    is_new = WORKERS in config and NOTES not in iter(config[WORKERS]) and last_config is not config
    if not (is_new or (last_config is config and last_call == where)):
        return None
    _last_read[read.__name__] = config, where
    return read(config)


def _sites(read: Callable[[DictConfig], Facts]) -> list[Site[Facts | None]]:
    places = (
        ("verl.trainer.ppo.ray_trainer:RayPPOTrainer._validate_config", "<0.6", ""),
        ("verl.utils.config:validate_config", ">=0.6", "config"),
        # Some entry points skip that, but every trainer's constructor asks this.
        ("verl.trainer.ppo.utils:need_critic", ">=0.6", "config"),
    )
    return [Site(*place, functools.partial(_read, read, place[0])) for place in places]


SETUP_SITES = seams.CONFIGURE.at(*_sites(_setup)) | seams.READ_CONFIG.at(*_sites(_launch_config))
