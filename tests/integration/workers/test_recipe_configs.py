"""Each recipe at its full size, through this release's own config, data and reward code."""

import copy
import dataclasses
import functools
import importlib
import json
import math
import re
from pathlib import Path

import pytest

from rlpatch.tools import cli
from rlpatch.tools.recipes import all_recipes
from rlpatch.tools.rehearsal.task import Task
from tests.support import RELEASE, TRAINER
from tests.unit.tools.recipes.memory import MODELS, Shape, training_gb
from tests.unit.tools.recipes.sources import prepare_all

RECIPES = [recipe for recipe in all_recipes() if recipe.trainer == TRAINER and str(RELEASE.version) in recipe.releases]
pytestmark = pytest.mark.usefixtures("workers", "home")
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
RIGHT_ANSWERS = {"gsm8k": "So:\n#### {}", "dapo-math": "So:\nAnswer: {}"}


class Verl:
    """verl's own code for composing and validating a config, and for reading and rewarding a problem."""

    @staticmethod
    def compose(overrides):
        import hydra

        with hydra.initialize_config_dir(str(RELEASE.folder / "trainer/config"), version_base=None):
            return hydra.compose("ppo_trainer", overrides)

    @staticmethod
    def validate(config):
        from verl.trainer.ppo.utils import need_critic, need_reference_policy
        from verl.utils.config import omega_conf_to_dataclass, validate_config

        assert not need_critic(config)
        validate_config(config, need_reference_policy(config), use_critic=False)
        omega_conf_to_dataclass(config.actor_rollout_ref.rollout)  # as the workers do, which checks much more

    @staticmethod
    def as_dict(config):
        from omegaconf import OmegaConf

        return OmegaConf.to_container(config, resolve=True)

    @staticmethod
    def shape(config):
        actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
        megatron = actor.get("megatron", {})
        return Shape(
            config.actor_rollout_ref.model.path,
            config.trainer.nnodes,
            config.trainer.n_gpus_per_node,
            megatron.get("tensor_model_parallel_size", 1),
            megatron.get("expert_model_parallel_size", 1),
            rollout.tensor_model_parallel_size,
            actor.ppo_mini_batch_size * rollout.n,
            config.data.max_prompt_length + config.data.max_response_length,
            actor.ppo_max_token_len_per_gpu,
            recomputes=(
                megatron.override_transformer_config.recompute_granularity == "full"
                if megatron
                else config.actor_rollout_ref.model.enable_gradient_checkpointing
            ),
            reference_stays=bool(megatron) and actor.use_kl_loss and not megatron.param_offload,
            fsdp=not megatron,
        )

    @staticmethod
    def first_problem(config, tokenizer):
        from verl.utils.dataset.rl_dataset import RLHFDataset
        from verl.utils.reward_score import default_compute_score

        def score(response):
            result = default_compute_score(row["data_source"], response, row["reward_model"]["ground_truth"])
            return result["score"] if isinstance(result, dict) else result

        config.data.filter_overlong_prompts_workers = None  # in this process
        row = RLHFDataset(config.data.train_files, tokenizer, config.data)[0]
        assert Path(config.data.val_files).is_file()
        return row["raw_prompt"][0]["content"], score


class SkyRL:
    """The same for SkyRL."""

    as_dict = staticmethod(dataclasses.asdict)

    @staticmethod
    def compose(overrides):
        return importlib.import_module("skyrl.train.config").SkyRLTrainConfig.from_cli_overrides(overrides)

    @staticmethod
    def validate(config):
        importlib.import_module("skyrl.train.utils").validate_cfg(config)

    @staticmethod
    def shape(config):
        trainer, megatron = config.trainer, config.trainer.policy.megatron_config
        longest = trainer.max_prompt_length + config.generator.sampling_params.max_generate_length
        budget = trainer.max_tokens_per_microbatch
        return Shape(
            trainer.policy.model.path,
            trainer.placement.policy_num_nodes,
            trainer.placement.policy_num_gpus_per_node,
            megatron.tensor_model_parallel_size,
            megatron.expert_model_parallel_size,
            config.generator.inference_engine.tensor_parallel_size,
            trainer.policy_mini_batch_size * config.generator.n_samples_per_prompt,
            longest,
            budget if budget > 0 else longest * trainer.micro_train_batch_size_per_gpu,
            recomputes=megatron.transformer_config_kwargs["recompute_granularity"] == "full",
            reference_stays=not trainer.placement.colocate_all,
        )

    @staticmethod
    def first_problem(config, tokenizer):
        import skyrl_gym
        from skyrl.train.dataset import PromptDataset

        def score(response):
            environment = skyrl_gym.make(env_class or config.environment.env_class, env_config={}, extras=extras)
            return environment.step(response)["reward"]

        prompts = PromptDataset(config.data.train_data, tokenizer, config.trainer.max_prompt_length, num_workers=1)
        messages, env_class, extras, _ = prompts[0]
        assert Path(*config.data.val_data).is_file()
        return messages[0]["content"], score


trainer = {"verl": Verl, "skyrl": SkyRL}[TRAINER]


@functools.cache
def _composed(*overrides):
    return trainer.compose(list(overrides))


def compose(overrides):
    """Return a copy of a cached config: Hydra takes about a second, and most tests here want the same one."""
    return copy.deepcopy(_composed(*overrides))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    prepare_all(folder := tmp_path_factory.mktemp("home") / "a user")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(folder))
        yield


def value_of(key, config):
    return functools.reduce(lambda node, name: node.get(name, {}), key.split("."), config)


@pytest.mark.parametrize(
    ("recipe", "engine"), [pytest.param(r, engine, id=f"{r.name} {engine}") for r in RECIPES for engine in r.engines]
)
def test_it_composes_and_validates(recipe, engine):
    config = compose(recipe.command(engine=engine)[3:])
    trainer.validate(config)
    key = {"verl": "actor_rollout_ref.rollout.name", "skyrl": "generator.inference_engine.backend"}[TRAINER]
    assert value_of(key, trainer.as_dict(config)) == engine


@each_recipe
def test_its_layout_fits_the_model_and_the_stated_hardware(recipe):
    shape = trainer.shape(compose(recipe.settings()))
    model, gpus = MODELS[shape.model], shape.nodes * shape.gpus_per_node
    assert recipe.hardware.startswith(f"{shape.nodes}x{shape.gpus_per_node} ")
    assert [shape.gpus_per_node % size for size in (shape.tp, shape.ep, shape.engine_tp)] == [0, 0, 0]
    assert model.kv_heads % shape.tp == model.kv_heads % shape.engine_tp == model.experts % shape.ep == 0
    assert shape.samples_per_update % (gpus // shape.tp) == 0
    assert shape.longest <= min(shape.budget, model.positions)


@each_recipe
def test_its_header_gives_the_memory_that_check_and_the_manuals_terms_give(recipe, capsys):
    cli.main(["check", "--json", str(recipe.file)])
    figures = json.loads(capsys.readouterr().out)["launches"][0]["meaning"]
    logits = [figures[name]["value"] for name in ("logits_peak_gb", "logits_peak_patched_gb") if name in figures]
    terms = training_gb(trainer.shape(compose(recipe.settings())))
    stated = re.findall(r"[\d.]*\d", recipe.memory.partition(". ")[0])
    assert list(map(float, stated)) == [math.ceil(sum(terms + logits[:1])), *terms, *logits]


@each_recipe
def test_every_setting_changes_a_default(recipe):
    backend = [override for override in recipe.settings() if override.startswith("model_engine=")]
    defaults, config = trainer.as_dict(compose(backend)), trainer.as_dict(compose(recipe.settings()))
    keys = [override.lstrip("+").partition("=")[0] for override in recipe.settings() if override not in backend]
    assert [key for key in keys if value_of(key, config) == value_of(key, defaults)] == []


@pytest.mark.parametrize(
    "recipe", [recipe for recipe in RECIPES if "starter" in recipe.name], ids=lambda recipe: recipe.name
)
def test_a_users_override_wins(recipe):
    batch = {"verl": "data.train_batch_size", "skyrl": "trainer.train_batch_size"}[TRAINER]
    assert f"{batch}=256" in recipe.settings()
    assert value_of(batch, trainer.as_dict(compose(recipe.command([f"{batch}=512"])[3:]))) == 512


@each_recipe
def test_it_saves_in_a_folder_of_its_own_that_every_node_resolves_alike(recipe):
    key = {"verl": "trainer.default_local_dir", "skyrl": "trainer.ckpt_path"}[TRAINER]
    assert value_of(key, trainer.as_dict(compose(recipe.settings()))) == str(Path.home() / "ckpts" / recipe.name)


@each_recipe
def test_the_trainer_reads_its_data_and_rewards_only_the_right_answer(recipe, monkeypatch, tmp_path):
    import datasets
    from transformers import AutoTokenizer

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(Task(tmp_path).write().model)
    prompt, score = trainer.first_problem(compose(recipe.settings()), tokenizer)
    response, thousands = RIGHT_ANSWERS[recipe.data.split()[-1]], re.match(r"\d+", prompt)[0]
    assert score(response.format(f"{thousands}000")) == 1
    assert score(response.format(f"{thousands}001")) <= 0
