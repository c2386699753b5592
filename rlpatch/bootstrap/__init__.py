"""The entry points: `apply()` in the driver, the setup hook in Ray's workers, and `rlpatch run` in any process."""

import json
import os
from typing import NoReturn

from rlpatch import options
from rlpatch.bootstrap import session, workers
from rlpatch.bootstrap.session import Session
from rlpatch.core import messages
from rlpatch.core.errors import TooLateError
from rlpatch.core.outcome import Outcome, State
from rlpatch.patches import PATCHES
from rlpatch.settings import Settings, resolve
from rlpatch.trainers import ray


def apply(
    *,
    skip: bool | options.SkipOptions | None = None,
    prefix: bool | options.PrefixOptions | None = None,
    recompute: bool | options.RecomputeOptions | None = None,
    autograd_leak: bool | options.AutogradLeakOptions | None = None,
    backports: bool | options.BackportsOptions | None = None,
    overlap: bool | options.OverlapOptions | None = None,
    balance: bool | options.BalanceOptions | None = None,
    pack: bool | options.PackOptions | None = None,
    verify: bool | options.VerifyOptions | None = None,
    logits: bool | options.LogitsOptions | None = None,
    gc: bool | options.GcOptions | None = None,
    allocator: bool | options.AllocatorOptions | None = None,
    autotune: bool | options.AutotuneOptions | None = None,
    checkpoint: bool | options.CheckpointOptions | None = None,
    drafts: bool | options.DraftsOptions | None = None,
    timing: bool | options.TimingOptions | None = None,
    strict: bool | None = None,
    dir: str | os.PathLike[str] | None = None,  # noqa: A002 (it is the flag's name)
    ship: bool | None = None,
    check: bool | None = None,
    ignore: str | list[str] | tuple[str, ...] | set[str] | frozenset[str] | None = None,
    **unknown: NoReturn,  # a type checker rejects any other keyword; at run time it gets the nearest flag as a hint
) -> dict[str, Outcome]:
    """Patch this process, its forks, and every worker of the Ray job that it goes on to start. Return `status()`.

    Each patch takes True, False or a dict of options, as in `apply(gc=False, timing={"logger": False})`. Options only
    set values: they do not turn their patch on. A flag left at None takes its `RLPATCH_*` variable, or its default.

    Args:
        skip: Leave out passes that cannot change the gradient, such as a zero-advantage sample's backward pass.
        prefix: Compute once the tokens that samples share, such as their prompt.
        recompute: Recompute only as many layers as the measured memory demands.
        autograd_leak: Keep backward time from growing with every weight sync.
        backports: Give an older trainer the fixes of later releases.
        overlap: Overlap gradient reduction with the backward pass, where that is safe.
        balance: Give every data-parallel rank the same amount of work.
        pack: Use as few micro-batches as the token budget allows.
        verify: Run the first batch both with and without the patches, and compare the gradients.
        logits: Compute log-probs and entropy without copying the logits.
        gc: Run Python's garbage collector on the same step on every rank.
        allocator: Return cached device memory and freed host memory periodically.
        autotune: Size the micro-batches by the measured memory.
        checkpoint: Resume where the job stopped, and name an asynchronous save the latest only once it is whole.
        drafts: Have vLLM draft tokens from each sample's own text. It is off by default.
        timing: Write each rank's phase times to the run record and to the trainer's logger.
        strict: Stop at start-up on a problem that would otherwise be a warning.
        dir: The folder for run records.
        ship: Send this copy of rlpatch to the nodes with the job.
        check: Run the launch rules on the job's config as it starts.
        ignore: The launch rules to leave out.

    Raises:
        SettingsError: A flag is unknown, or has a bad value.
        TooLateError: `ray.init` has already been called.
        UnsupportedError: Ray's workers cannot be reached or, under `strict`, a patch cannot be installed.
    """
    flags: dict[str, object] = {
        "skip": skip,
        "prefix": prefix,
        "recompute": recompute,
        "autograd_leak": autograd_leak,
        "backports": backports,
        "overlap": overlap,
        "balance": balance,
        "pack": pack,
        "verify": verify,
        "logits": logits,
        "gc": gc,
        "allocator": allocator,
        "autotune": autotune,
        "checkpoint": checkpoint,
        "drafts": drafts,
        "timing": timing,
        "strict": strict,
        "dir": dir,
        "ship": ship,
        "check": check,
        "ignore": ignore,
        **unknown,
    }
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
        active = _begin_without_job(settings)
    try:
        active.check_installed()
    except Exception:
        session.end()
        raise
    return status()


def apply_quietly() -> None:
    """Apply rlpatch with flags from the environment, in a process that may never train.

    Unlike `apply`, this does not read the trainer's source until a job starts.
    """
    if session.current() is not None:
        return
    if workers.JOB_VARIABLE in os.environ:
        _join_job()
    else:
        _begin_without_job(resolve({}, os.environ))


def setup_worker() -> None:
    """Patch a Ray worker. This is the `worker_process_setup_hook`, and a job that names it needs no `apply()`."""
    active = session.current()
    if workers.JOB_VARIABLE in os.environ:
        if active is None or not active.in_job:
            active = _join_job()
    else:
        active = session.begin(Session(resolve({}, os.environ), workers.BOOTSTRAP, in_job=True))
    active.report_to_collector()
    workers.run_users_hook()


def status() -> dict[str, Outcome]:
    """Return each patch's state, reason and call count in this process."""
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
    """Remove the patches from this process. Workers that are already running stay patched.

    The import hooks stay installed, but patch nothing more.
    """
    session.end()
    messages.forget_warnings()


def _begin_without_job(settings: Settings) -> Session:
    """Start a session in a process that is not a Ray worker. It writes its own record until it starts a job."""
    active = session.begin(Session(settings, None if settings.mode == "off" else workers.BOOTSTRAP))
    active.report_to_file()
    return active


def _join_job() -> Session:
    """Start a session in a Ray worker, with what the driver has put in the job's environment."""
    job = json.loads(os.environ[workers.JOB_VARIABLE])
    messages.mute(job["warned"])
    messages.logger.setLevel(job.get("log_level", messages.logger.level))
    settings = Settings.from_dict(job["settings"], os.environ)
    return session.begin(Session(settings, workers.BOOTSTRAP, in_job=True, driver_version=job["version"]))
