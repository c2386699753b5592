"""The first process of a run: the launch's own entry point, with Ray kept on this machine."""

import sys
import traceback
from typing import Any

from rlpatch import bootstrap
from rlpatch.tools.rehearsal import journal, platform
from rlpatch.tools.rehearsal.cpu.cuda import returning
from rlpatch.tools.rehearsal.launch import gradients, plan

OBJECT_STORE = 2 << 30  # a small real model's weights pass through it


def main() -> None:
    """Run the launch's entry point, under rlpatch if this is the patched run, and record any error in the journal."""
    from rlpatch.tools.rehearsal.launch.server import run_python

    _start_ray_from_the_fork_server()
    try:
        if plan.current().patched:
            bootstrap.apply_quietly()
        run_python(plan.current().command)
    except Exception as error:
        traceback.print_exc()
        journal.write("error", text=_innermost(error))
        sys.exit(1)
    finally:
        gradients.note_patches()  # verl validates its config here, which is where `overlap` decides


def _innermost(error: BaseException) -> str:
    """Return the original error as text. Ray wraps a worker's error once for each process that it passes through."""
    while isinstance(cause := getattr(error, "cause", None), BaseException):
        error = cause
    return f"{type(error).__name__}: {error}"


def _start_ray_from_the_fork_server() -> None:
    """Make `ray.init` start a local cluster whose Python processes are forks of the server."""
    import ray

    init = ray.init

    def init_locally(*_: object, **options: Any) -> Any:
        requested = dict(options.get("runtime_env") or {})
        kept = {key: requested.pop(key) for key in ("env_vars", "worker_process_setup_hook") if key in requested}
        for key in filter(requested.get, requested):
            journal.changed(f"runtime_env.{key}", requested[key], None)
        cluster = platform.RAY_CLUSTER | {"num_cpus": 256, "num_gpus": 64, "object_store_memory": OBJECT_STORE}
        python, sys.executable = sys.executable, plan.current().python
        try:
            return init(**cluster, runtime_env=kept, _temp_dir=plan.current().ray_folder)
        finally:
            sys.executable = python

    vars(ray)["init"] = init_locally
    # The dashboard's server and the autoscaler would have nothing to do, and take seconds to start.
    node = ray._private.node.Node
    node.start_api_server = node.start_monitor = returning(None)


if __name__ == "__main__":
    main()
