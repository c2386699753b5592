"""Start `verl.trainer.main_ppo` as `python -m` would."""

import runpy
import sys

from rlpatch.tools.rehearsal.task import Task
from tests.harness.layout import Layout
from tests.harness.verl import config


def main(task: Task, layout: Layout, steps: int) -> None:
    """Train the task for this many steps."""
    sys.argv[1:] = [f"--config-name={config.config_name(layout)}", *config.overrides(task, layout, steps)]
    entry = "main_ppo_sync" if layout.second_trainer and config.RELEASE == (0, 8) else "main_ppo"
    runpy.run_module(f"verl.trainer.{entry}", run_name="__main__", alter_sys=True)
