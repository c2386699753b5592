"""What `check` says that each patch will do."""

import json

import pytest

from rlpatch.cli import main
from tests.check.launches import ACTOR, MEGATRON, MODEL, POLICY, script

VERL, LEGACY, SKYRL = "--trainer=verl==0.9.1", "--trainer=verl==0.6.1", "--trainer=skyrl==0.5.0"
ENGINE, BUDGET = "model_engine=megatron", f"{ACTOR}.use_dynamic_bsz=True"
DDP = f"+{MEGATRON}.override_ddp_config"
MODELS = {
    "dense": {"model_type": "qwen3", "vocab_size": 1000},
    "moe": {"model_type": "deepseek_v3", "n_routed_experts": 8},
    "mamba": {"model_type": "nemotron_h", "mamba_num_heads": 8},
    "deepstack": {"model_type": "qwen3_vl", "vision_config": {"deepstack_visual_indexes": [8]}},
}
SPLIT = f"{BUDGET} {MEGATRON}.tensor_model_parallel_size=2"
FROZEN = " ".join(f"+{MEGATRON}.override_transformer_config.freeze_vision_{x}=True" for x in ("model", "projection"))


@pytest.fixture
def checked(check, tmp_path):
    def checked(pin, changes="", *options, model="dense"):
        kind = {VERL: "fsdp", LEGACY: "megatron", SKYRL: "skyrl-megatron"}[pin]
        (folder := tmp_path / str(model)).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(MODELS.get(model)))
        text = script(kind, f"{ENGINE * (pin == VERL)} {changes}")
        return check(text, pin, *options, *([f"--model={folder}"] if model else []))

    return checked


# A launch on which a patch does not act, why, and a change that lets it.
HELD_BACK = [
    (VERL, "", "pack", None, BUDGET),
    (VERL, "", "autotune", None, BUDGET),
    (VERL, "trainer.save_freq=5", "overlap", "changes_results", f"{MEGATRON}.dist_ckpt_optim_fully_reshardable=True"),
    (VERL, "trainer.use_v1=False trainer.balance_batch=False", "balance", "settings", "trainer.balance_batch=True"),
    (
        VERL,
        f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm",
        "balance",
        "changes_results",
        f"{ACTOR}.loss_scale_factor=9",
    ),
    (VERL, f"{ACTOR}.loss_agg_mode=mine", "balance", "unknown_code", "RLPATCH_BALANCE_FORCE=1"),
    (SKYRL, "", "pack", None, "trainer.max_tokens_per_microbatch=4096 trainer.algorithm.use_kl_loss=false"),
    (SKYRL, "trainer.algorithm.use_entropy_loss=true", "balance", "changes_results", "RLPATCH_BALANCE_FORCE=1"),
    (SKYRL, "", "overlap", "changes_results", f"{POLICY}.dist_ckpt_optim_fully_reshardable=true"),
]


@pytest.mark.parametrize(("pin", "changes", "patch", "cause", "remedy"), HELD_BACK)
def test_it_names_the_setting_that_lets_a_patch_act(checked, pin, changes, patch, cause, remedy):
    told = checked(pin, changes).data["patches"][patch]
    assert (told["state"], told["cause"]) == ("unsupported" if cause else "not_needed", cause)
    assert told["unless"].partition("=")[0] == (f"{patch}.force" if "FORCE" in remedy else remedy.partition("=")[0])
    assert checked(pin, f"{changes} {remedy}").data["patches"][patch]["state"] == "applied"


@pytest.mark.parametrize(
    ("pin", "changes", "model", "states"),
    [
        (VERL, BUDGET, "dense", "applied applied applied applied"),
        (VERL, f"{BUDGET} {MEGATRON}.vanilla_mbridge=True", "moe", "unsupported unsupported unsupported applied"),
        (VERL, BUDGET, "mamba", "applied unsupported unsupported applied"),
        (VERL, f"{BUDGET} {MODEL}.use_remove_padding=False", "mamba", "applied applied applied applied"),
        (VERL, SPLIT, "deepstack", "applied unsupported unsupported applied"),
        (VERL, BUDGET, "deepstack", "applied applied applied applied"),
        (VERL, f"{SPLIT} {FROZEN}", "deepstack", "applied applied applied applied"),
        (VERL, f"{SPLIT} {MEGATRON}.sequence_parallel=False", "deepstack", "applied applied applied applied"),
        (VERL, f"{MODEL}.use_fused_kernels=True trainer.n_gpus_per_node=1", "dense", "not_needed " * 4),
        (VERL, f"{MEGATRON}.context_parallel_size=8", "dense", "applied not_needed not_needed applied"),
        (VERL, f"{MEGATRON}.use_megatron_fsdp=True", "dense", "not_needed applied not_needed applied"),
        (VERL, f"{DDP}.use_custom_fsdp=True", "dense", "not_needed applied not_needed applied"),
        (VERL, "RLPATCH=observe", "dense", "disabled " * 4),
        (LEGACY, BUDGET, "dense", "applied unsupported unsupported applied"),
    ],
)
def test_each_patch_has_its_state(checked, pin, changes, model, states):
    patches = checked(pin, changes, model=model).data["patches"]
    assert [patches[name]["state"] for name in ("overlap", "balance", "pack", "logits")] == states.split()


@pytest.mark.parametrize(
    ("pin", "changes", "state"),
    [
        (LEGACY, f"{ACTOR}.use_kl_loss=True", "applied"),  # its reference model has no fused head
        (LEGACY, f"{ACTOR}.use_kl_loss=False", "not_needed"),
        (VERL, f"{ACTOR}.use_kl_loss=True", "not_needed"),
        (VERL, f"{MODEL}.mtp.enable=True", "applied"),
    ],
)
def test_logits_acts_where_verl_does_not_fuse_the_head_that_was_asked_for(checked, pin, changes, state):
    assert checked(pin, f"{MODEL}.use_fused_kernels=True {changes}").data["patches"]["logits"]["state"] == state


def test_it_says_where_only_the_model_can_tell(checked):
    unseen = checked(VERL, f"{MODEL}.path=org/Secret-7B", model=None).data["patches"]
    assert (unseen["overlap"]["state"], "--model" in unseen["overlap"]["doubt"]) == ("applied", True)
    assert unseen["logits"]["doubt"] == checked(VERL).data["patches"]["overlap"]["doubt"] == ""
    assert (
        checked(VERL, f"{MODEL}.path=org/Secret-30B-A3B", model=None).data["patches"]["overlap"]["state"]
        == "unsupported"
    )
    assert "router" in checked(VERL, BUDGET, model="moe").data["patches"]["pack"]["doubt"]


def test_a_value_that_the_script_leaves_open_is_named(check):
    text = script("fsdp", ENGINE).rstrip() + " trainer.nnodes=$(wc -l <hosts)"
    told = check(text, VERL).data["patches"]["balance"]
    assert (told["state"], "trainer.nnodes" in told["reason"]) == ("pending", True)


def test_the_text_tells_a_change_of_results_from_unknown_code(tmp_path, capsys):
    (tmp_path / "a.sh").write_text(script("fsdp", f"{ENGINE} {ACTOR}.loss_agg_mode=mine trainer.save_freq=5"))
    main(["check", "a.sh", VERL])
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert "upstream's code is unknown" in lines["balance"]
    assert "would change your results" in lines["overlap"]


def test_a_model_folder_without_a_config_is_refused(check):
    result = check(script("fsdp"), "--model=.")
    assert (result.status, "config.json" in result.complaint) == (2, True)


@pytest.mark.parametrize(("ranks", "found"), [("context", ["error"]), ("tensor_model", [])])
def test_context_parallel_ranks_hold_stale_weights_too(checked, ranks, found):
    result = checked(VERL, f"{DDP}.overlap_param_gather=True {MEGATRON}.{ranks}_parallel_size=8")
    assert [each["severity"] for each in result.found("stale-weights")] == found


@pytest.mark.parametrize(("changes", "warns"), [("", False), (f"{DDP}.overlap_grad_reduce=False", True)])
def test_gathering_alone_is_excused_only_where_the_patch_sets_the_rest(checked, changes, warns):
    assert bool(checked(VERL, f"{DDP}.overlap_param_gather=True {changes}", "--patched").found("param-gather")) == warns


@pytest.mark.parametrize(("value", "rules"), [("~/a.parquet", ["bad-argument"]), ("'~/a.parquet'", []), ("[a,b]", [])])
def test_values_are_judged_by_hydras_own_grammar(checked, value, rules):
    assert checked(VERL, f'"data.train_files={value}"').rules("error") == rules


def test_a_critics_loss_holds_back_pack_but_not_the_policys_budget(checked):
    patches = checked(VERL, f"{BUDGET} algorithm.adv_estimator=gae critic.use_dynamic_bsz=True").data["patches"]
    assert (patches["pack"]["state"], patches["autotune"]["state"]) == ("unsupported", "applied")
