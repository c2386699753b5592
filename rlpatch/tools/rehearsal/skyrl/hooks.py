"""Hook a rehearsal into SkyRL: shrink its config, serve its rollouts, add the bonus reward, and replay its batches."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

from rlpatch.tools.rehearsal.launch import plan
from rlpatch.tools.rehearsal.launch.batches import as_in_stock
from rlpatch.tools.rehearsal.shrink.data import bonus
from rlpatch.tools.rehearsal.shrink.settings import Settings
from rlpatch.tools.rehearsal.skyrl import shrink

LATER_IMPORTS = [
    "skyrl.backends.skyrl_train.workers.megatron.megatron_worker",
    "skyrl.backends.skyrl_train.inference_servers.setup",
    *("skyrl.train.trainer", "skyrl.train.generators.skyrl_gym_generator", "rlpatch.tools.rehearsal.skyrl.server"),
]
_unpatched: dict[str, Callable[..., Any]] = {}


def _shrink_what_is_parsed(module: Any) -> None:
    parse = module.SkyRLTrainConfig.from_cli_overrides.__func__

    def parse_then_shrink(cls: type, arguments: Any) -> Any:
        given = module.overrides_dict_to_dotlist(arguments) if isinstance(arguments, dict) else list(arguments)
        settings = Settings(dataclasses.asdict(parse(cls, given)))

        def as_changed() -> Any:
            changes = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.changes.items())
            return parse(cls, [*given, *changes])

        shrink.keep_to_this_machine(settings)
        _unpatched["validate"](as_changed())  # at full size, since shrinking corrects sizes that do not divide
        shrink.shrink(settings)
        settings.finish()
        return as_changed()

    module.SkyRLTrainConfig.from_cli_overrides = classmethod(parse_then_shrink)


def _serve_rollouts(setup: Any) -> None:
    build = setup.build_new_inference_client

    @functools.wraps(build)
    def build_on_our_server(config: Any, *args: Any, **kwargs: Any) -> Any:
        from rlpatch.tools.rehearsal.skyrl.server import Server

        engine = config.generator.inference_engine
        if not plan.current().has_real_engine:
            engine.external_proxy_url, engine.external_server_urls = Server(config.trainer.policy.model.path).url, None
        return build(config, *args, **kwargs)

    setup.build_new_inference_client = build_on_our_server


def _add_bonus(gym: Any) -> None:
    make = gym.make

    def make_with_bonus(*args: Any, **kwargs: Any) -> Any:
        environment = make(*args, **kwargs)
        step, task = environment.step, (kwargs.get("extras") or {}).get("reward_spec")

        def step_with_bonus(action: str) -> Any:
            outcome = step(action)
            return outcome | {"reward": outcome["reward"] + bonus(action, task)}

        environment.step = step_with_bonus
        return environment

    gym.make = make_with_bonus


def _replay_batches(module: Any) -> None:
    convert = module.RayPPOTrainer.convert_to_training_input

    @functools.wraps(convert)
    def replay(self: Any, generator_output: Any, uids: Any) -> Any:
        return convert(self, *as_in_stock("rollouts", lambda: (generator_output, uids)))

    module.RayPPOTrainer.convert_to_training_input = replay
    init = module.RayPPOTrainer.__init__

    @functools.wraps(init)
    def init_then_replay(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if plan.current().has_real_engine:
            _replay_responses(self.generator)

    module.RayPPOTrainer.__init__ = init_then_replay


def _replay_responses(generator: Any) -> None:
    """vLLM draws other responses in each run, and the trainer logs and evaluates them before there is a batch."""
    generate = generator.generate

    async def replay(*args: Any, **kwargs: Any) -> Any:
        output = await generate(*args, **kwargs)
        return as_in_stock("responses", lambda: output)

    generator.generate = replay


def _replay_async_groups(module: Any) -> None:
    """The async trainer logs rewards and lengths as it joins the groups, which finish in another order each time."""
    convert = module.FullyAsyncRayPPOTrainer.convert_generation_group_mini_batch_to_training_input

    @functools.wraps(convert)
    def replay(self: Any, *groups: Any) -> Any:
        return convert(self, *as_in_stock("groups", lambda: groups))

    module.FullyAsyncRayPPOTrainer.convert_generation_group_mini_batch_to_training_input = replay


ADAPTERS: dict[str, Callable[[Any], object]] = {
    "skyrl.train.config.config": _shrink_what_is_parsed,
    "skyrl.train.utils.utils": lambda module: _unpatched.update(validate=module.validate_cfg),
    "skyrl.backends.skyrl_train.inference_servers.setup": _serve_rollouts,
    "skyrl.train.trainer": _replay_batches,
    "skyrl.train.fully_async_trainer": _replay_async_groups,
    "skyrl_gym": _add_bonus,
}
