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
from rlpatch.bootstrap import launch_check, session, startup_message
from rlpatch.bootstrap.agreement import check_agreement
from rlpatch.core import Call, Patch, messages
from rlpatch.core.errors import UnsupportedError
from rlpatch.core.source import find_release
from rlpatch.seams import Connection, Submission
from rlpatch.settings import PREFIX
from rlpatch.trainers import TRAINERS
from rlpatch.trainers.ray import SETUP_HOOK_VARIABLE, ask_a_worker
from rlpatch.trainers.tested import untested
from rlpatch.version import __version__

HOOK_FIELD = "worker_process_setup_hook"
OUR_HOOK = "rlpatch.setup_worker"
JOB_VARIABLE = "_RLPATCH_JOB"
USERS_HOOK_VARIABLE = "_RLPATCH_USERS_HOOK"
BOOT = str(Path(__file__).with_name("boot"))  # on PYTHONPATH, it applies rlpatch in every new Python


def with_our_hook(runtime_env: dict[str, Any], variables: dict[str, str], *, ship: bool) -> dict[str, Any]:
    """Return the runtime env with rlpatch's setup hook and these variables, and with its code if `ship` is set.

    Ray has room for one setup hook, so ours runs first and then calls the user's.
    """
    env = dict(runtime_env)
    env["env_vars"] = variables = {**(env.get("env_vars") or {}), **variables}
    inherited = variables.pop(SETUP_HOOK_VARIABLE, None)
    users_hook = env.get(HOOK_FIELD) or inherited
    env[HOOK_FIELD] = _chain_with(users_hook) if callable(users_hook) else OUR_HOOK
    if isinstance(users_hook, str) and users_hook != OUR_HOOK:
        variables[USERS_HOOK_VARIABLE] = users_hook
    if ship:
        env["py_modules"] = [*(env.get("py_modules") or ()), str(Path(__file__).parents[1])]
    return env


def _chain_with(users_hook: Callable[[], object]) -> Callable[[], None]:
    def setup_worker_then_users_hook() -> None:
        _load(OUR_HOOK)()
        users_hook()

    return setup_worker_then_users_hook


def run_users_hook() -> None:
    """Call the setup hook that the user had named in the runtime env, if any."""
    if path := os.environ.get(USERS_HOOK_VARIABLE):
        _load(path)()


def _load(path: str) -> Callable[[], object]:
    """Import the function that `module.name` or `module:name` stands for."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    hook: Callable[[], object] = getattr(importlib.import_module(module), name)
    return hook


def connect(call: Call[Connection, None]) -> object:
    """Add the setup hook and the driver's settings to a job as its driver connects to Ray, then start its collector."""
    connection = call.facts
    active = session.current()
    if active is None or not connection.starts_job:
        return call.proceed()
    active.engine.catch_up_main()
    active.check_installed()
    _warn_about_untested_trainers()
    job = {
        "version": __version__,
        "settings": active.settings.as_dict(),
        "warned": messages.warned_topics(),
        "log_level": messages.logger.level,
    }
    ship = bool(active.settings.values["ship"])
    connection.set_runtime_env(with_our_hook(connection.runtime_env, {JOB_VARIABLE: json.dumps(job)}, ship=ship))
    result = call.proceed()
    if active.settings.strict:
        _require_patched_workers()
    active.start_collector()
    return result


def _warn_about_untested_trainers() -> None:
    for trainer in TRAINERS:
        release = find_release(trainer) if trainer.package in sys.modules else None
        if release and (text := untested(trainer.distribution, release.version)):
            advice = "It patches the functions that it recognises, and `rlpatch status` shows which."
            messages.warn_once_for_job(f"untested {trainer.distribution}", f"{text} {advice}")


def _require_patched_workers() -> None:
    """Run one task, and raise UnsupportedError unless its worker is patched."""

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
    """Finish the run record before this process disconnects from Ray."""
    if active := session.current():
        active.leave_ray()
    return call.proceed()


def submit_job(call: Call[Submission, None]) -> object:
    """Put the setup hook and the flags in a submitted job's runtime env, since its driver starts on the cluster."""
    submission = call.facts
    if active := session.current():
        variables = active.settings.as_variables() | (submission.runtime_env.get("env_vars") or {})
        ship = bool(active.settings.values["ship"])
        submission.set_runtime_env(with_our_hook(submission.runtime_env, variables, ship=ship))
    return call.proceed()


def connect_client(call: Call[dict[str, Any], None]) -> None:
    """Warn, or raise under `strict`, if a `ray://` connection would leave the workers unpatched."""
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
    """Run the launch rules on the config as the user gave it, and warn about what they find."""
    active = session.current()
    if active is None:
        return call.proceed()
    active.engine.catch_up()
    faults = launch_check.find_faults(call, active)
    try:
        return call.proceed()
    finally:  # after the start-up message, which `configure` logs inside this call
        _warn_about_untested_trainers()
        launch_check.warn_about(faults)


def configure(call: Call[seams.Setup | None, None]) -> None:
    """Log the start-up message, before any patch changes the config."""
    if active := session.current():
        startup_message.announce(call, active)


def log_metrics(_: object) -> None:
    """Warn about trainer code that runs unpatched. By the time a step is logged, all of it has been imported."""
    if active := session.current():
        for module in active.engine.catch_up():
            messages.warn_once(f"late {module}", f"{module} was loaded by hand, and has run unpatched until now")
        active.engine.report_unreached_callers()


def join_group(call: Call[seams.Group, None]) -> object:
    """Check, once the process group exists, that this rank runs the same code and patches as the others."""
    result = call.proceed()
    if active := session.current():
        active.engine.catch_up()
        check_agreement(call.facts, active.settings, active.driver_version)
        active.engine.meet_peers()
    return result


@contextlib.contextmanager
def load_model(_: object) -> Iterator[None]:
    """Check the patches before the model loads, while stopping is cheap, and after, since loading imports more code."""
    active = session.current()
    if active:
        active.check_installed()
    yield
    if active:
        active.check_installed()
        active.engine.meet_peers()


@contextlib.contextmanager
def spawn_engine(_: object) -> Iterator[None]:
    """Carry `timing` alone into the processes that a rollout server spawns, which Ray's setup hook does not reach."""
    active, paths = session.current(), os.environ.get("PYTHONPATH", "").split(os.pathsep)
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, (BOOT, *paths))), PREFIX: "observe"}
    is_needed = active and "timing" in active.patches and JOB_VARIABLE in os.environ and BOOT not in paths
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables if is_needed else {})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


# Not one of the user's patches: it has no flag, and is on unless RLPATCH=off.
BOOTSTRAP = Patch(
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
        **seams.CONFIGURE.to(configure),
        **seams.LOAD_MODEL.to(load_model),
        **seams.LOG_METRICS.to(log_metrics),
        **seams.SPAWN_ENGINE.to(spawn_engine),
    },
)
