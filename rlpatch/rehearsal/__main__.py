"""The driver process of a rehearsal job. `Job.run` starts it."""

import importlib
import json
import sys
from pathlib import Path

from rlpatch.rehearsal import platform
from rlpatch.rehearsal.layout import Layout
from rlpatch.rehearsal.task import Task

trainer, request = sys.argv[1], json.loads(sys.argv[2])
platform.install_in_driver()
task = Task(Path(request["folder"])).write(width=request.get("width", 64))
importlib.import_module(f"rlpatch.rehearsal.{trainer}.launch").main(task, Layout(**request["layout"]), request["steps"])
