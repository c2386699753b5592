"""What `check` says that each patch will do."""

import json

import pytest

from rlpatch.tools.cli import main
from tests.unit.tools.check.launches import ACTOR, MEGATRON, MODEL, script

VERL, LEGACY, SKYRL = "--trainer=verl==0.9.1", "--trainer=verl==0.6.1", "--trainer=skyrl==0.5.0"
ENGINE, BUDGET = "model_engine=megatron", f"{ACTOR}.use_dynamic_bsz=True"
DDP = f"+{MEGATRON}.override_ddp_config"
MODELS = {
    "dense": {"model_type": "qwen3", "vocab_size": 1000},
    "moe": {"model_type": "deepseek_v3", "n_routed_experts": 8},
    "glm": {"model_type": "glm4_moe", "n_routed_experts": 8},
    "mamba": {"model_type": "nemotron_h", "mamba_num_heads": 8},
    "deepstack": {"model_type": "qwen3_vl", "vision_config": {"deepstack_visual_indexes": [8]}},
}
PADDED = f"{MODEL}.use_remove_padding=False"
DROPOUT = f"+{MEGATRON}.override_transformer_config.hidden_dropout=0.1"
SPLIT = f"{BUDGET} {MEGATRON}.tensor_model_parallel_size=2"
FROZEN = " ".join(f"+{MEGATRON}.override_transformer_config.freeze_vision_{x}=True" for x in ("model", "projection"))


@pytest.fixture
def checked(check, tmp_path):
    def checked(pin, changes="", *options, model="dense"):
        kind = {VERL: "fsdp", LEGACY: "megatron", SKYRL: "skyrl-megatron"}[pin]
        (folder := tmp_path / str(model)).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(MODELS.get(model)))
        text = script(kind, f"{ENGINE if pin == VERL else ''} {changes}")
        return check(text, pin, *options, *([f"--model={folder}"] if model else []))

    return checked


# A launch on which a patch does not act, why, and a change that lets it.
HELD_BACK = [
    (VERL, PADDED, "pack", None, f"{MODEL}.use_remove_padding=True"),
    (VERL, PADDED, "autotune", None, f"{MODEL}.use_remove_padding=True"),
    (VERL, PADDED, "prefix", "settings", f"{MODEL}.use_remove_padding=True"),
    (VERL, f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm", "pack", "changes_results", f"{ACTOR}.loss_scale_factor=9"),
    (VERL, f"{ACTOR}.policy_loss.loss_mode=kl_cov", "pack", "changes_results", "RLPATCH_PACK_FORCE=1"),
    (SKYRL, "trainer.remove_microbatch_padding=false", "pack", None, "trainer.remove_microbatch_padding=true"),
]


@pytest.mark.parametrize(("pin", "changes", "patch", "cause", "remedy"), HELD_BACK)
def test_it_names_the_setting_that_lets_a_patch_act(checked, pin, changes, patch, cause, remedy):
    decision = checked(pin, changes).data["patches"][patch]
    assert (decision["state"], decision["cause"]) == ("unsupported" if cause else "not_needed", cause)
    assert decision["unless"].partition("=")[0] == (f"{patch}.force" if "FORCE" in remedy else remedy.partition("=")[0])
    assert checked(pin, f"{changes} {remedy}").data["patches"][patch]["state"] == "applied"


@pytest.mark.parametrize(
    ("pin", "changes", "model", "states"),
    [
        (VERL, BUDGET, "dense", "++++++"),
        (VERL, "trainer.save_freq=5 trainer.use_v1=False trainer.balance_batch=False", "dense", "++++++"),
        (VERL, f"{BUDGET} {MEGATRON}.vanilla_mbridge=True", "moe", "++x++x"),  # its old log-probs can still be skipped
        (VERL, f"{BUDGET} {MEGATRON}.vanilla_mbridge=True", "glm", "++++++"),
        (VERL, BUDGET, "mamba", "++x+xx"),
        (VERL, f"{BUDGET} {PADDED}", "mamba", "+++++x"),
        (VERL, SPLIT, "deepstack", "++x+xx"),
        (VERL, BUDGET, "deepstack", "+++++x"),
        (VERL, f"{SPLIT} {FROZEN}", "deepstack", "+++++x"),
        (VERL, f"{SPLIT} {MEGATRON}.sequence_parallel=False", "deepstack", "+++++x"),
        (VERL, f"{MODEL}.use_fused_kernels=True trainer.n_gpus_per_node=1", "dense", "--+-++"),
        (VERL, f"{MEGATRON}.context_parallel_size=8", "dense", "+-++++"),
        (VERL, f"{MEGATRON}.use_megatron_fsdp=True", "dense", "-+++++"),
        (VERL, f"{DDP}.use_custom_fsdp=True", "dense", "-+++++"),
        (VERL, f"{ACTOR}.loss_agg_mode=mine {ACTOR}.policy_loss.loss_mode=mine", "dense", "++++++"),  # probed later
        (VERL, DROPOUT, "dense", "+xx+xx"),
        (VERL, "RLPATCH=observe", "dense", "oooooo"),
        (LEGACY, BUDGET, "dense", "++++++"),
        (SKYRL, "trainer.algorithm.use_entropy_loss=true", "dense", "++++x+"),
        (SKYRL, "trainer.algorithm.use_kl_loss=false", "dense", "++++++"),
    ],
)
def test_each_patch_has_its_state(checked, pin, changes, model, states):
    patches = checked(pin, changes, model=model).data["patches"]
    signs = {"applied": "+", "not_needed": "-", "unsupported": "x", "disabled": "o"}
    names = ("overlap", "balance", "pack", "logits", "skip", "prefix")
    assert "".join(signs[patches[name]["state"]] for name in names) == states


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
    unseen = checked(VERL, f"{MODEL}.path=org/Secret-7B {MEGATRON}.vanilla_mbridge=True", model=None).data["patches"]
    assert (unseen["prefix"]["state"], "--model" in unseen["prefix"]["doubt"]) == ("applied", True)
    assert unseen["logits"]["doubt"] == unseen["overlap"]["doubt"] == ""
    assert checked(VERL).data["patches"]["prefix"]["doubt"] == ""
    assert "router" in checked(VERL, BUDGET, model="moe").data["patches"]["pack"]["doubt"]


def test_a_value_that_the_script_leaves_open_is_named(check):
    text = script("fsdp", ENGINE).rstrip() + " trainer.nnodes=$(wc -l <hosts)"
    decision = check(text, VERL).data["patches"]["balance"]
    assert (decision["state"], "trainer.nnodes" in decision["reason"]) == ("pending", True)


def test_the_text_tells_a_change_of_results_from_unknown_code(tmp_path, capsys):
    (tmp_path / "a.sh").write_text(script("fsdp", f"{ENGINE} {ACTOR}.policy_loss.loss_mode=kl_cov"))
    (tmp_path / "config.json").write_text(json.dumps(MODELS["deepstack"]))
    main(["check", "a.sh", VERL, f"--model={tmp_path}"])
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert "upstream's code is unknown" in lines["prefix"]
    assert "would change your results" in lines["pack"]


def test_a_model_folder_without_a_config_is_refused(check):
    result = check(script("fsdp"), "--model=.")
    assert (result.status, "config.json" in result.complaint) == (2, True)


@pytest.mark.parametrize(("ranks", "found"), [("context", ["error"]), ("tensor_model", [])])
def test_context_parallel_ranks_hold_stale_weights_too(checked, ranks, found):
    result = checked(VERL, f"{DDP}.overlap_param_gather=True {MEGATRON}.{ranks}_parallel_size=8")
    assert [finding["severity"] for finding in result.found("stale-weights")] == found


@pytest.mark.parametrize(("changes", "warns"), [("", False), (f"{DDP}.overlap_grad_reduce=False", True)])
def test_gathering_alone_is_excused_only_where_the_patch_sets_the_rest(checked, changes, warns):
    assert bool(checked(VERL, f"{DDP}.overlap_param_gather=True {changes}", "--patched").found("param-gather")) == warns


@pytest.mark.parametrize(("value", "rules"), [("~/a.parquet", ["bad-argument"]), ("'~/a.parquet'", []), ("[a,b]", [])])
def test_values_are_judged_by_hydras_own_grammar(checked, value, rules):
    assert checked(VERL, f'"data.train_files={value}"').rules("error") == rules


@pytest.mark.parametrize("release", ["0.8.0", "0.9.1"])
def test_a_critic_holds_back_neither_pack_nor_the_policys_budget(checked, release):
    changes = f"{BUDGET} algorithm.adv_estimator=gae critic.use_dynamic_bsz=True"
    patches = checked(VERL, changes, f"--trainer=verl=={release}").data["patches"]
    assert (patches["pack"]["state"], patches["autotune"]["state"]) == ("applied", "applied")
