"""Switch the CPU platform on. Each adapter runs when its module is imported, so Ray's helper processes stay light."""

import functools
import multiprocessing.context
import os
from typing import Any

from rlpatch.core.imports import after_import
from rlpatch.tools.rehearsal import engines, journal
from rlpatch.tools.rehearsal.cpu import absent, cuda, megatron, offload, packages, transformer_engine
from rlpatch.tools.rehearsal.launch.plan import QUICK_ENGINE
from rlpatch.tools.rehearsal.skyrl import platform as skyrl
from rlpatch.tools.rehearsal.verl import platform as verl

RAY_CLUSTER = {
    "address": "local",  # never the user's cluster
    "num_cpus": 32,
    "num_gpus": 16,  # only bookkeeping, so that the trainers' placement groups fit
    "include_dashboard": False,
    "object_store_memory": 300 << 20,
}


@functools.cache
def install(engine: str = QUICK_ENGINE) -> None:
    """Make the trainers and Megatron run on the CPU in this process. Call it before they are imported."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron compiles small functions, which takes minutes here
    # Megatron spawns helpers as it saves. Each would import everything again, and without this platform.
    contexts = vars(multiprocessing.context)["_concrete_contexts"]
    contexts["spawn"] = contexts["fork"]
    packages.install()
    absent.install(engine)
    transformer_engine.install()
    after_import("datasets.arrow_dataset", _filter_in_one_process)
    after_import("ray.exceptions", _record_task_errors)
    parts = [part.ADAPTERS for part in (cuda, transformer_engine, megatron, verl, skyrl, offload)]
    for adapters in (*parts, skyrl.WITHOUT_VLLM if engine == QUICK_ENGINE else engines.REAL[engine].ADAPTERS):
        for module, adapt in adapters.items():
            after_import(module, adapt)


def _filter_in_one_process(datasets: Any) -> None:
    """Filter data sets in this process. The trainers would start up to eight more, however few the prompts."""
    original_filter = datasets.Dataset.filter
    datasets.Dataset.filter = lambda *args, **kwargs: original_filter(*args, **kwargs | {"num_proc": None})


def _record_task_errors(exceptions: Any) -> None:
    """Record each Ray task's error in the journal as soon as it is raised.

    Ray shows one rank's error only once the others have ended, and they may wait for that rank for ever.
    """
    init = exceptions.RayTaskError.__init__

    def init_and_record(error: Any, *args: Any, **kwargs: Any) -> None:
        init(error, *args, **kwargs)
        journal.write("raised", text=f"{type(error.cause).__name__}: {error.cause}")

    exceptions.RayTaskError.__init__ = init_and_record
