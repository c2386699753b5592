"""Forecast a launch's speed-up from a log of it, and find the engine settings that would raise that."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from rlpatch.config.engine import MOST_MEMORY_SHARE, Engine
from rlpatch.config.lookup import UnknownError, known
from rlpatch.core import State
from rlpatch.core.errors import RlpatchError
from rlpatch.job import Job
from rlpatch.planning.cost import USUAL_CROSSOVER, crossover_of
from rlpatch.tools.architecture import Architecture
from rlpatch.tools.check.forecast import forecast, settings_of, with_guessed_model
from rlpatch.tools.check.memory.estimate import GIB, Estimate, estimate
from rlpatch.tools.check.memory.phases import total
from rlpatch.tools.check.rules.hardware import USUAL_GB
from rlpatch.tools.forecast.decoding import EAGER_LAYER_S, Gpu, Replica
from rlpatch.tools.forecast.inputs import BY_GROUP, Logged, Training
from rlpatch.tools.forecast.speedup import Forecast, generation_saved_s

WORTH_SAYING = 1.03  # times the step's speed-up without the setting
TYPICAL = {"parameters": 7e9, "layers": 32, "hidden": 4096}  # scaled where only a model's size is known
# Given the samples for each prompt and whether there is a reference pass, it returns the log's usual step.
Log = Callable[[int, bool], Logged]


def forecast_speedup(job: Job, log: Log) -> dict[str, Any]:
    """Return the `forecast` of `rlpatch check --json`. Raise `RlpatchError` if the launch leaves a size open."""
    try:
        memory = known(lambda: estimate(replace(job, launch=replace(job.launch, patches=_acting(job)))))
        training = training_of(job, memory)
        logged = log(training.samples_per_prompt, job.uses_reference)
    except UnknownError as error:
        what = error.args[0] if error.args else "a size of its batch or its layout"
        raise RlpatchError(f"a forecast needs {what}, which is not known. Give it with --env or --args") from None
    passes = Forecast.of(training, logged)
    replica = known(lambda: replica_of(job, memory)) if logged.generation_s else None
    return {
        "step": _rounded(passes.step()),
        "passes": _rounded(passes.passes),
        "raise_it": list(_raise_it(job.engine, replica, passes)) if replica and job.engine else [],
        "passes_share": round(logged.passes_s / logged.step_s, 3),
        "assumes": [*_assumptions(job, memory, training, logged), *logged.assumptions],
    }


def _acting(job: Job) -> frozenset[str]:
    return frozenset(name for name, decision in forecast(job).items() if decision.state is State.APPLIED)


def training_of(job: Job, memory: Estimate | None) -> Training:
    """Return how the launch trains, with only the shortcuts that its settings and flags allow."""
    acting, settings = _acting(job), settings_of(job)
    group = job.size(job.batch_keys[1])
    training = Training(
        samples_per_prompt=group,
        samples_per_rank=max(job.step / job.dp, 1),
        mini_batches=max(job.batch // job.step, 1),
        dp=job.dp,
        crossover=crossover_of(job.model.config) or USUAL_CROSSOVER,
    )
    if not job.has_batch_pipeline:
        return training
    objections, skip = (job if job.model.config else with_guessed_model(job)[0]).forecast(), settings.options("skip")
    cancels = job.text(job.estimator_key) in BY_GROUP and not job.has_kl_reward
    has_zero_advantages = cancels and not (job.filters_groups or objections.drop_zero_advantage)
    return replace(
        training,
        stages=job.size(job.split_keys[1], 1),
        micro_batch_samples=1 if job.by_tokens else job.micro,
        token_budget=job.tokens * job.sequence_split if job.by_tokens else None,
        is_balanced=job.balances_batch,
        scatters_groups=job.scatters_groups and not settings.options("prefix")["regroup"],
        recomputes=job.recompute_granularity == "full",
        drops_zero_advantage=bool("skip" in acting and skip["rows"] and has_zero_advantages),
        reuses_forward=bool(
            "skip" in acting and skip["old_log_probs"] and not (job.old_log_probs_blocker or objections.reuse_forward)
        ),
        shares_prefixes="prefix" in acting,
        repacks=not objections.repack and bool(acting & {"pack", "prefix", "skip"}),
        rebalances="balance" in acting,
        grows="autotune" in acting and bool(settings.options("autotune")["grow"]),
        keeps_layers="recompute" in acting,
        kept_at=functools.partial(_kept_at, job, memory) if memory and not memory.is_floor else None,
    )


def _kept_at(job: Job, memory: Estimate, tokens: float, factor: float) -> float | None:
    """Return the share of the layers that could be kept in a micro-batch of this size, or None if it does not fit."""
    usable = factor * float(settings_of(job).options("autotune")["target"]) * (memory.device_gb or USUAL_GB) * GIB
    resized = replace(memory, footprint=replace(memory.footprint, tokens=round(tokens / job.sequence_split)))
    return resized.share_of_layers_kept(usable) if total(resized.phases["training"]) <= usable else None


def replica_of(job: Job, memory: Estimate | None) -> Replica:
    """Return one of the launch's rollout replicas. Raise `UnknownError` if the engine or the model is not known."""
    engine = job.engine
    if engine is None or memory is None or engine.cache_size_keys:
        raise UnknownError
    model, gpus = memory.model, memory.footprint.engine_tp
    if isinstance(model, Architecture):
        experts = model.layers * model.expert_layer
        routed = model.experts_per_token / model.experts if model.experts else 0.0
        dense = model.layers * model.dense_layer + model.embedding
        sizes = model.layers, model.hidden, model.kv_heads, model.head_width, dense, experts, routed
    else:
        scale = (model / TYPICAL["parameters"]) ** (1 / 3)
        sizes = round(scale * TYPICAL["layers"]), round(scale * TYPICAL["hidden"]), 8, 128, model, 0.0, 0.0
    share, limit = engine.values["memory_share"], job.size(engine.keys["sample_limit"])
    if not isinstance(share, int | float):
        raise UnknownError
    gpu, eager_layer_s = Gpu.of_size(memory.device_gb or USUAL_GB), EAGER_LAYER_S * bool(engine.values["eager"])
    return Replica(engine.name, gpu, gpus, job.batch / job.rollout_replicas, share, limit, eager_layer_s, *sizes)


def better_settings(engine: Engine, replica: Replica) -> list[tuple[dict[str, object], dict[str, Any]]]:
    """Return each change that `rlpatch tune` would try short of drafts, by the trainer's keys and by `Replica`'s."""
    changes: list[tuple[dict[str, object], dict[str, Any]]] = []
    if replica.eager_layer_s:
        changes.append(({engine.keys["eager"]: False}, {"eager_layer_s": 0.0}))
    if replica.memory_share < MOST_MEMORY_SHARE and not engine.holds_memory_in_training:
        changes.append(({engine.keys["memory_share"]: MOST_MEMORY_SHARE}, {"memory_share": MOST_MEMORY_SHARE}))
    if (limit := engine.limit_for(replica.samples)) > replica.sample_limit < replica.samples:
        changes.append((engine.with_sample_limit(limit), {"sample_limit": limit}))
    return changes


def _raise_it(engine: Engine, replica: Replica, passes: Forecast) -> Iterator[dict[str, Any]]:
    """Yield the changes that are worth making together, and then each that is worth making alone."""

    def saved_s(chosen: list[tuple[dict[str, object], dict[str, Any]]]) -> tuple[float, float, float]:
        fields = {name: value for _, changed in chosen for name, value in changed.items()}
        return generation_saved_s(replica, replace(replica, **fields), passes.logged)

    def likely(chosen: list[tuple[dict[str, object], dict[str, Any]]]) -> float:
        return passes.step_cases(saved_s(chosen))[1]

    together = better_settings(engine, replica)
    for change in list(together):  # leave out one that adds nothing to the others
        others = [other for other in together if other is not change]
        if likely(together) < 1.01 * likely(others):
            together = others
    for chosen in (together, *([change] for change in together if len(together) > 1)):
        if chosen and likely(chosen) >= WORTH_SAYING * likely([]):
            overrides = engine.overrides({key: value for keys, _ in chosen for key, value in keys.items()})
            yield {"overrides": overrides, "step": _rounded(passes.step(saved_s(chosen)))}


def _assumptions(job: Job, memory: Estimate | None, training: Training, logged: Logged) -> Iterator[str]:
    if logged.is_patched:
        yield "the patches save nothing more, since the log is of a patched run"
        return
    if not job.has_batch_pipeline:
        yield "the passes stay as they are, since the patches that shorten them are for Megatron"
    if training.drops_zero_advantage and not logged.zero_advantage[1]:
        yield "no sample has zero advantage, since the logged rewards do not show any"
    elif training.drops_zero_advantage:
        yield f"about {logged.zero_advantage[1]:.0%} of the samples have zero advantage, going by the logged rewards"
    if logged.waits_for_samples:
        yield "a faster trainer would only wait longer for its samples"
    if memory is None or memory.is_floor:
        yield "a model of the usual shape that leaves some memory free, since no config.json was found (see --model)"
    if not (memory and memory.device_gb):
        yield f"GPUs of {USUAL_GB} GB (see --gpu-memory)"


def _rounded(ends: tuple[float, float]) -> list[float]:
    return [round(float(end), 3) for end in ends]
