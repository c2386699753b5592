"""Check the config of a job that is starting in this process."""

import sys
from collections.abc import Mapping

from rlpatch.config.launch import Finding, Form, Launch, Setting, flatten
from rlpatch.seams import LaunchConfig
from rlpatch.tools.check import releases
from rlpatch.tools.check.judge import judge


def check_config(
    config: LaunchConfig, variables: Mapping[str, str], patches: frozenset[str], flags: dict[str, str]
) -> list[Finding]:
    """Return the findings for a starting job's resolved config, on the installed release."""
    launch = Launch(
        config.trainer,
        Form.RESOLVED,
        settings={key: Setting(value) for key, value in flatten(config.values).items()},
        environment={name: Setting(text) for name, text in variables.items()},
        entry=getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", ""),
        patches=patches,
        flags=flags,
    )
    return judge(launch, releases.candidates(config.trainer, {}), {}).findings
