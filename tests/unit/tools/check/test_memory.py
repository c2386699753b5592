"""Whether a launch fits its GPUs."""

import json

import pytest

from rlpatch.config.lookup import known
from rlpatch.config.model import Model
from rlpatch.tools.architecture import architecture_of, least_parameters
from rlpatch.tools.check.readers import commands
from rlpatch.tools.cli import main
from tests.unit.tools.check.launches import ACTOR, MEGATRON, MODEL, POLICY, script

VERL, SKYRL = "--trainer=verl==0.9.1", "--trainer=skyrl==0.5.0"
OPTIMIZER = f"{ACTOR}.optim.override_optimizer_config"
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
DENSE = dict(zip(SIZES, (32, 4096, 14336, 32, 8), strict=True)) | {"vocab_size": 128_256}
SPARSE = dict(zip(SIZES, (48, 2048, 6144, 32, 4), strict=True)) | {"vocab_size": 151_936, "head_dim": 128}
SPARSE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
LATENT = dict(zip(SIZES, (61, 7168, 18432, 128, 128), strict=True)) | {"vocab_size": 129_280, "n_routed_experts": 256}
LATENT |= {"moe_intermediate_size": 2048, "n_shared_experts": 1, "first_k_dense_replace": 3, "kv_lora_rank": 512}
LATENT |= {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


@pytest.fixture
def checked(check, tmp_path):
    def checked(kind, changes, *options, config=DENSE, launcher=""):
        (folder := tmp_path / str(hash(str(config)))).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        return check(
            launcher + script(kind, changes), SKYRL if "skyrl" in kind else VERL, f"--model={folder}", *options
        )

    return checked


@pytest.mark.parametrize(("config", "billions"), [(DENSE, 8.03), (SPARSE, 30.5), ({"text_config": LATENT}, 671)])
def test_parameters_are_counted_as_the_models_makers_do(config, billions):
    assert architecture_of(Model("", config)).parameters / 1e9 == pytest.approx(billions, rel=0.002)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen/Qwen3-235B-A22B", 235),
        ("/runs/70b/Qwen2.5-0.5B-Instruct/actor", 0.5),
        ("qwen2.5-1_5b", 1.5),
        ("Mixtral-8x7B", 44.8),
        ("distilled-from-72B-to-3B", 3),
        ("/cache/snapshots/7ae557b604", None),
        ("llama-bnb-4bit", None),
    ],
)
def test_a_name_gives_a_floor(name, billions):
    assert known(lambda: least_parameters(Model(name, {})) / 0.95e9) == pytest.approx(billions)


def parts(result, phase="training"):
    return result.data["memory"]["phases"][phase]["parts"]


def test_the_state_follows_the_layout(checked):
    split = parts(checked("megatron", f"{MEGATRON}.tensor_model_parallel_size=2"))
    assert [split[name] for name in ("weights", "gradients", "optimizer")] == pytest.approx(
        [8.03, 16.06, 12.05], abs=0.01
    )
    experts = parts(checked("skyrl-megatron", f"{POLICY}.expert_model_parallel_size=8", config=SPARSE))
    assert (experts["weights"], experts["optimizer"]) == pytest.approx((2 * (1.54 + 29 / 8), 12 * 30.53 / 8), abs=0.05)
    assert parts(checked("fsdp", f"{MODEL}.lora_rank=16"))["optimizer"] < 0.1


def test_offload_frees_the_rollout_and_not_training(checked):
    offload = f"{MEGATRON}.param_offload=True {MEGATRON}.optimizer_offload=True"
    resident, offloaded = (checked("megatron", changes, "--gpu-memory=80") for changes in ("", offload))
    assert parts(resident) == parts(offloaded)
    assert parts(offloaded, "rollout") == {"rollout": pytest.approx(0.5 * 80 * 2**30 / 1e9)}
    small = DENSE | {"num_hidden_layers": 22}
    crowded, roomy = (checked("megatron", changes, "--gpu-memory=80", config=small) for changes in ("", offload))
    assert (len(crowded.found("crowded-rollout")), roomy.found("crowded-rollout")) == (1, [])
    memory = resident.data["memory"]
    assert memory["peak_gb"] == pytest.approx(sum(memory["parts"].values()))


def test_recomputation_and_rlpatch_lower_the_peak(checked):
    stock = parts(checked("megatron", ""))
    lean = parts(checked("megatron", f"{MEGATRON}.override_transformer_config.recompute_granularity=full", "--patched"))
    assert lean["activations"] < stock["activations"] / 8
    assert lean["logits"] == pytest.approx(stock["logits"] * 1.1 / 4)


def selective(modules, section=f"{MEGATRON}.override_transformer_config"):
    return f"{section}.recompute_granularity=selective {section}.recompute_modules=[{modules}]"


@pytest.mark.parametrize(
    ("config", "in_order"),
    [
        (DENSE, ["mlp"]),
        (SPARSE, ["layernorm", "moe_act", "moe", "moe,layernorm"]),
        (LATENT | {"num_experts_per_tok": 8}, ["shared_experts", "mla_up_proj", "moe"]),
    ],
)
def test_each_recomputed_module_frees_its_part(checked, config, in_order):
    full = f"{MEGATRON}.override_transformer_config.recompute_granularity=full"
    launches = ["", *map(selective, in_order), full]
    sizes = [parts(checked("megatron", changes, config=config))["activations"] for changes in launches]
    assert sizes == sorted(set(sizes), reverse=True)


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (DENSE, selective("core_attn,layernorm,moe")),
        (SPARSE, selective("core_attn,mlp")),
        (SPARSE, f"{MEGATRON}.override_transformer_config.recompute_modules=[moe]"),
    ],
)
def test_a_module_that_is_fused_absent_or_not_turned_on_frees_nothing(checked, config, changes):
    assert parts(checked("megatron", changes, config=config)) == parts(checked("megatron", "", config=config))


def test_a_job_that_fits_only_by_selective_recomputation_is_not_too_big(checked):
    layout = f"trainer.nnodes=8 {MEGATRON}.expert_model_parallel_size=16 {MODEL}.use_fused_kernels=True"
    layout += " data.max_response_length=8192"
    fitting, too_big = (
        checked("megatron", f"{layout} {selective(modules)}", "--gpu-memory=80", config=SPARSE).found("too-big")
        for modules in ("moe", "core_attn")
    )
    assert (len(fitting), len(too_big)) == (0, 1)


def test_skyrl_recomputes_selectively_only_with_gradient_checkpointing(checked):
    mlp = selective("mlp", f"{POLICY}.transformer_config_kwargs")
    off = "trainer.gradient_checkpointing=false"
    sizes = [parts(checked("skyrl-megatron", changes))["activations"] for changes in ("", mlp, f"{mlp} {off}", off)]
    assert sizes[0] < sizes[1] < sizes[2] == sizes[3]


def test_master_weights_that_an_offload_leaves_count_in_the_rollout(checked):
    changes = f"{MEGATRON}.optimizer_offload=True +{OPTIMIZER}.use_precision_aware_optimizer=True"
    older, newer = (parts(checked("megatron", changes, pin), "rollout") for pin in ("--trainer=verl==0.8.0", VERL))
    assert older["optimizer"] == pytest.approx(2 * 8.03 / 8, abs=0.01)
    assert "optimizer" not in newer


def test_the_backports_patch_offloads_those_master_weights(checked, monkeypatch):
    monkeypatch.setattr(commands, "_patches", lambda *_: frozenset({"backports"}))
    changes = f"{POLICY}.optimizer_config_kwargs.use_precision_aware_optimizer=true"
    stock, patched = (checked("skyrl-megatron", changes, launcher=launcher) for launcher in ("", "rlpatch run -- "))
    assert ["optimizer" in parts(result, "rollout") for result in (stock, patched)] == [True, False]


def test_a_cpu_optimizer_takes_only_the_fraction_that_is_given(checked):
    on_cpu = f"+{OPTIMIZER}.optimizer_cpu_offload=True"
    launches = ("", on_cpu, f"{on_cpu} +{OPTIMIZER}.optimizer_offload_fraction=0.75")
    stock, no_fraction, most = (parts(checked("megatron", changes))["optimizer"] for changes in launches)
    assert (no_fraction, most) == pytest.approx((stock, stock / 4))


@pytest.mark.parametrize(
    ("kind", "config"), [("fsdp", DENSE | {"num_hidden_layers": 320}), ("megatron", SPARSE), ("skyrl-megatron", SPARSE)]
)
def test_the_layout_that_it_names_fits(checked, kind, config):
    (finding,) = checked(kind, "", "--gpu-memory=80", config=config).found("too-big")
    assert finding["severity"] == "error"
    fixed = checked(kind, finding["fix"].partition(": ")[2].rstrip("."), "--gpu-memory=80", config=config)
    assert not fixed.found("too-big")
    assert fixed.data["memory"]["peak_gb"] < 80


@pytest.mark.parametrize(
    ("header", "size", "severities"),
    [
        ("", "72B", ["error"]),
        ("", "8B", ["warning"]),
        ("", "3B", []),
        ("#SBATCH --gres=gpu:a40:1\n", "4B", ["error"]),
        ("#SBATCH --gres=gpu:h200:1\n", "4B", []),
    ],
)
def test_without_a_config_or_a_size_it_still_refuses_what_cannot_fit(check, header, size, severities):
    changes = f"{MODEL}.path=org/Model-{size} trainer.n_gpus_per_node=1 {ACTOR}.fsdp_config.optimizer_offload=True"
    result = check(header + script("fsdp", f"{changes} actor_rollout_ref.rollout.tensor_model_parallel_size=1"), VERL)
    assert [finding["severity"] for finding in result.found("too-big")] == severities
    assert result.data["memory"]["is_floor"]


@pytest.mark.parametrize(
    "config", [DENSE | {"hidden_size": "wide"}, DENSE | {"num_hidden_layers": 0}, {"text_config": [1], "a": 1}]
)
def test_a_config_that_makes_no_sense_gives_no_estimate(checked, config):
    assert checked("fsdp", "", config=config).data["memory"] is None


@pytest.mark.parametrize(
    ("kind", "key", "trips", "fits"),
    [
        ("fsdp", f"{ACTOR}.ulysses_sequence_parallel_size", 8, 4),
        ("megatron", f"{MEGATRON}.tensor_model_parallel_size", 8, 4),
        ("fsdp", "actor_rollout_ref.rollout.tensor_model_parallel_size", 8, 4),
    ],
)
def test_heads_must_divide(checked, kind, key, trips, fits):
    config = DENSE | {"num_attention_heads": 12, "num_key_value_heads": 4}
    (finding,) = checked(kind, f"{key}={trips}", config=config).found("parallel-sizes")
    assert (finding["severity"], finding["fix"]) == ("error", f"Set {key}={fits}.")
    assert not checked(kind, f"{key}={fits}", config=config).found("parallel-sizes")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--gpu-memory=800"], "GB on keeping about 100% of the layers from being recomputed, or on larger"),
        (["--gpu-memory=8"], "Training leaves no memory to spare"),
        ([], "will spend what it measures to be free on layers that need not be recomputed and on larger"),
    ],
)
def test_it_says_what_free_memory_will_be_spent_on(tmp_path, capsys, options, words):
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    (tmp_path / "train.sh").write_text(script("skyrl", "trainer.strategy=megatron"))
    main(["check", str(tmp_path / "train.sh"), SKYRL, f"--model={tmp_path}", *options])
    assert words in " ".join(capsys.readouterr().out.split())
