"""The ways in: `apply()` in the driver, the setup hook in Ray's workers, and `rlpatch run` in any process."""

import json
import os

from rlpatch.bootstrap import session, workers
from rlpatch.bootstrap.session import Session
from rlpatch.core import messages
from rlpatch.core.errors import TooLateError
from rlpatch.core.outcome import Outcome, State
from rlpatch.patches import PATCHES
from rlpatch.settings import Settings, resolve
from rlpatch.trainers import ray


def apply(**flags: object) -> dict[str, Outcome]:
    """Patch this process, its forks, and every worker of the Ray job that it goes on to start.

    Each patch takes True, False or a dict of options: `apply(timing={"logger": False})`. The other
    flags are `strict`, `dir`, `ship`, `check` and `ignore`. Returns `status()`.
    """
    active = session.current()
    if ray.is_worker():
        # A worker imports the driver's script again, and the driver's flags already hold here.
        if not (active and active.in_job) and (wanted := resolve(flags, os.environ)).mode != "off":
            text = "apply() does nothing inside a Ray worker. Call it in the driver, before ray.init."
            if wanted.strict:
                raise TooLateError(text)
            messages.warn_once("late", text)
        return status()
    settings = resolve(flags, os.environ)
    if active is None or active.settings != settings:
        if ray.is_connected() and settings.mode != "off":
            raise TooLateError(
                "apply() was called after ray.init(), so it cannot reach Ray's workers. "
                "Move it above ray.init(), or start the job with `rlpatch run -- COMMAND`."
            )
        active = _begin_alone(settings)
    try:
        active.check()
    except Exception:
        session.end()
        raise
    return status()


def apply_quietly() -> None:
    """For processes that may never train: the trainer's source is checked only once a job starts."""
    if session.current() is not None:
        return
    if workers.JOB_VARIABLE in os.environ:
        _join_job()
    else:
        _begin_alone(resolve({}, os.environ))


def setup_worker() -> None:
    """Ray's `worker_process_setup_hook`. A job that names it itself needs no `apply()`."""
    active = session.current()
    if workers.JOB_VARIABLE in os.environ:
        active = active if active and active.in_job else _join_job()
    else:
        active = session.begin(Session(resolve({}, os.environ), workers.PLUMBING, in_job=True))
    active.report_to_collector()
    workers.run_users_hook()


def status() -> dict[str, Outcome]:
    """Each patch's state, reason and call count in this process."""
    if active := session.current():
        active.engine.catch_up()
        return active.outcomes()
    return {patch.name: Outcome(State.DISABLED, "apply() has not been called") for patch in PATCHES}


def step() -> None:
    """Mark the end of a step in a loop of your own, on every rank, for `gc`, `allocator` and `timing`."""
    if active := session.current():
        active.engine.end_step()
    else:
        messages.warn_once("step", "step() does nothing until apply() has been called")


def undo() -> None:
    """Restore this process. Workers that are already running stay patched."""
    session.end()
    messages.forget_warnings()


def _begin_alone(settings: Settings) -> Session:
    active = session.begin(Session(settings, None if settings.mode == "off" else workers.PLUMBING))
    active.report_to_file()
    return active


def _join_job() -> Session:
    job = json.loads(os.environ[workers.JOB_VARIABLE])
    messages.mute(job["warned"])
    settings = Settings.from_dict(job["settings"], os.environ)
    return session.begin(Session(settings, workers.PLUMBING, in_job=True, driver_version=job["version"]))
