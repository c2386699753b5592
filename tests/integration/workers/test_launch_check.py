"""What a patched job says as it starts, on this release's own resolved config: the forecast and the launch rules."""

import math
import re

import pytest

import rlpatch
from rlpatch import LaunchError, SettingsError
from rlpatch.config.launch import Finding
from tests.harness.job import DemoJob, JobFailedError, under_rlpatch
from tests.harness.layout import Layout
from tests.integration.workers.checks import GATHERS_ITSELF
from tests.integration.workers.launching import arguments_of, compose, validate
from tests.support import RELEASE, TRAINER, claimed

pytestmark = pytest.mark.usefixtures("workers")
# Faults that the trainer's own early checks let through.
ACTOR = "++actor_rollout_ref.actor"
FAULTS = {
    "verl": ("token-budget", (f"{ACTOR}.ppo_max_token_len_per_gpu=16",)),
    "skyrl": (
        "overlap-gradients",
        ("trainer.policy.megatron_config.ddp_config.overlap_grad_reduce=true", "trainer.max_tokens_per_microbatch=384"),
    ),
}
RULE, FAULT = FAULTS[TRAINER]
GATHER = {
    "verl": tuple(f"{ACTOR}.megatron.override_ddp_config.overlap_{x}=true" for x in ("param_gather", "grad_reduce")),
    "skyrl": tuple(
        f"trainer.policy.megatron_config.ddp_config.overlap_{x}=true" for x in ("param_gather", "grad_reduce")
    ),
}[TRAINER]


@pytest.fixture
def messages(tmp_path, capfd):
    """Return a function that starts a job, and returns every line that rlpatch then prints."""

    def start(*overrides, **flags):
        config = compose(*arguments_of(Layout(dp=2, overrides=overrides), tmp_path))
        rlpatch.apply(**{"timing": False, "overlap": False} | flags)
        capfd.readouterr()
        validate(config)
        validate(config)
        return [line for line in capfd.readouterr().err.splitlines() if line.startswith("rlpatch:")]

    return start


@pytest.fixture
def start(messages):
    """Return a function that starts a job, and returns its warnings."""
    return lambda *overrides, **flags: [
        line for line in messages(*overrides, **flags) if line.startswith("rlpatch: warning: ")
    ]


def test_the_first_line_names_the_patches_that_should_save_time_and_warnings_come_last(messages):
    first, *details, last = messages(*FAULT, pack=False)
    savers = re.match(r"rlpatch: patches that should save time in this job: (.+)", first)[1].split(", ")
    assert {"prefix", "balance"} <= set(savers)
    assert not {"pack", "overlap", "gc"} & set(savers)
    assert [name for name in savers if sum(line.startswith(f"rlpatch:   {name}: ") for line in details) != 1] == []
    assert details[-1] == "rlpatch:   turned off: overlap, pack, timing"
    assert last.endswith(f"[{RULE}]")


@pytest.mark.skipif(TRAINER != "skyrl", reason="it sets SkyRL's key")
def test_the_second_line_gives_a_setting_that_would_save_more(messages):
    first, second, *_ = messages("trainer.remove_microbatch_padding=false", "trainer.max_tokens_per_microbatch=-1")
    assert "prefix" not in first
    assert second == "rlpatch: to let prefix and pack act, set trainer.remove_microbatch_padding=True"


def test_it_says_so_when_no_patch_will_save_time(messages):
    first, *_ = messages(skip=False, prefix=False, recompute=False, balance=False, pack=False)
    assert first == "rlpatch: no patch is expected to save time in this job"


def test_the_message_fits_on_a_screen_even_with_many_warnings(messages, monkeypatch):
    findings = [Finding(f"rule-{number}", "warning", (), "A fault.", "A fix.", "") for number in range(30)]
    monkeypatch.setattr("rlpatch.tools.check.running.check_config", lambda *_: findings)
    lines = messages(overlap=True)
    assert sum(math.ceil(len(line) / 120) for line in lines) <= 24
    assert [finding.rule for finding in findings if f"[{finding.rule}]" not in "".join(lines)] == []


def test_a_bug_in_the_forecast_never_stops_a_job(messages, monkeypatch):
    def broken(*_):
        raise SettingsError("a bug")

    monkeypatch.setattr("rlpatch.bootstrap.startup_message._forecast", broken)
    (line,) = messages(strict=True)
    assert "cannot forecast what the patches will do; training goes on" in line


def test_a_sound_job_starts_without_a_warning_even_under_strict(start):
    assert start(strict=True) == []


def test_an_error_is_one_warning_and_the_job_goes_on(start):
    (line,) = start(*FAULT)
    assert line.startswith("rlpatch: warning: ")
    assert line.endswith(f"[{RULE}]")


def test_under_strict_an_error_stops_the_job(start):
    with pytest.raises(LaunchError, match=RULE):
        start(*FAULT, strict=True)


@pytest.mark.slow
def test_under_strict_a_warning_does_not(start):
    single = {"verl": "++actor_rollout_ref.rollout.n=1", "skyrl": "generator.n_samples_per_prompt=1"}[TRAINER]
    (line,) = start(single, strict=True)
    assert line.endswith("[group-size]")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"check": False}, {"ignore": RULE}, {"ignore": ["group-size", RULE]}], ids=str)
def test_the_rules_can_be_turned_off(start, flags):
    assert start(*FAULT, strict=True, **flags) == []


def test_an_unknown_rule_is_refused_in_the_driver():
    with pytest.raises(SettingsError, match="did you mean 'token-budget'"):
        rlpatch.apply(ignore="token_budget")


@pytest.mark.slow
def test_observing_never_stops_a_job(start, monkeypatch):
    monkeypatch.setenv("RLPATCH", "observe")
    assert start(*FAULT, strict=True)[-1].endswith(f"[{RULE}]")


@pytest.mark.slow
@pytest.mark.parametrize("patched", [False, True])
def test_a_fault_that_a_patch_fixes_is_reported_only_while_that_patch_is_off(start, patched):
    legacy = ["++actor_rollout_ref.actor.megatron.use_mbridge=false"] if str(RELEASE) == "verl 0.5.0" else []
    lines = start(*GATHER, *legacy, overlap=patched)
    expected = [] if patched or GATHERS_ITSELF else ["[stale-weights]"]
    assert [line.split()[-1] for line in lines] == expected


@pytest.mark.parametrize("bug", [KeyError("a bug"), SettingsError("a bug: out of memory")])
def test_a_bug_in_the_rules_never_stops_a_job(start, monkeypatch, bug):
    def broken(*_):
        raise bug

    monkeypatch.setattr("rlpatch.tools.check.running.judge", broken)
    (line,) = start(*FAULT, strict=True)
    assert "the launch rules failed; training goes on" in line


@pytest.mark.slow
@claimed("Whole job under Ray")
def test_a_whole_job_stops_under_strict_before_any_model_loads(tmp_path):
    launcher = under_rlpatch(tmp_path, "--set", "strict=true", "--disable", "overlap")
    job = DemoJob(TRAINER, tmp_path, Layout(dp=2, overrides=FAULT), steps=1, launcher=launcher)
    with pytest.raises(JobFailedError):
        job.run(timeout_s=280)
    warnings = [line for line in job.log.read_text().splitlines() if "rlpatch: warning" in line]
    assert [line.split()[-1] for line in warnings] == [f"[{RULE}]"]
    assert "LaunchError" in job.log.read_text()
    assert "init_model" not in job.log.read_text()
