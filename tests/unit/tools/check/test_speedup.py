"""`rlpatch check --log`, and what `check` says of `drafts`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlpatch.tools.cli import main
from rlpatch.tools.forecast.inputs import Logged, Training
from rlpatch.tools.forecast.speedup import Forecast
from tests.unit.tools.check.launches import ACTOR, MEGATRON, ROLLOUT, script
from tests.unit.tools.diagnose.test_shares import run_of, scores

QWEN = {"num_hidden_layers": 36, "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2}
QWEN |= {"intermediate_size": 11008, "vocab_size": 151_936}
RECOMPUTES = f"+{MEGATRON}.override_transformer_config.recompute_granularity=full"
ENGINE = "generator.inference_engine"


def log_of(prompt=20, response=1000, reward=0.95, timers=(), **options):
    lengths = {"prompt_length/mean": prompt, "response_length/mean": response, "response_length/max": 1.5 * response}
    return run_of(timers, scores(reward) | lengths, **options)


@pytest.fixture
def model(tmp_path):
    def model(**changes):
        (folder := tmp_path / "-".join(("model", *changes))).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(QWEN | changes))
        return f"--model={folder}"

    return model


@pytest.fixture
def forecast(check, tmp_path, model):
    def forecast(changes="", log=None, kind="megatron", *options):
        (tmp_path / "train.log").write_text(log or log_of())
        return check(script(kind, changes), "--log=train.log", model(), *options).data["forecast"]

    return forecast


def test_the_step_follows_from_the_passes_and_their_share(forecast):
    result = forecast()
    assert result["passes"][0] > 1.5
    assert result["step"] == pytest.approx([1 / (0.4 + 0.6 / passes) for passes in result["passes"]], abs=0.002)
    assert "of the samples have zero advantage" in result["assumes"][0]


@pytest.mark.parametrize(
    "ruling_out",
    [
        f"{ACTOR}.use_kl_loss=True",
        f"{ACTOR}.entropy_coeff=0.01",
        "algorithm.use_kl_in_reward=True",
        "+algorithm.filter_groups.enable=True",
        "algorithm.adv_estimator=reinforce_plus_plus",
        "RLPATCH_SKIP_ROWS=0",
    ],
)
def test_it_promises_no_dead_groups_where_the_launch_has_none(forecast, ruling_out):
    assert forecast(ruling_out)["passes"] == forecast(ruling_out, log_of(reward=0.5))["passes"]
    assert forecast(ruling_out)["passes"][1] < 1.25


def test_no_prompt_is_shared_across_mini_batches(forecast):
    def passes(mini_batch, more=""):
        changes = f"{ACTOR}.use_kl_loss=True {ACTOR}.ppo_mini_batch_size={mini_batch} RLPATCH_SKIP=0 {more}"
        return forecast(changes, log_of(500, 50, timers={"old_log_prob": 1e-3}))["passes"]

    assert passes(2)[1] < 1.2 < 2 < passes(64)[0]
    assert passes(8, "RLPATCH_PREFIX_REGROUP=1")[0] > passes(8)[1]


def test_recomputation_is_saved_only_as_far_as_the_memory_is_free(forecast):
    def top(gb):
        return forecast(f"{ACTOR}.use_kl_loss=True {RECOMPUTES}", None, "megatron", f"--gpu-memory={gb}")["passes"][1]

    assert top(80) > 1.2 * top(24)


def test_a_patched_log_fsdp_and_a_waiting_trainer_are_promised_nothing(forecast):
    patched = log_of().replace("timing_s/gen", "rlpatch/saved_s/rlpatch:-0.1 - timing_s/gen")
    waiting = log_of().replace("timing_s/gen", "fully_async/trainer/idle_ratio:0.4 - timing_s/gen")
    assert forecast(log=patched)["step"] == forecast(log=waiting)["step"] == [1, 1]
    assert forecast(kind="fsdp")["step"] == pytest.approx([1, 1], abs=0.02)


@pytest.mark.parametrize(
    ("kind", "fault", "override"),
    [
        ("megatron", f"{ROLLOUT}.enforce_eager=True", f"{ROLLOUT}.enforce_eager=false"),
        ("megatron", f"{ROLLOUT}.max_num_seqs=8", f"{ROLLOUT}.max_num_seqs=64"),
        ("megatron", f"{ROLLOUT}.gpu_memory_utilization=0.075", f"{ROLLOUT}.gpu_memory_utilization=0.85"),
        (
            "megatron",
            f"+{ROLLOUT}.engine_kwargs.vllm.max_num_seqs=8",
            f"++{ROLLOUT}.engine_kwargs.vllm.max_num_seqs=64",
        ),
        ("skyrl-megatron", f"{ENGINE}.max_num_seqs=4", f"{ENGINE}.max_num_seqs=32"),
    ],
)
def test_it_names_the_engine_setting_that_would_raise_it(forecast, kind, fault, override):
    result = forecast(fault, kind=kind)
    (best,) = result["raise_it"]
    assert best["overrides"] == [override]
    assert result["step"][0] < best["step"][0] < best["step"][1] <= 1.3 * best["step"][0]
    assert forecast(f"{fault} {override}", kind=kind)["raise_it"] == []


@given(
    st.builds(
        Training,
        *(st.integers(1, 64), st.floats(1, 4096), st.integers(1, 64), st.integers(1, 256), st.integers(1, 8)),
        *(st.integers(1, 64), st.none() | st.integers(64, 1 << 16), st.booleans(), st.booleans(), st.booleans()),
        **dict.fromkeys(("drops_zero_advantage", "reuses_forward", "shares_prefixes", "repacks"), st.booleans()),
        **dict.fromkeys(("rebalances", "grows"), st.booleans()),
    ),
    st.floats(1, 30_000),
    st.floats(1, 30_000),
    st.lists(st.floats(0, 1), min_size=3, max_size=3).map(sorted),
)
def test_every_range_is_narrow_and_the_step_gains_no_more_than_its_passes(training, prompt, response, shares):
    result = Forecast.of(training, Logged(100, 40, 10, 10, 39, prompt, response, 2 * response, 0, 0.5, tuple(shares)))
    for low, high in (result.passes, result.step()):
        assert 0.96 < low <= high <= 1.3 * low
    assert result.step()[1] <= min(result.passes[1], 100 / 41)


def test_diagnose_makes_the_same_forecast_from_the_log_alone(forecast, tmp_path, capsys):
    batch = f"model_engine=megatron data.train_batch_size=64 {ACTOR}.ppo_mini_batch_size=16"
    step = forecast(log=log_of(settings=f"{batch} {ACTOR}.ppo_micro_batch_size_per_gpu=2"))["step"]
    main(["diagnose", "--json", "train.log"])
    assert json.loads(capsys.readouterr().out)["could_save"]["step"]["faster"] == pytest.approx(step, rel=0.06)


def test_the_forecast_follows_the_answer_and_says_that_it_is_modelled(forecast, capsys):
    forecast(f"{ROLLOUT}.enforce_eager=True")
    main(["check", "train.sh", "--log", "train.log"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[3].startswith("Forecast: with rlpatch, a whole step will be")
    assert lines[3].endswith("This is modelled.")
    assert lines[6].endswith(f"with {ROLLOUT}.enforce_eager=false")


@pytest.mark.parametrize(
    ("launch", "log", "complaint"),
    [
        (script("megatron"), None, "train.log does not exist"),
        (script("megatron"), "step:1 - timing_s/step:5.0\n", "timed its update"),
        (script("lm"), log_of(), "needs a launch of verl or SkyRL"),
        (script("megatron").replace("size=64", "size=$BATCH"), log_of(), "needs data.train_batch_size"),
    ],
)
def test_what_cannot_be_forecast_is_said_in_a_line(check, tmp_path, launch, log, complaint):
    if log:
        (tmp_path / "train.log").write_text(log)
    result = check(launch, "--log=train.log")
    assert (result.status, result.data["forecast"], result.complaint.count("\n")) == (2, None, 1)
    assert complaint in result.complaint


@pytest.mark.parametrize(
    ("kind", "changes", "state", "reason"),
    [
        ("megatron", "", "applied", "up to 3 tokens"),
        ("skyrl-megatron", "RLPATCH_DRAFTS_TOKENS=5", "applied", "up to 5 tokens"),
        ("megatron", "RLPATCH_DRAFTS=", "disabled", "flag is off"),
        ("megatron", f"{ROLLOUT}.name=sglang", "unsupported", "for vLLM"),
        ("megatron", f"{ROLLOUT}.enable_rollout_routing_replay=True", "unsupported", "router replay"),
        ("megatron", f"+{ROLLOUT}.engine_kwargs.vllm.speculative_config.method=eagle", "not_needed", "of its own"),
        ("skyrl-megatron", "trainer.mtp.enabled=true", "not_needed", "of its own"),
        ("skyrl-megatron", "generator.sampling_params.stop=[END]", "unsupported", "stop string"),
        ("skyrl-megatron", "generator.sampling_params.min_p=0.1", "unsupported", "min_p"),
    ],
)
def test_drafts_act_only_where_the_samples_stay_as_they_are(check, model, kind, changes, state, reason):
    drafts = check(script(kind, f"RLPATCH_DRAFTS=1 {changes}"), model(), "--trainer=vllm==0.24.0").data["patches"][
        "drafts"
    ]
    assert (drafts["state"], reason in drafts["reason"]) == (state, True)


def test_drafts_leave_recurrent_models_and_older_releases_alone(check, model):
    def reason(folder, version):
        return check(script("megatron", "RLPATCH_DRAFTS=1"), folder, f"--trainer=vllm=={version}").data["patches"][
            "drafts"
        ]["reason"]

    assert "recurrent" in reason(model(linear_conv_kernel_dim=4), "0.33.0")
    assert "from vLLM 0.24" in reason(model(), "0.11.0")
