"""The driver process of a rehearsal job. `Job.run` starts it."""

import importlib
import json
import sys
from pathlib import Path

from rlpatch.tools.rehearsal import platform
from rlpatch.tools.rehearsal.task import Task
from tests.harness.layout import Layout

trainer, request = sys.argv[1], json.loads(sys.argv[2])
platform.install_in_driver()
task = Task(Path(request["folder"])).write(width=request.get("width", 64))
importlib.import_module(f"tests.harness.{trainer}.launch").main(task, Layout(**request["layout"]), request["steps"])
