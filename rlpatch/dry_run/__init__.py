"""Run the user's real job so that it starts no logger and writes none of its files, for `verify` and `tune`.

A patch that has a `DryRun` in its state lists these handlers beside its own. They do nothing until that is started.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol

from rlpatch import seams
from rlpatch.core import Call, Site
from rlpatch.core.sites import HookPoint
from rlpatch.dry_run.process import DryRun


class _State(Protocol):
    dry_run: DryRun


def run_entry_point(call: Call[None, _State]) -> None:
    """Redirect writes, and the folder in which Hydra saves the config and the log of a trainer's entry point."""
    if call.state.dry_run.is_on and "trainer" in call.argument("config"):
        call.state.dry_run.has_launched = True
        call.argument("config").hydra.run.dir = str(call.state.dry_run.redirect_writes() / "hydra")


def drop_outputs(dry_run: DryRun, setup: seams.Setup | None) -> None:
    """Turn off the job's loggers, validation, dumps and checkpoints. Call it at `seams.CONFIGURE`."""
    dry_run.redirect_writes()
    if setup:
        setup.drop_outputs()


def start_logger(call: Call[str, _State]) -> object:
    """Make the trainer log to the console alone."""
    if call.state.dry_run.is_on:
        call.state.dry_run.redirect_writes()
        call.replace(call.facts, "console")
    return call.proceed()


def connect(call: Call[seams.Connection, _State]) -> None:
    """Note that this process launched a trainer, so that it holds the launch script when it exits."""
    call.state.dry_run.has_launched |= call.facts.starts_job and not {"verl", "skyrl"}.isdisjoint(sys.modules)


def submit_job(call: Call[seams.Submission, _State]) -> object:
    """Note the job that was sent to a cluster, so that its reports can be read from its logs."""
    dry_run, job = call.state.dry_run, call.proceed()
    dry_run.has_launched, dry_run.read_logs = True, functools.partial(call.facts.final_logs, job)
    return job


def save_nothing(call: Call[Any, _State]) -> object:
    """Skip a checkpoint."""
    return call.answer(None) if call.state.dry_run.is_on else call.proceed()


HYDRA_JOB: Site[None] = Site("hydra.core.utils:run_job", takes="config")
# Their facts are the parameter that chooses the loggers.
VERLS_LOGGER = Site("verl.utils.tracking:Tracking.__init__", takes="default_backend", read=lambda _: "default_backend")
SKYRLS_LOGGER = Site("skyrl.train.utils.tracking:Tracking.__init__", takes="backend", read=lambda _: "backend")
Handlers = dict[HookPoint, Callable[[Call[Any, Any]], Any]]

EVEN_IF_OFF: Handlers = {
    **VERLS_LOGGER.to(start_logger),
    **SKYRLS_LOGGER.to(start_logger),
    **seams.CHECKPOINT.to(save_nothing),
}
WRAPS: Handlers = seams.SUBMIT_JOB.to(submit_job) | EVEN_IF_OFF
AROUND: Handlers = HYDRA_JOB.to(run_entry_point) | seams.CONNECT.to(connect)
