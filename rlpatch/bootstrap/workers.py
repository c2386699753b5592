"""Carry the driver's flags into every Ray worker, and stop a job whose ranks would differ."""

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlpatch import seams
from rlpatch.bootstrap import launch_check, session
from rlpatch.bootstrap.agreement import check_agreement
from rlpatch.core import Call, Patch, messages
from rlpatch.core.errors import UnsupportedError
from rlpatch.core.source import find_release
from rlpatch.seams import Connection, Submission
from rlpatch.trainers import TRAINERS
from rlpatch.trainers.ray import SETUP_HOOK_VARIABLE, ask_a_worker
from rlpatch.trainers.tested import untested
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


def connect(call: Call[Connection, None]) -> object:
    connection = call.facts
    active = session.current()
    if active is None or not connection.starts_job:
        return call.proceed()
    active.engine.catch_up_main()
    active.check()
    _name_untested_trainers()
    job = {"version": __version__, "settings": active.settings.as_dict(), "warned": messages.warned_topics()}
    ship = bool(active.settings.values["ship"])
    connection.set_runtime_env(with_our_hook(connection.runtime_env, {JOB_VARIABLE: json.dumps(job)}, ship))
    result = call.proceed()
    if active.settings.strict:
        _require_patched_workers()
    active.start_collector()
    return result


def _name_untested_trainers() -> None:
    for trainer in TRAINERS:
        release = find_release(trainer) if trainer.package in sys.modules else None
        if release and (text := untested(trainer.distribution, release.version)):
            advice = "It patches the functions that it recognises, and `rlpatch status` shows which."
            messages.warn_once_for_job(f"untested {trainer.distribution}", f"{text} {advice}")


def _require_patched_workers() -> None:
    def is_patched() -> bool:  # nested, so that it is sent by value to a worker that may lack rlpatch
        sessions = sys.modules.get("rlpatch.bootstrap.session")
        return bool(sessions and sessions.current() and sessions.current().in_job)

    try:
        if ask_a_worker(is_patched):
            return
        problem = f"Ray did not run {OUR_HOOK} in its workers. Another tool may have replaced the job's {HOOK_FIELD}"
    except Exception as error:
        advice = "If rlpatch is missing where the workers run, install it or set `ship`"
        problem = f"a Ray worker could not start ({type(error).__name__}). {advice}"
    raise UnsupportedError(f"`strict` forbids running unpatched, and {problem}.")


def disconnect(call: Call[None, None]) -> object:
    if active := session.current():
        active.leave_ray()
    return call.proceed()


def submit_job(call: Call[Submission, None]) -> object:
    """The job's driver starts on the cluster, out of reach, so name the hook in its runtime env."""
    submission = call.facts
    if active := session.current():
        variables = active.settings.as_variables() | (submission.runtime_env.get("env_vars") or {})
        ship = bool(active.settings.values["ship"])
        submission.set_runtime_env(with_our_hook(submission.runtime_env, variables, ship))
    return call.proceed()


def connect_client(call: Call[dict[str, Any], None]) -> None:
    active = session.current()
    if active is None or call.facts.get(HOOK_FIELD) == OUR_HOOK:
        return
    text = (
        f"apply() cannot reach workers through ray://. Put {HOOK_FIELD}: {OUR_HOOK} in the runtime env, "
        "or use `ray job submit`."
    )
    if active.settings.strict:
        raise UnsupportedError(text)
    messages.warn_once("client", text)


def read_config(call: Call[seams.LaunchConfig | None, None]) -> object:
    if active := session.current():
        active.engine.catch_up()
        _name_untested_trainers()
    return launch_check.read_config(call)


def log_metrics(_: object) -> None:
    """The trainer's loop is the caller, so whatever has not been patched by now is being missed."""
    if active := session.current():
        for module in active.engine.catch_up():
            messages.warn_once(f"late {module}", f"{module} was loaded by hand, and has run unpatched until now")
        active.engine.report_unreached_callers()


def join_group(call: Call[seams.Group, None]) -> object:
    result = call.proceed()
    if active := session.current():
        active.engine.catch_up()
        check_agreement(call.facts, active.settings, active.driver_version)
        active.engine.meet_peers()
    return result


@contextlib.contextmanager
def load_model(_: object) -> Iterator[None]:
    """The last moment at which stopping is cheap. Loading then imports more of the trainer."""
    active = session.current()
    if active:
        active.check()
    yield
    if active:
        active.check()
        active.engine.meet_peers()


PLUMBING = Patch(
    "bootstrap",
    wraps={
        **seams.CONNECT.to(connect),
        **seams.DISCONNECT.to(disconnect),
        **seams.SUBMIT_JOB.to(submit_job),
        **seams.JOIN_GROUP.to(join_group),
        **seams.READ_CONFIG.to(read_config),
    },
    around={
        **seams.CONNECT_CLIENT.to(connect_client),
        **seams.LOAD_MODEL.to(load_model),
        **seams.LOG_METRICS.to(log_metrics),
    },
)
