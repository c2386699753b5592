"""Hook a rehearsal into verl: shrink its config as Hydra composes it, and replay the stock run's batches."""

import copy
import functools
import importlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rlpatch.core.bindings import rebind_functions
from rlpatch.tools.rehearsal.launch import plan
from rlpatch.tools.rehearsal.launch.batches import as_in_stock
from rlpatch.tools.rehearsal.shrink.settings import Settings
from rlpatch.tools.rehearsal.verl import small_models
from rlpatch.tools.rehearsal.verl.shrink import shrink

LATER_IMPORTS = [
    *("hydra", "mbridge", "megatron.bridge", "transfer_queue", "rlpatch.tools.rehearsal.verl.rollout"),
    *(f"verl.workers.{name}" for name in ("megatron_workers", "engine_workers", "engine.megatron", "reward_manager")),
    *(f"verl.trainer.ppo.{name}" for name in ("ray_trainer", "v1")),
    *(f"verl.experimental.{name}" for name in ("agent_loop", "reward_loop")),
    *("verl.utils.dataset.rl_dataset", "verl.models.mcore.bridge", "qwen_vl_utils"),
]
ASYNC_RECIPE = "recipe.fully_async_policy"
SHRUNK_FOR_VALIDATION = (
    "model.path",
    "tokenizer_path",
    "rollout.name",
)  # validation opens the model, and imports the engine


def _full_size_file() -> Path:
    """Return the file that holds the launch's config until verl validates it. Before 0.9, another process does so."""
    return plan.current().own / "full-size.pickle"


def _shrink_what_hydra_composes(module: Any) -> None:
    from omegaconf import OmegaConf, open_dict

    load = module.ConfigLoaderImpl.load_configuration

    def load_then_shrink(*args: Any, **kwargs: Any) -> Any:
        config = load(*args, **kwargs)
        if "actor_rollout_ref" not in config:
            return config
        full_size = copy.deepcopy(config)
        settings = Settings({key: _resolved(config, key) for key in config if key != "hydra"})
        shrink(settings)
        with open_dict(config):
            for key, value in settings.changes.items():
                OmegaConf.update(config, key, value, merge=False, force_add=True)
                if key.endswith(SHRUNK_FOR_VALIDATION) and settings[key]:
                    OmegaConf.update(full_size, key, value)
            for section, _, name in (key.rpartition(".") for key in settings.removed):
                OmegaConf.select(config, section).pop(name, None)
            config.hydra.run.dir = str(plan.current().own / "hydra")
        _full_size_file().write_bytes(pickle.dumps(full_size))
        settings.finish()
        return config

    module.ConfigLoaderImpl.load_configuration = load_then_shrink


def _resolved(section: Any, key: Any) -> Any:
    """Return a config value as plain Python, or None if it cannot be resolved. verl may never read it."""
    from omegaconf import DictConfig, ListConfig, errors

    try:
        value = section[key]
    except errors.OmegaConfBaseException:
        return None
    if isinstance(value, DictConfig):
        return {str(inner): _resolved(value, inner) for inner in value}
    return [_resolved(value, index) for index in range(len(value))] if isinstance(value, ListConfig) else value


def _validate_at_full_size(module: Any) -> None:
    """Have verl validate the full-size config too, since shrinking corrects sizes that would stop the real launch."""
    validate = getattr(module, "validate_config", None)
    if validate is None:
        return

    @functools.wraps(validate)
    def validate_both(config: Any, *args: Any, **kwargs: Any) -> Any:
        if (file := _full_size_file()).exists():
            full_size = pickle.loads(file.read_bytes())
            file.unlink()
            validate(full_size, *args, **kwargs)
        return validate(config, *args, **kwargs)

    rebind_functions({id(validate): validate_both})


def _replay_rollouts(module: Any) -> None:
    generate = module.AgentLoopManager.generate_sequences

    @functools.wraps(generate)
    def replay(*args: Any, **kwargs: Any) -> Any:
        batch = generate(*args, **kwargs)
        return as_in_stock("rollouts", lambda: batch)

    async def replay_awaited(*args: Any, **kwargs: Any) -> Any:
        batch = await generate(*args, **kwargs)
        return as_in_stock("rollouts", lambda: batch)

    # verl's auto_await answers by the kind of its direct caller, so it must stay outermost.
    auto_await = vars(module).get("auto_await")
    module.AgentLoopManager.generate_sequences = auto_await(replay_awaited) if auto_await else replay


def _replay_queued_samples(module: Any) -> None:
    assemble = module.assemble_batch_from_rollout_samples
    module.assemble_batch_from_rollout_samples = lambda samples, *args, **kwargs: assemble(
        as_in_stock("samples", lambda: samples), *args, **kwargs
    )


def _replay_transfer_queue(module: Any) -> None:
    """Replace the samples in TransferQueue with the stock run's. Their keys are new in each run."""
    import transfer_queue as queue

    def replaying(sample: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(sample)
        def replay(*args: Any, **kwargs: Any) -> Any:
            result = sample(*args, **kwargs)
            batch = result[0] if isinstance(result, tuple) else result
            if batch.partition_id == "train" or plan.current().has_real_engine:  # whose validation varies too
                place = {"keys": batch.keys, "partition_id": batch.partition_id}
                keys, tags, fields = as_in_stock("queue", lambda: (batch.keys, batch.tags, queue.kv_batch_get(**place)))
                if keys != batch.keys:
                    queue.kv_clear(**place)
                    queue.kv_batch_put(keys, batch.partition_id, fields, tags)
                    batch.keys, batch.tags = keys, tags
            return result

        return replay

    for buffer_class in filter(None, (vars(module).get(name) for name in ("ReplayBuffer", "ReplayBufferAsync"))):
        buffer_class.sample = replaying(buffer_class.sample)


def _replace_async_recipe_server(_: object) -> None:
    """Replace the recipe's server module, which imports vLLM and so must never be loaded."""
    module = sys.modules[f"{ASYNC_RECIPE}.vllm_rollout.vllm_async_server"] = ModuleType("vllm_async_server")
    vars(module)["FullyAsyncvLLMReplica"] = _async_recipe().FullyAsyncvLLMReplica


def _async_recipe() -> Any:
    return importlib.import_module("rlpatch.tools.rehearsal.verl.async_recipe")


ADAPTERS: dict[str, Callable[[Any], object]] = {
    **small_models.ADAPTERS,
    "hydra._internal.config_loader_impl": _shrink_what_hydra_composes,
    # It would compose the whole config once more, only to learn whether this is a multirun.
    "hydra._internal.hydra": lambda module: setattr(module.Hydra, "get_mode", lambda *_, **__: None),
    "verl.utils.config": _validate_at_full_size,
    "verl.experimental.agent_loop.agent_loop": _replay_rollouts,
    "verl.experimental.fully_async_policy.detach_utils": _replay_queued_samples,
    "rlpatch.tools.rehearsal.verl.rollout": _replace_async_recipe_server,
    f"{ASYNC_RECIPE}.detach_utils": _replay_queued_samples,
    f"{ASYNC_RECIPE}.megatron_worker": lambda module: _async_recipe().load_into_servers(module),
    "verl.trainer.ppo.v1.replay_buffer": _replay_transfer_queue,
}
