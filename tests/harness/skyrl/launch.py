"""Start `skyrl.train.entrypoints.main_base` as `python -m` would."""

import os
import runpy
import sys

from rlpatch.tools.rehearsal.skyrl.server import Server
from rlpatch.tools.rehearsal.task import Task
from tests.harness.layout import Layout
from tests.harness.skyrl import config


def main(task: Task, layout: Layout, steps: int) -> None:
    """Train the task for this many steps, with a rollout server in this process."""
    os.environ["SKYRL_DUMP_INFRA_LOG_TO_STDOUT"] = "1"
    sys.argv[1:] = config.overrides(task, layout, steps, Server(str(task.model)).url)
    runpy.run_module("skyrl.train.entrypoints.main_base", run_name="__main__", alter_sys=True)
