"""One trial of `rlpatch tune`, inside the job: change some settings, report each step, and end after a few.

The steps are real ones, so the engine has to wake beside what an update leaves on the GPU. Nothing is saved.
"""

import json
import sys
from dataclasses import asdict, dataclass, field
from typing import Any

from rlpatch import dry_run, seams
from rlpatch.core import Act, Call, LivePatch, Patch
from rlpatch.core.messages import tell
from rlpatch.dry_run.process import DryRun
from rlpatch.dry_run.reports import Report, end_job, not_run
from rlpatch.job import Job
from rlpatch.patches import drafts
from rlpatch.telemetry.generation.figures import METRIC_PREFIX
from rlpatch.trainers import JOBS

MISMATCH_METRICS = [job.mismatch_metric for job in JOBS.values() if job.mismatch_metric]
WEIGHT_SYNCS = ("update_weights", "sync_weights")


@dataclass
class Trying:
    """The request of `rlpatch tune`, and how far the job has got."""

    dry_run: DryRun = field(default_factory=DryRun)
    request: dict[str, Any] = field(default_factory=dict)  # `steps`, and the `changes` by key
    steps: int = 0
    is_configured: bool = False


def start(live: LivePatch[Trying]) -> None:
    """Prepare this process to leave no trace."""
    live.state.request = json.loads(str(live.options["request"]))
    live.state.dry_run.start("the job ended before the trial's last step")


def configure(call: Call[seams.Setup | None, Trying]) -> None:
    """Report the engine's settings as the user has them, and then apply the trial's."""
    trying, setup = call.state, call.facts
    with call.collective():  # a job that went on without this would write its files
        dry_run.drop_outputs(trying.dry_run, setup)
        if setup is None or trying.is_configured:
            return
        trying.is_configured, job = True, setup.job
        if job.engine is None:
            end_job(not_run("the job starts neither vLLM nor SGLang itself"))
        if not job.generates_in_turn:
            end_job(not_run("the job generates while it trains, so no two trials would get the same prompts"))
        tell(Report({"engine": asdict(job.engine), **_drafts_of(job)}, is_last=False).as_line())
        setup.set_values({**job.settings_for_trials, **trying.request["changes"]})


def _drafts_of(job: Job) -> dict[str, object]:
    options = {name: option.default for name, option in drafts.PATCH.options.items()}
    decision = job.ask(drafts.decide, options)
    if isinstance(decision, Act) and job.engine:
        return {"drafts": drafts.settings_for(job.engine, options)}
    return {"no_drafts": decision.reason}


def log_metrics(call: Call[seams.LoggedStep | None, Trying]) -> None:
    """Report a step, whose metrics `timing` has added the engine's figures to, and end the job after the last."""
    if (step := call.facts) is None or sys.exc_info()[1]:  # SkyRL logs the step that it dies in
        return
    call.state.steps += 1
    mismatches = (float(step.metrics[name]) for name in MISMATCH_METRICS if name in step.metrics)
    fields = {
        "step": call.state.steps,
        "step_s": step.seconds,
        "rollout_s": step.phases.get("rollout", step.seconds),
        "weight_sync_s": sum(step.phases.get(name, 0) for name in WEIGHT_SYNCS),
        "mismatch": next(mismatches, None),
        "generation": {
            name.removeprefix(METRIC_PREFIX): value
            for name, value in step.metrics.items()
            if str(name).startswith(METRIC_PREFIX)
        },
    }
    if call.state.steps >= call.state.request["steps"]:
        end_job(fields)
    tell(Report(fields, is_last=False).as_line())


# Not one of the user's patches: it has no flag, and is on only under `rlpatch tune`.
TRIAL = Patch(
    "tune",
    wraps=dry_run.WRAPS,
    around=dry_run.AROUND | seams.CONFIGURE.to(configure) | seams.LOG_METRICS.to(log_metrics),
    state=Trying,
    start=start,
    stop=lambda live: live.state.dry_run.undo.close(),
)
