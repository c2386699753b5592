"""Whole GRPO jobs under Ray, through the trainer's own entry point."""

import contextlib
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import psutil
import pytest

from tests.harness.job import DemoJob, JobFailedError, under_rlpatch
from tests.harness.layout import Layout
from tests.integration.workers.checks import INDEPENDENT_LOSS
from tests.support import NEWEST, RELEASE, TRAINER, claimed, status, with_model

pytestmark = [claimed("Whole job under Ray"), pytest.mark.slow]
STEPS = 8
WORKER_PHASES = {"forward", "backward", "grad_sync", "grad_norm", "optimizer", "weight_sync", "gc"}
NEEDS_OLD_LOG_PROBS = str(RELEASE) != "skyrl 0.5.0"  # its default loss needs none
VERIFYS_TRIALS = 3
only_newest = pytest.mark.skipif(not NEWEST, reason="nothing here differs between releases")


def run(folder, layout, patched=True, steps=STEPS, launcher=(), flags=(), **options):
    """Run and return a job, and print its log if it fails."""
    flags = ("strict=true", "timing.wait_s=30", "timing.short_step_s=0", *flags)
    launcher = (*under_rlpatch(folder, *(f"--set={flag}" for flag in flags)), *launcher) if patched else ()
    job = DemoJob(TRAINER, folder, layout, steps, launcher)
    try:
        job.run(**options)
    except JobFailedError:
        print(job.log.read_text()[-8000:])
        raise
    return job


@pytest.fixture(scope="module")
def pipelined(tmp_path_factory):
    """Return a finished patched job on two pipeline stages."""
    return run(tmp_path_factory.mktemp("patched"), Layout(pp=2))


def training_ranks(job):
    """Return the status of each rank that trains the policy."""
    return [rank for rank in with_model(status(job.folder)) if rank["role"] != "ref"]


def test_status_has_two_ranks_and_the_driver(pipelined):
    done = subprocess.run([sys.executable, "-m", "rlpatch", "status", pipelined.folder, "--json"], capture_output=True)
    report = json.loads(done.stdout)
    assert (report["steps"], report["damaged_lines"], report["dropped_rows"]) == (STEPS, 0, 0)
    ranks = training_ranks(pipelined)
    assert [(rank["rank"], rank["pp"]) for rank in ranks] == [(0, 0), (1, 1)]
    assert all(set(rank["per_step"]["phases"]) >= WORKER_PHASES for rank in ranks)
    assert all(("log_prob" in rank["phases"]) == NEEDS_OLD_LOG_PROBS for rank in ranks)
    (driver,) = (rank for rank in report["ranks"] if rank["role"] == "driver")
    assert driver["phases"]["rollout"] > 0
    assert report["patches"]["verify"]["reason"].startswith("equal")
    unsupported = [] if NEEDS_OLD_LOG_PROBS else ["skip"]  # with a KL loss too, nothing is left for it
    for name, outcome in report["patches"].items():
        assert outcome["state"] in (("unsupported",) if name in unsupported else ("applied", "not_needed")), name
        assert outcome["calls"] > 0
    assert "rlpatch: warning" not in pipelined.log.read_text()


@pytest.mark.skipif(TRAINER != "skyrl", reason="verl's reference model lives in the same workers")
def test_reference_workers_are_reached(pipelined):
    (reference,) = (rank for rank in status(pipelined.folder)["ranks"] if rank["role"] == "ref")
    assert reference["phases"]["log_prob"] > 0


@pytest.mark.skipif(TRAINER != "skyrl", reason="`test_skip.py` counts the tokens of verl's reference pass")
@pytest.mark.parametrize("skips", [False, True])
def test_skip_reference_leaves_out_the_workers_of_a_kl_term_with_no_weight(tmp_path, skips):
    layout = Layout(overrides=("trainer.algorithm.kl_loss_coef=0",))
    job = run(tmp_path, layout, steps=1, flags=[f"skip.reference={skips}"])
    assert ("ref" in {rank["role"] for rank in status(job.folder)["ranks"]}) != skips


def test_every_steps_summary_reaches_the_trainers_logger(pipelined):
    for index, step in enumerate(pipelined.metrics()):
        assert step["rlpatch/backward_s/max"] >= step["rlpatch/backward_s/mean"] > 0
        if TRAINER == "verl":
            assert step["rlpatch/tokens/max"] == step["perf/total_num_tokens"]
        if TRAINER == "verl" and index:  # the first batch gets stock's old log-probs
            assert step["rlpatch/saved_s/skip"] > 0 < step["rlpatch/skipped/old_log_prob_tokens"]
        assert step["rlpatch/saved_s/prefix"] > 0 > step["rlpatch/saved_s/rlpatch"]
        assert 0.1 < step["rlpatch/shared/tokens"] < 0.75


def test_the_reward_rises_and_no_hook_leaks(pipelined):
    rewards = pipelined.series("reward")
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.03
    hooks = [[reading.hooks for reading in rank] for rank in pipelined.readings()]
    assert hooks == [[0] * (STEPS + VERIFYS_TRIALS)] * 2


@pytest.mark.parametrize("layout", [Layout(pp=2), pytest.param(Layout(dp=2), marks=only_newest)], ids=["pp", "dp"])
def test_stock_learns_the_same_and_only_stock_leaks(pipelined, tmp_path_factory, layout):
    # A prompt's samples are ordered as they arrive, so a loss that depends on the grouping varies even when stock.
    layout = replace(layout, overrides=INDEPENDENT_LOSS)
    stock = run(tmp_path_factory.mktemp("stock"), layout, patched=False)
    patched = pipelined if layout == pipelined.layout else run(tmp_path_factory.mktemp("patched"), layout)
    if layout.dp == 2:
        states = {name: outcome["state"] for name, outcome in status(patched.folder)["patches"].items()}
        assert (states["balance"], states["overlap"]) == ("applied", "applied")
    for figure in ("loss", "grad_norm", "reward"):
        print(figure, "stock", stock.series(figure), "patched", patched.series(figure))
        assert patched.series(figure) == pytest.approx(stock.series(figure), abs=1e-4)
    for before, after in zip(stock.readings(), patched.readings(), strict=True):
        hooks = [reading.hooks for reading in before]
        print("hooks, stock", hooks)
        assert all(later > earlier for earlier, later in pairwise(hooks)) == (TRAINER == "verl")
        assert {reading.hooks for reading in after} == {0}


@claimed("Whole job on verl's second trainer")
def test_the_second_trainer(tmp_path):
    # These two may leave the ranks' work less even, to make all of it smaller.
    job = run(tmp_path, Layout(dp=2, second_trainer=True), steps=2, flags=["prefix=false", "skip=false"])
    assert all(step["rlpatch/backward_s/max"] > 0 for step in job.metrics())
    assert (status(tmp_path)["steps"], len(training_ranks(job))) == (2, 2)
    assert all(step["rlpatch/imbalance/after"] <= step["rlpatch/imbalance/before"] for step in job.metrics())


@only_newest
def test_a_job_with_offload_saves_and_a_second_one_resumes(tmp_path):
    saving = {"verl": "trainer.save_freq=2", "skyrl": "trainer.ckpt_interval=2"}[TRAINER]
    layout = Layout(dp=2, offload=True, overrides=(saving,))
    first = run(tmp_path, layout, steps=2)
    assert all(rank["phases"]["offload"] > 0 and rank["phases"]["checkpoint"] > 0 for rank in training_ranks(first))
    run(tmp_path, layout, steps=3)
    assert [(status(record)["steps"], status(record)["last_step"]) for record in sorted(tmp_path.glob("run-*"))] == [
        (2, 2),
        (1, 3),
    ]


@only_newest
def test_killing_the_collector_costs_one_warning(tmp_path):
    def kill_collector(driver):
        if (tmp_path / "metrics.jsonl").exists():
            for process in psutil.Process(driver.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):  # as the job ends
                    if process.name().startswith("ray::Collector"):
                        process.kill()

    job = run(tmp_path, Layout(dp=2), steps=4, watch=kill_collector)
    assert len(job.metrics()) == 4 > status(tmp_path)["steps"] >= 1
    assert job.log.read_text().count("rlpatch: warning") == 1


@pytest.mark.skipif(str(RELEASE) != "skyrl 0.5.0", reason="SkyRL is launched with uv")
def test_under_uv_run(tmp_path):
    launcher = (shutil.which("uv"), "run", "--offline", "--no-project", "--python", sys.executable)
    job = run(tmp_path, Layout(dp=2), steps=2, launcher=launcher)
    assert (status(tmp_path)["steps"], len(training_ranks(job))) == (2, 2)
