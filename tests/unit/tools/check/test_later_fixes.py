"""Each later fix has a launch that lacks it, a setting that avoids the fault, and a release that has the fix."""

import json

import pytest

from tests.unit.tools.check.launches import ACTOR, MEGATRON, MODEL, ROLLOUT, script

ESTIMATOR, ENGINES = "algorithm.adv_estimator", "trainer.use_legacy_worker_impl=disable"
PLAIN_OPTIMIZER = f"{MEGATRON}.use_distributed_optimizer"
# By verl's pull request: a release without it, the settings, a further one that avoids the fault, a release with it.
FIXES = {
    3133: ("0.5.0", f"{ROLLOUT}.temperature=0.7", f"{ROLLOUT}.temperature=1.0", "0.6.1"),
    2484: ("0.5.0", f"{ACTOR}.entropy_coeff=0.001", f"{MODEL}.use_fused_kernels=True", "0.6.1"),
    6058: ("0.7.1", f"{ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_type=k3+", f"{ACTOR}.use_kl_loss=False", "0.8.0"),
    6348: ("0.7.1", f"{ESTIMATOR}=grpo_vectorized", "algorithm.norm_adv_by_std_in_grpo=False", "0.8.0"),
    7300: (
        *("0.8.0", f"{ESTIMATOR}=reinforce_plus_plus {ROLLOUT}.multi_turn.enable=True"),
        *(f"{ROLLOUT}.multi_turn.enable=False", "0.9.1"),
    ),
    6957: ("0.8.0", f"{ESTIMATOR}=gae", "critic.enable=False", "0.9.1"),
    5895: (
        *("0.7.1", f"++{ENGINES} {MODEL}.mtp.enable=True {MEGATRON}.context_parallel_size=2"),
        *(f"{MEGATRON}.context_parallel_size=1", "0.8.0"),
    ),
    4392: ("0.6.1", f"{PLAIN_OPTIMIZER}=False", f"{PLAIN_OPTIMIZER}=True", "0.8.0"),
    5775: ("0.7.1", f"{PLAIN_OPTIMIZER}=False {MEGATRON}.use_mbridge=True", f"{MEGATRON}.use_mbridge=False", "0.8.0"),
    5417: ("0.6.1", f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm", f"{ACTOR}.loss_agg_mode=token-mean", "0.7.1"),
    5782: ("0.8.0", f"{PLAIN_OPTIMIZER}=False trainer.save_freq=5", "trainer.save_freq=-1", "0.9.1"),
    6464: (
        *("0.8.0", f"{MODEL}.mtp.enable=True {MODEL}.mtp.enable_train=True {MEGATRON}.context_parallel_size=2"),
        *(f"{MODEL}.mtp.enable_train=False", "0.9.1"),
    ),
    2519: ("0.5.0", f"{MEGATRON}.use_mbridge=True trainer.save_freq=5", "trainer.save_freq=-1", "0.6.1"),
    7485: (
        *("0.8.0", f"{MEGATRON}.use_mbridge=True {MEGATRON}.vanilla_mbridge=False"),
        *(f"+{MEGATRON}.override_ddp_config.grad_reduce_in_fp32=True", "0.9.1"),
    ),
    6952: (
        *("0.8.0", f"+{MEGATRON}.override_transformer_config.fp8=e4m3 {MEGATRON}.param_offload=True"),
        *(f"{MEGATRON}.param_offload=False", "0.9.1"),
    ),
}


def pulls(result):
    return [int(finding["source"].rpartition("/")[2]) for finding in result.found("fixed-later")]


@pytest.mark.parametrize("pull", FIXES)
def test_a_fix_is_named_only_where_the_release_lacks_it_and_the_settings_need_it(check, pull):
    def named(release, settings):
        return pulls(check(script("megatron", settings), f"--trainer=verl=={release}"))

    older, settings, way_out, newer = FIXES[pull]
    assert named(older, settings) == [pull]
    assert named(older, f"{settings} {way_out}") == []
    assert named(newer, settings) == []


def test_a_crash_that_backports_cures_is_no_error_under_it(check):
    release, settings, *_ = FIXES[6058]
    text, pin = script("megatron", settings), f"--trainer=verl=={release}"
    findings = (check(text, pin, *options).found("fixed-later")[0] for options in ((), ("--patched",)))
    assert [finding["severity"] for finding in findings] == ["error", "note"]


@pytest.mark.parametrize(("release", "ranks", "named"), [("0.6.1", 2, [4611]), ("0.6.1", 1, []), ("0.7.1", 2, [])])
def test_latent_attention_is_named_only_with_context_ranks(check, tmp_path, release, ranks, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v3", "kv_lora_rank": 512}))
    text = script("megatron", f"{MEGATRON}.use_mbridge=False {MEGATRON}.context_parallel_size={ranks}")
    assert pulls(check(text, f"--trainer=verl=={release}", f"--model={tmp_path}")) == named


@pytest.mark.parametrize(
    ("release", "packs", "named"), [("0.3.0", "true", [2056]), ("0.3.0", "false", []), ("0.4.0", "true", [])]
)
def test_packed_mamba_is_named_on_the_oldest_skyrl(check, tmp_path, release, packs, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "nemotron_h", "mamba_num_heads": 8}))
    text = script("skyrl-megatron", f"trainer.remove_microbatch_padding={packs}")
    assert pulls(check(text, f"--trainer=skyrl=={release}", f"--model={tmp_path}")) == named
