"""Carry the driver's flags into every Ray worker, and stop a job whose ranks would differ."""

import contextlib
import importlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlpatch.bootstrap import launch_check, session
from rlpatch.bootstrap.agreement import check_agreement
from rlpatch.core import Call, Patch, Seam, messages
from rlpatch.core.seams import Connection, Submission
from rlpatch.trainers.ray import SETUP_HOOK_VARIABLE
from rlpatch.version import __version__

HOOK_FIELD = "worker_process_setup_hook"
OUR_HOOK = "rlpatch.setup_worker"
JOB_VARIABLE = "_RLPATCH_JOB"
USERS_HOOK_VARIABLE = "_RLPATCH_USERS_HOOK"


def with_our_hook(runtime_env: dict[str, Any], variables: dict[str, str], ship: bool) -> dict[str, Any]:
    """Ray has room for one setup hook, so ours runs first and then calls the user's."""
    env = dict(runtime_env)
    env["env_vars"] = variables = {**(env.get("env_vars") or {}), **variables}
    inherited = variables.pop(SETUP_HOOK_VARIABLE, None)
    users_hook = env.get(HOOK_FIELD) or inherited
    env[HOOK_FIELD] = _then(users_hook) if callable(users_hook) else OUR_HOOK
    if isinstance(users_hook, str) and users_hook != OUR_HOOK:
        variables[USERS_HOOK_VARIABLE] = users_hook
    if ship:
        env["py_modules"] = [*(env.get("py_modules") or ()), str(Path(__file__).parents[1])]
    return env


def _then(users_hook: Callable[[], object]) -> Callable[[], None]:
    def setup_worker_then_users_hook() -> None:
        _load(OUR_HOOK)()
        users_hook()

    return setup_worker_then_users_hook


def run_users_hook() -> None:
    if path := os.environ.get(USERS_HOOK_VARIABLE):
        _load(path)()


def _load(path: str) -> Any:
    module, _, name = path.rpartition(":" if ":" in path else ".")
    return getattr(importlib.import_module(module), name)


def connect(call: Call) -> object:
    connection: Connection = call.facts
    active = session.current()
    if active is None or not connection.starts_job:
        return call.proceed()
    active.engine.catch_up_main()
    active.check()
    job = {"version": __version__, "settings": active.settings.as_dict(), "warned": messages.warned_topics()}
    ship = bool(active.settings.values["ship"])
    connection.set_runtime_env(with_our_hook(connection.runtime_env, {JOB_VARIABLE: json.dumps(job)}, ship))
    result = call.proceed()
    active.start_collector()
    return result


def disconnect(call: Call) -> object:
    if active := session.current():
        active.leave_ray()
    return call.proceed()


def submit_job(call: Call) -> object:
    """The job's driver starts on the cluster, out of reach, so name the hook in its runtime env."""
    submission: Submission = call.facts
    if active := session.current():
        variables = active.settings.as_variables() | (submission.runtime_env.get("env_vars") or {})
        ship = bool(active.settings.values["ship"])
        submission.set_runtime_env(with_our_hook(submission.runtime_env, variables, ship))
    return call.proceed()


def warn_about_client(_: Call) -> None:
    messages.warn_once(
        "client",
        f"apply() cannot reach workers through ray://. Put {HOOK_FIELD}: {OUR_HOOK} in the runtime env, "
        "or use `ray job submit`.",
    )


def join_group(call: Call) -> object:
    result = call.proceed()
    if active := session.current():
        active.engine.catch_up()
        check_agreement(call.facts, active.settings, active.driver_version)
    return result


@contextlib.contextmanager
def load_model(_: Call) -> Iterator[None]:
    """The last moment at which stopping is cheap. Loading then imports more of the trainer."""
    active = session.current()
    if active:
        active.check()
    yield
    if active:
        active.check()


PLUMBING = Patch(
    "bootstrap",
    wraps={
        Seam.CONNECT: connect,
        Seam.DISCONNECT: disconnect,
        Seam.SUBMIT_JOB: submit_job,
        Seam.JOIN_GROUP: join_group,
        Seam.READ_CONFIG: launch_check.read_config,
    },
    around={Seam.CONNECT_CLIENT: warn_about_client, Seam.LOAD_MODEL: load_model},
)
