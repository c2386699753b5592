"""The launch rules beside the real trainer: where they see an error it fails, and where they see none it does not."""

import dataclasses
import importlib
import random
import re
import runpy
import shlex
from pathlib import Path

import pytest

from rlpatch.config.launch import UNKNOWN, flatten, sections_of
from rlpatch.tools.check.files import check_file
from rlpatch.tools.check.readers.source import Source
from rlpatch.tools.check.releases import candidates, tables
from rlpatch.tools.rehearsal.ranks import RankFailedError
from tests.harness.layout import Layout
from tests.integration.workers import test_logits
from tests.integration.workers.launching import arguments_of, compose, validate
from tests.support import RELEASE, ROOT, TRAINER

pytestmark = pytest.mark.usefixtures("workers")
VERSION = RELEASE.version.release
ACTOR, ROLLOUT, MODEL = (f"++actor_rollout_ref.{part}" for part in ("actor", "rollout", "model"))
FIXED, FSDP = f"{ACTOR}.use_dynamic_bsz=false", f"{ACTOR}.strategy=fsdp"
MICRO, MINI = f"{ACTOR}.ppo_micro_batch_size_per_gpu", f"{ACTOR}.ppo_mini_batch_size"
ENTRIES = {"verl": "verl.trainer.main_ppo", "skyrl": "skyrl.train.entrypoints.main_base"}


def only(trainer, *cases, since=()):
    """Return the cases if the installed trainer is this one, in the release `since` or later."""
    return list(cases) if trainer == TRAINER and since <= VERSION else []


def script_of(arguments, name):
    words = ["python", "-m", ENTRIES[TRAINER], *([f"--config-name={name}"] if name else []), *arguments]
    return Source(Path("train.sh"), shlex.join(words))


def findings_of(arguments, name, severity="error"):
    """Return a launch's findings of one severity, which must be the same from the source and from the table."""
    source = script_of(arguments, name)
    installed, pinned = (check_file(source, pins).findings for pins in ({}, {TRAINER: RELEASE.version}))
    assert [(finding.rule, finding.severity) for finding in installed] == [
        (finding.rule, finding.severity) for finding in pinned
    ]
    return [finding for finding in installed if finding.severity == severity]


def rules_of(layout, severity="error"):
    return {finding.rule for finding in findings_of(*arguments_of(layout, Path.cwd()), severity)}


def start(layout):
    """Compose and validate a layout's config, as the trainer does before it starts any worker."""
    config = compose(*arguments_of(layout, Path.cwd()))
    validate(config)
    if TRAINER == "verl" and VERSION >= (0, 6):  # as the workers do first
        importlib.import_module("verl.utils.config").omega_conf_to_dataclass(config.actor_rollout_ref.rollout)


def layout_of(overrides):
    return Layout(dp=2, overrides=tuple(overrides.split()))


@pytest.mark.parametrize("engine", ["dp", *only("verl", "megatron")])
def test_the_table_and_the_source_reader_have_this_releases_keys_and_defaults(engine):
    if TRAINER == "verl":
        from omegaconf import OmegaConf

        real = OmegaConf.to_container(compose([], "ppo_trainer" if engine == "dp" else "ppo_megatron_trainer"))
    else:
        real = dataclasses.asdict(compose([]))
    real, table = flatten(real), tables.defaults(TRAINER, RELEASE.version, engine)
    assert table.keys() == candidates(TRAINER, {})[0].defaults(engine).keys()
    open_sections = tuple(f"{key}." for key, value in table.items() if value == {})
    known = {*table, *(section for key in table for section in sections_of(key))}
    assert [key for key in real if key not in known and not key.startswith(open_sections)] == []
    numbers = {key: value for key, value in table.items() if isinstance(value, int | float) and key in real}
    assert len(numbers) > 100
    assert {key: real[key] for key in numbers} == numbers
    assert TRAINER == "skyrl" or table["algorithm.use_kl_in_reward"] is not UNKNOWN


EARLY = [
    *only(
        "verl",
        ("unknown-key", "trainer.total_epoch=3", "Could not override"),
        ("unknown-key", "actor_rollout_ref.actor.ulysses_sequence_parallel_size=1", "Could not override"),
        ("key-exists", "+trainer.save_freq=3", "Could not append"),
        ("bad-argument", "trainer.project_name=a,b", "Ambiguous value"),
        ("bad-argument", "trainer.save_freq", "missing EQUAL"),
        ("bad-value", f"{FIXED} data.train_batch_size=4*2", "not all arguments converted"),
        *only("verl", ("bad-value", f"{ROLLOUT}.mode=sync", "has been removed"), since=(0, 7)),
        *only("verl", ("missing-setting", f"{ROLLOUT}.name='???'", "Missing mandatory"), since=(0, 6)),
        ("missing-setting", f"{FIXED} {ROLLOUT}.log_prob_micro_batch_size_per_gpu=null", "at least one"),
        ("conflicting-settings", f"{FIXED} {ACTOR}.ppo_micro_batch_size=4", "set both"),
        (
            "conflicting-settings",
            f"{FSDP} {ACTOR}.ulysses_sequence_parallel_size=2 {MODEL}.use_remove_padding=false",
            "must enable",
        ),
        ("parallel-sizes", f"{FIXED} {ACTOR}.megatron.tensor_model_parallel_size=4", "divisible by model_parallel"),
        ("batch-sizes", f"{FIXED} {MICRO}=7", "divisible by minimal"),
    ),
    *only(
        "skyrl",
        ("unknown-key", "trainer.epoch=3", "Invalid fields"),
        ("bad-argument", "+trainer.epochs=3", "prefix"),
        ("conflicting-settings", "trainer.algorithm.use_kl_in_reward=true", "mutually exclusive"),
        ("parallel-sizes", "trainer.policy.megatron_config.tensor_model_parallel_size=4", "divisible"),
        ("parallel-sizes", "trainer.ref.megatron_config.tensor_model_parallel_size=4", "divisible"),
        ("batch-sizes", "trainer.policy_mini_batch_size=3", "divisible by policy_mini_batch_size"),
        ("batch-sizes", "trainer.micro_train_batch_size_per_gpu=7", "divisible by micro_train"),
    ),
]


@pytest.mark.parametrize("overrides", ["", *only("verl", FIXED, FSDP)])
def test_a_sound_launch_has_no_error_and_starts(overrides):
    assert rules_of(layout_of(overrides)) == set()
    start(layout_of(overrides))


@pytest.mark.parametrize(
    ("rule", "overrides", "complaint"),
    [pytest.param(*case, id=case[0], marks=pytest.mark.slow if index % 4 else ()) for index, case in enumerate(EARLY)],
)
def test_the_trainer_stops_at_start(rule, overrides, complaint):
    assert rule in rules_of(layout_of(overrides))
    with pytest.raises(Exception, match=complaint):
        start(layout_of(overrides))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", only("verl", f"{ACTOR}.strategy=megatron"))
def test_the_strategy_alone_does_not_choose_megatron(strategy):
    arguments, name = arguments_of(layout_of(f"{FSDP} {FIXED} {strategy}"), Path.cwd())
    assert "bad-value" in [finding.rule for finding in findings_of(arguments, name)]
    with pytest.raises(AttributeError, match="megatron"):
        validate(compose(arguments, name))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_sizes_stop_at_start_exactly_when_a_rule_says_so(seed):
    pick = random.Random(seed).choice
    sizes = {"tp": pick([1, 1, 2, 3]), "pp": pick([1, 2]), "dp": pick([1, 2, 4])}
    batch, mini, micro, samples = pick([8, 12, 16, 48]), pick([2, 4, 4, 12]), pick([1, 2, 4]), pick([2, 3, 4])
    overrides = {
        "verl": f"{FIXED} data.train_batch_size={batch} {MINI}={mini} {MICRO}={micro} {ROLLOUT}.n={samples}",
        "skyrl": f"trainer.train_batch_size={batch} trainer.policy_mini_batch_size={mini} "
        f"trainer.micro_train_batch_size_per_gpu={micro} generator.n_samples_per_prompt={samples}",
    }
    layout = Layout(**sizes, overrides=tuple(overrides[TRAINER].split()))
    if any("stops at start" in finding.message for finding in findings_of(*arguments_of(layout, Path.cwd()))):
        with pytest.raises((AssertionError, ValueError)):
            start(layout)
    else:
        start(layout)


def on_both(setting):
    return f"{ACTOR}.megatron.{setting} ++actor_rollout_ref.ref.megatron.{setting}"


CHUNKS = f"{ACTOR}.megatron.entropy_from_logits_with_chunking=true {ACTOR}.megatron.entropy_from_logits_chunk_size=16"
LATE = only(
    "verl",
    ("token-budget", f"{ACTOR}.ppo_max_token_len_per_gpu=16", "max_token_len must be greater"),
    ("batch-sizes", f"{MINI}=3 trainer.use_v1=false" if VERSION >= (0, 9) else f"{MINI}=3", "% 6 != 0|make_iterator"),
    ("parallel-sizes", on_both("pipeline_model_parallel_size=3"), "divisible"),
    ("batch-sizes", f"{FSDP} {FIXED} {MICRO}=5", "divisible"),
    (
        "parallel-sizes",
        on_both("tensor_model_parallel_size=2") + " " + on_both("expert_model_parallel_size=2"),
        "expert",
    ),
    ("virtual-pipeline", on_both("virtual_pipeline_model_parallel_size=2"), "interleaved"),
    *only("verl", ("entropy-chunking", f"{CHUNKS} {ACTOR}.entropy_coeff=0.01", "inplace"), since=(0, 9)),
)


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "overrides", "complaint"), LATE, ids=[case[0] for case in LATE])
def test_the_trainer_starts_and_fails_later(train, rule, overrides, complaint):
    assert rule in rules_of(layout_of(overrides))
    with pytest.raises(RankFailedError, match=complaint):
        train(layout_of(overrides), steps=1)


def has_recompute(trainer, _):
    import gc

    from megatron.core.transformer import TransformerConfig

    return any(config.recompute_granularity for config in gc.get_objects() if TransformerConfig in type(config).__mro__)


@pytest.mark.slow
@pytest.mark.parametrize("key", only("verl", f"{MODEL}.enable_gradient_checkpointing"))
def test_megatron_recomputes_only_under_its_own_setting(train, key):
    prefix = f"{ACTOR}.megatron.override_transformer_config.recompute"
    unread = Layout(overrides=(f"{key}=true",))
    works = Layout(overrides=(f"{prefix}_granularity=full", f"{prefix}_method=uniform", f"{prefix}_num_layers=1"))
    assert [rules_of(layout, "warning") for layout in (unread, works)] == [{"unread-setting"}, set()]
    assert [train(layout, steps=1, after=has_recompute).ranks[0].extra for layout in (unread, works)] == [False, True]


@pytest.mark.parametrize("key", only("verl", "custom_reward_function.path"))
def test_the_old_reward_key_is_an_error_exactly_where_the_entry_point_drops_it(key, tmp_path, monkeypatch):
    from verl.trainer import main_ppo
    from verl.trainer.ppo.reward import get_custom_reward_fn

    (tmp_path / "mine.py").write_text("def compute_score(*args, **kwargs):\n    return 1.0\n")
    arguments, name = arguments_of(Layout(), tmp_path)
    arguments = [word for word in arguments if "custom_reward" not in word] + [f"{key}={tmp_path}/mine.py"]
    arguments.append("custom_reward_function.name=compute_score")
    started = []
    monkeypatch.setattr(main_ppo, "run_ppo", lambda config, **_: started.append(config))
    main_ppo.main(compose(arguments, name))
    dropped = get_custom_reward_fn(started[0]) is None
    assert [finding.keys for finding in findings_of(arguments, name)][:1] == ([(key,)] if dropped else [])
    assert dropped == (VERSION >= (0, 9))


UNREAD = only(
    "verl",
    f"{FSDP} {ACTOR}.freeze_vision_tower=true",
    f"{ROLLOUT}.ignore_eos=true",
    "++actor_rollout_ref.nccl_timeout=9",
    since=(0, 6),
)


@pytest.mark.slow
@pytest.mark.parametrize("override", UNREAD)
def test_a_setting_is_called_unread_exactly_where_no_code_names_it(override):
    name = re.search(r"(\w+)=\w+$", override)[1].encode()
    files = [file for file in RELEASE.folder.rglob("*.py") if "config" not in file.relative_to(RELEASE.folder).parts]
    assert ("unread-setting" in rules_of(layout_of(override), "warning")) != any(name in f.read_bytes() for f in files)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["megatron", "fsdp"])
def test_the_table_of_unread_keys_is_what_this_releases_source_gives(backend):
    unread_row = runpy.run_path(str(ROOT / "scripts/release_tables.py"))["unread_row"]
    all_keys = {
        key for (_, engine), keys in tables.read(TRAINER).items() if engine in ("dp", "megatron") for key in keys
    }
    table = tables.unread(TRAINER, RELEASE.version, backend)
    assert unread_row(TRAINER, RELEASE.folder, backend, all_keys) == {"keys": table.keys, "mentions": table.mentions}


def adams_betas(*_):
    import gc

    import torch

    optimizers = (optimizer for optimizer in gc.get_objects() if torch.optim.Optimizer in type(optimizer).__mro__)
    return {tuple(group["betas"]) for optimizer in optimizers for group in optimizer.param_groups}


BETAS = [
    *only("verl", f"{ACTOR}.optim.betas=[0.9,0.97]", f"{FSDP} {ACTOR}.optim.betas=[0.9,0.97]"),
    *only("verl", f"{ACTOR}.optim.override_optimizer_config.adam_beta2=0.97"),
    *only("skyrl", "trainer.policy.optimizer_config.adam_betas=[0.9,0.97]"),
]


@pytest.mark.slow
@pytest.mark.parametrize("overrides", BETAS)
def test_betas_are_called_unread_exactly_where_adam_does_not_get_them(train, overrides):
    layout = Layout(overrides=tuple(overrides.split()))
    is_unread = "unread-setting" in rules_of(layout, "warning")
    assert train(layout, steps=0, after=adams_betas).ranks[0].extra == {(0.9, 0.999 if is_unread else 0.97)}


@pytest.mark.parametrize("override", only("verl", f"{ACTOR}.optim.num_cycles=2", since=(0, 6)))
def test_an_unread_key_that_was_added_stops_at_start(override):
    (finding,) = findings_of(*arguments_of(layout_of(override), Path.cwd()), "warning")
    assert "stops at start" in finding.message
    with pytest.raises(Exception, match="unexpected keyword argument 'num_cycles'"):
        start(layout_of(override))


def test_one_sample_for_each_prompt_has_no_baseline():
    import numpy
    import torch

    module = {"verl": "verl.trainer.ppo.core_algos", "skyrl": "skyrl.backends.skyrl_train.utils.ppo_utils"}[TRAINER]
    advantages = importlib.import_module(module).compute_grpo_outcome_advantage
    rewards = torch.tensor([[3.0], [3.0]])
    alone, together = (advantages(rewards.clone(), torch.ones(2, 1), numpy.array(ids))[0] for ids in ([0, 1], [0, 0]))
    assert (alone.flatten().tolist(), together.flatten().tolist()) == (pytest.approx([3, 3], abs=1e-4), [0, 0])


BF16 = {
    "verl": on_both("dtype=bfloat16"),
    "skyrl": "trainer.bf16=true trainer.policy.megatron_config.optimizer_config_kwargs.bf16=true "
    "trainer.policy.megatron_config.optimizer_config_kwargs.params_dtype=bfloat16 "
    "trainer.logprobs_chunk_size=16 trainer.vocab_entropy_chunk_size=16",  # small beside the tokens, as in a real job
}[TRAINER]
ENTROPY = {"verl": f"{ACTOR}.entropy_coeff=0.05", "skyrl": "trainer.algorithm.use_entropy_loss=true"}[TRAINER]
PEAKS = {"Megatron": BF16, "Megatron with entropy": f"{BF16} {ENTROPY}"}
PEAKS |= {"FSDP": FSDP, "FSDP with entropy": f"{FSDP} {ENTROPY}"} if TRAINER == "verl" else {}


@pytest.mark.slow
@pytest.mark.skipif(str(RELEASE) not in ("verl 0.9.1", "skyrl 0.4.0"), reason="the figures are the newest releases'")
@pytest.mark.parametrize("name", PEAKS)
def test_the_logits_peak_is_what_the_workers_reach(train, name):
    layout = Layout(overrides=(*PEAKS[name].split(), test_logits.token_budget(2048)))
    options = {"vocabulary": test_logits.VOCABULARY, "device": 1 << 40, "before": test_logits.watch_the_head}
    measured = 1 + max(train(layout, steps=1, after=lambda *_: test_logits.extras, **options).ranks[0].extra)
    (verdict,) = check_file(script_of(*arguments_of(layout, Path.cwd())), {}).verdicts
    print(f"{RELEASE} {name}: {measured:.1f} copies")
    assert verdict.job.logits_copies == pytest.approx(measured, abs=0.6)
