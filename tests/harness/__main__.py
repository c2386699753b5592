"""The driver process of a test job: `python -m tests.harness TRAINER REQUEST`, where the request is JSON."""

import importlib
import json
import sys
from pathlib import Path

from rlpatch.tools.rehearsal.task import Task
from tests.harness import instruments
from tests.harness.layout import Layout

trainer, request = sys.argv[1], json.loads(sys.argv[2])
instruments.install_in_driver()
task = Task(Path(request["folder"])).write()
importlib.import_module(f"tests.harness.{trainer}.launch").main(task, Layout(**request["layout"]), request["steps"])
