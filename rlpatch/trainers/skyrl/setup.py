"""SkyRL's config, at the point where its entry points check it."""

import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import Any

from rlpatch import seams
from rlpatch.core import Site, UpstreamCall
from rlpatch.job import Observed
from rlpatch.seams import LaunchConfig, Setup
from rlpatch.trainers import known_code
from rlpatch.trainers.megatron.settings import setup_of
from rlpatch.trainers.skyrl.job import MEGATRON, live_job

NOTES = "rlpatch"  # an attribute of the workers' config
WITHOUT_OUTPUTS: dict[str, object] = {
    "logger": "console",
    **dict.fromkeys(("eval_before_train", "dump_data_batch", "dump_eval_results", "update_ref_every_epoch"), False),
    **dict.fromkeys(("ckpt_interval", "hf_save_interval", "eval_interval"), -1),
}


def notes_of(trainer_config: object) -> dict[str, bool]:
    """Return the markers that the driver left in the workers' config."""
    return dict(vars(trainer_config).get(NOTES, {}))


def _setup(call: UpstreamCall) -> Setup:
    job, trainer = live_job(call.argument("cfg"), Observed()), call.argument("cfg").trainer
    settings, model = job.get(MEGATRON), job.get(job.transformer_key)

    def set_ddp(key: str, value: object) -> None:
        if hasattr(settings.ddp_config, key):
            setattr(settings.ddp_config, key, value)
        else:  # it has no bucket size, but copies every entry of a plain dict
            settings.ddp_config = {**_fields(settings.ddp_config), key: value}

    given = {key: value for key, value in _fields(settings.ddp_config).items() if value}
    stages = model.get("virtual_pipeline_model_parallel_size")
    notes = vars(trainer).setdefault
    setup = setup_of(job, stages, given, set_ddp, model.__setitem__, lambda name: notes(NOTES, {}).update({name: True}))
    switches = {"use_kl_loss": False}
    if not _has_own_kl_reward():
        switches["use_kl_in_reward"] = False
    return dataclasses.replace(
        setup,
        notes=notes_of(trainer),
        drop_unread_reference=lambda: vars(trainer.algorithm).update(switches),
        drop_outputs=lambda: vars(trainer).update(WITHOUT_OUTPUTS),
        set_values=functools.partial(_set_values, call.argument("cfg")),
    )


def _set_values(config: object, values: Mapping[str, object]) -> None:
    for key, value in values.items():
        *sections, name = key.split(".")
        fields = _fields(config)
        for section in sections:
            if fields.get(section) is None:
                fields[section] = {}
            fields = _fields(fields[section])
        fields[name] = value


def _has_own_kl_reward() -> bool:
    """Return whether a subclass of the trainer has a KL reward of its own.

    That may use the reference model with no coefficient, as SkyRL's example of distillation does.
    """
    waiting = [getattr(sys.modules.get("skyrl.train.trainer"), "RayPPOTrainer", None)]
    while waiting and (trainer_class := waiting.pop()):
        if known_code.unknown_among([trainer_class.apply_reward_kl_penalty]):
            return True
        waiting += trainer_class.__subclasses__()
    return False


def _fields(config: object) -> dict[str, Any]:
    return config if isinstance(config, dict) else vars(config)


def _launch_config(call: UpstreamCall) -> LaunchConfig:
    return LaunchConfig("skyrl", dataclasses.asdict(call.argument("cfg")))


_VALIDATE = "skyrl.train.utils.utils:validate_cfg"
SETUP_SITES = seams.CONFIGURE.at(Site(_VALIDATE, takes="cfg", read=_setup))
SETUP_SITES |= seams.READ_CONFIG.at(Site(_VALIDATE, takes="cfg", read=_launch_config))
