"""Read a YAML or JSON file: a trainer's config, a list of overrides, or a job description with a script in it."""

import re
from dataclasses import replace

from rlpatch.config.launch import CheckError, Contents, Form, Launch, Setting
from rlpatch.tools.check.readers import commands
from rlpatch.tools.check.readers.script import read_script
from rlpatch.tools.check.readers.source import Source
from rlpatch.tools.check.shell.text import Text
from rlpatch.tools.check.yaml_files import TooLargeError, read_yaml


def read_config(source: Source, *, strict: bool) -> Contents:
    """Return the launch in a YAML or JSON file. Without `strict`, a syntax error only means that it is not YAML."""
    try:
        settings = read_yaml(source.text.replace("\xa0", " "))  # as copied from a page
    except CheckError as error:
        if strict or isinstance(error, TooLargeError):
            raise
        return Contents()
    if "" in settings:
        return _overrides(settings[""].value, source)
    # Weights & Biases nests each section under `value`, and Megatron's tests list flags under MODEL_ARGS.
    settings = {re.sub(r"^(\w+)\.value(?=\.)|^MODEL_ARGS\.", r"\1", key): setting for key, setting in settings.items()}
    builds_on_verl = "ppo_" in str(settings.get("defaults", ""))
    trainer = "verl" if builds_on_verl else commands.trainer_of(list(settings))
    if trainer is None:
        return _embedded_script(settings, source)
    launch = Launch(trainer, Form.FRAGMENT, settings=settings)
    if trainer == "verl":
        commands.add_config(launch, source, ".", settings, settings.get("defaults", Setting(None)).line)
    return Contents([launch])


def _overrides(listed: object, source: Source) -> Contents:
    """Read a YAML list of `key=value` overrides."""
    line_numbers = [number for number, line in enumerate(source.text.split("\n"), 1) if line.lstrip().startswith("- ")]
    items = listed if isinstance(listed, list) else []
    words = [Text.on(number, str(item)) for item, number in zip(items, line_numbers + [1] * len(items), strict=False)]
    launch = commands.read_arguments(words, source, Form.FRAGMENT)
    return Contents([launch] if launch.trainer else [])


def _embedded_script(settings: dict[str, Setting], source: Source) -> Contents:
    """Read a script that is the value of a key, as in SkyPilot's `run: |`."""
    variables = {
        key.removeprefix("envs."): str(setting.value) for key, setting in settings.items() if key.startswith("envs.")
    }
    for setting in settings.values():
        if isinstance(setting.value, str) and commands.trainer_of(setting.value.split()):
            contents = read_script(replace(source, variables=variables), "\n" * (setting.line or 0) + setting.value)
            if contents.launches:
                return contents
    return Contents()
