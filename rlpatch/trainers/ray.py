"""Where a Ray job starts and ends.

`connect` is private, but it is the one place that sees the final runtime env. Wrapping `ray.init`
clashes with `ray job submit`, and `RAY_RUNTIME_ENV_HOOK` is skipped under `uv run`.
"""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rlpatch import seams
from rlpatch.core import Site, Upstream, UpstreamCall
from rlpatch.seams import Connection, Submission

if TYPE_CHECKING:
    from ray.actor import ActorHandle

# Ray copies the setup hook into this variable, and `ray job submit` passes it on to the driver.
SETUP_HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"


def is_connected() -> bool:
    """Return whether this process is connected to Ray, without importing it."""
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def is_worker() -> bool:
    """Return whether this process is one of Ray's workers, and not a driver."""
    worker: Any = sys.modules.get("ray._private.worker")
    return is_connected() and worker.global_worker.mode == worker.WORKER_MODE


def _connection(call: UpstreamCall) -> Connection:
    config = call.argument("job_config")
    is_driver = call.argument("mode") == sys.modules["ray._private.worker"].SCRIPT_MODE
    is_dashboard = str(call.argument("namespace")).startswith("_ray_internal")
    if not is_driver or is_dashboard:
        return Connection(starts_job=False, runtime_env={}, set_runtime_env=lambda _: None)
    return Connection(
        starts_job=True, runtime_env=dict(config.runtime_env or {}), set_runtime_env=config.set_runtime_env
    )


def _clients_runtime_env(call: UpstreamCall) -> dict[str, Any]:
    return dict(call.args[0]._job_config.runtime_env or {})


def ask_a_worker(question: Callable[[], bool]) -> bool:
    """Run `question` in a new Ray task, and return its answer."""
    import ray

    return bool(ray.get(ray.remote(num_cpus=0, max_retries=0)(question).remote()))


def _submission(call: UpstreamCall) -> Submission:
    client = call.args[0]

    def final_logs(job: str) -> str:
        while not client.get_job_status(job).is_terminal():
            time.sleep(1)
        return str(client.get_job_logs(job))

    return Submission(
        dict(call.argument("runtime_env") or {}), functools.partial(call.replace, "runtime_env"), final_logs
    )


CONNECT_SITE = Site("ray._private.worker:connect", takes="mode namespace job_config", read=_connection)

RAY = Upstream(
    "ray",
    "ray",
    {
        **seams.CONNECT.at(CONNECT_SITE),
        **seams.DISCONNECT.at(Site("ray._private.worker:disconnect")),
        **seams.CONNECT_CLIENT.at(Site("ray.client_builder:ClientBuilder.connect", read=_clients_runtime_env)),
        **seams.SUBMIT_JOB.at(
            Site("ray.dashboard.modules.job.sdk:JobSubmissionClient.submit_job", takes="runtime_env", read=_submission)
        ),
    },
)


def ask(actors: Sequence["ActorHandle[Any]"], question: Callable[[object], Any]) -> list[Any]:
    """Call `question(actor)` in each actor's process, and return the answers."""
    return list(sys.modules["ray"].get([actor.__ray_call__.remote(question) for actor in actors]))
