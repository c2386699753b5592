"""Forecast what each patch will do in a launch, with the `decide` functions that the running job calls."""

import contextlib
from dataclasses import replace
from typing import Any

from rlpatch.config.model import Model
from rlpatch.core import Act, Decision, Patch, State
from rlpatch.core.errors import SettingsError
from rlpatch.job import Job
from rlpatch.patches import PATCHES
from rlpatch.settings import Settings, resolve

DENSE, MOE = {"hidden_size": 1}, {"num_experts": 1}


class Disabled(Decision):
    """The decision for a patch that the launch's flags turn off."""

    state = State.DISABLED


def settings_of(job: Job) -> Settings:
    """Return rlpatch's settings as the launch gives them, or the defaults if they are invalid."""
    with contextlib.suppress(SettingsError):  # a wrong flag stops only a job that applies rlpatch
        return resolve({}, job.launch.flags)
    return resolve({}, {})


def forecast(job: Job) -> dict[str, Decision]:
    """Return each patch's decision by its name, or nothing for a trainer that rlpatch does not patch."""
    settings = settings_of(job)
    return {patch.name: _decision(patch, job, settings) for patch in PATCHES if job.entry_point}


def with_guessed_model(job: Job) -> list[Job]:
    """Return the job with a dense and with an MoE model, first the one that the model's name suggests."""
    configs = (MOE, DENSE) if job.model.is_named_as_moe else (DENSE, MOE)
    return [replace(job, observed=replace(job.observed, model=Model(job.model.name, config))) for config in configs]


def _decision(patch: Patch[Any], job: Job, settings: Settings) -> Decision:
    """Ask one patch. Without the model's config, ask as both a dense and an MoE model, and note if they differ."""
    if not settings.enabled(patch.name):
        return Disabled(settings.why_disabled())
    if (decide := patch.decide) is None:
        return Act(patch.summary)
    options = settings.options(patch.name)
    if job.model.config:
        return job.ask(decide, options)
    likely, other = (guess.ask(decide, options) for guess in with_guessed_model(job))
    if likely.state is other.state:
        return likely
    kind = "an MoE model" if job.model.is_named_as_moe else "a dense text model"
    return replace(likely, doubt=f"Only the model can tell: by its name it is taken for {kind}. Give --model.")
