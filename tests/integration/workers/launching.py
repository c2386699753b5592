"""What this release does with a launch's arguments before it starts any worker."""

import importlib

from rlpatch.tools.rehearsal.task import Task
from tests.support import RELEASE, TRAINER


def arguments_of(layout, folder):
    """Return a test job's arguments, and the name of verl's config."""
    module = importlib.import_module(f"tests.harness.{TRAINER}.config")
    return module.overrides(Task(folder), layout, steps=1), module.config_name(layout) if TRAINER == "verl" else ""


def compose(arguments, name="ppo_trainer"):
    """Return the config that the trainer builds from these arguments."""
    if TRAINER == "skyrl":
        from skyrl.train.config import SkyRLTrainConfig

        return SkyRLTrainConfig.from_cli_overrides(list(arguments))
    import hydra

    with hydra.initialize_config_dir(str(RELEASE.folder / "trainer/config"), version_base=None):
        return hydra.compose(name, list(arguments))


def validate(config):
    """Validate the config as the trainer's entry point does before it starts any worker."""
    if TRAINER == "skyrl":
        importlib.import_module("skyrl.train.utils.utils").validate_cfg(config)
    elif RELEASE.version.release >= (0, 6):
        importlib.import_module("verl.utils.config").validate_config(config, True, False)
    else:
        from verl.trainer.ppo.ray_trainer import RayPPOTrainer

        trainer = RayPPOTrainer.__new__(RayPPOTrainer)
        vars(trainer).update(config=config, use_reference_policy=True, use_critic=False)
        trainer._validate_config()
