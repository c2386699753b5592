"""Set up each process of a Ray job for a test: the CPU platform, the probe, and a copy of the logged metrics."""

import functools
import json
import os
from pathlib import Path

from rlpatch.core.imports import after_import
from rlpatch.tools.rehearsal import engines, platform
from rlpatch.tools.rehearsal.launch import plan
from tests.harness import probe, stalls

METRICS_FILE = "metrics.jsonl"


@functools.cache
def install():
    """Install the CPU platform and the instruments in this process. Ray calls this in each worker."""
    engine = os.environ.get("HARNESS_ENGINE", plan.QUICK_ENGINE)
    os.environ.update(engines.REAL[engine].VARIABLES if engine in engines.REAL else {})
    platform.install(engine)
    after_import("verl.utils.logger.aggregate_logger", lambda module: _record_metrics_of(module.LocalLogger))
    after_import("skyrl.train.utils.tracking", lambda module: _record_metrics_of(module.ConsoleLogger))
    if stalls.PAUSE_VARIABLE in os.environ:
        stalls.install(_steps_logged)


def install_in_driver():
    """Do as `install` does, and make `ray.init` start a local cluster whose workers do the same."""
    install()
    after_import("ray", _start_ray_locally)


def _steps_logged(folder):
    file = folder / METRICS_FILE
    return file.read_text().count("\n") if file.exists() else 0


def _start_ray_locally(ray):
    init = ray.init

    def init_locally(**options):
        runtime_env = {**(options.get("runtime_env") or {}), "worker_process_setup_hook": f"{__name__}.install"}
        return init(**{**options, **platform.RAY_CLUSTER, "runtime_env": runtime_env})

    ray.init = init_locally


def _record_metrics_of(logger_class):
    """Copy each training step's metrics to a file, since the console logger's text differs between releases."""
    log = logger_class.log

    def record_then_log(self, data, step):
        numbers = {key: float(value) for key, value in data.items() if hasattr(value, "__float__")}
        if probe.FOLDER_VARIABLE in os.environ and any(key.endswith("/step") and "timing" in key for key in numbers):
            with Path(os.environ[probe.FOLDER_VARIABLE], METRICS_FILE).open("a") as file:
                print(json.dumps(numbers), file=file)
        log(self, data, step)

    logger_class.log = record_then_log
