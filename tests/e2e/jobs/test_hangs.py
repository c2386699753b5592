"""One real job with a slow first validation and save, and then a rank that stalls in three ways."""

import json
import subprocess
import sys

import pytest

from rlpatch.telemetry.record import find_record, read_record
from tests.e2e.jobs.edits import by_trainer
from tests.harness import stalls
from tests.harness.job import DemoJob, under_rlpatch
from tests.harness.layout import Layout
from tests.support import NEWEST, TRAINER

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not NEWEST, reason="the faults are planted in the newest releases")]
HANG_S, PAUSE_S = 6, 20
VALIDATION, SAVE = by_trainer(("testing", "save_checkpoint"), ("eval", "save_checkpoints"))


def pausing_every_third_step(folder):
    """Return the overrides that make every third step validate and save."""
    return by_trainer(
        ("++trainer.test_freq=3", "++trainer.save_freq=3"),
        (
            "trainer.eval_before_train=false",
            "trainer.eval_interval=3",
            "trainer.ckpt_interval=3",
            f"data.val_data=['{folder}/prompts.parquet']",
        ),
    )


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Return the finished job. Each stall lasts until it is named, and `log-STEP` and `record-STEP` are from then."""
    folder = tmp_path_factory.mktemp("hangs")
    flags = (f"--set=timing.hang_s={HANG_S}", "--set=timing.hang_factor=1", "--set=strict=true")
    launcher = ("env", f"{stalls.PAUSE_VARIABLE}={PAUSE_S}", *under_rlpatch(folder, *flags))
    layout = Layout(dp=2, overrides=pausing_every_third_step(folder))
    job = DemoJob(TRAINER, folder, layout, max(stalls.STALLS), launcher)

    def release_once_named(_):
        step, log = len(job.metrics()) + 1, job.log.read_text()
        is_stalled = (folder / f"stalled-{step}").exists() and not (folder / f"released-{step}").exists()
        if is_stalled and "driver: " in log.partition(f" s after step {step - 1}, where")[2]:
            (folder / f"log-{step}").write_text(log)
            (folder / f"record-{step}").write_bytes(find_record(folder).read_bytes())
            stalls.release(folder, step)

    try:
        job.run(release_once_named, timeout_s=400)
    finally:
        print(job.log.read_text()[-8000:])
    return job


def test_a_long_first_validation_and_save_raise_no_alarm(job):
    run = read_record(job.folder)
    _, second, third, *_ = run.steps
    would_be_named_s = max(HANG_S, second.seconds) + HANG_S
    assert min(third.phases[VALIDATION], third.phases[SAVE]) > would_be_named_s
    assert [hang.after_step + 1 for hang in run.hangs] == list(stalls.STALLS)


def test_each_hang_is_named_once_and_the_job_goes_on(job):
    log = job.log.read_text()
    assert log.count("rlpatch: warning: hang: ") == log.count("rlpatch: warning: the hang is over") == 3
    assert log.count("rlpatch: warning") == 6
    assert len(job.metrics()) == max(stalls.STALLS)
    assert "open-sesame" not in log + find_record(job.folder).read_text()


@pytest.mark.parametrize("source", ["log", "record"])
@pytest.mark.parametrize(("step", "state"), [(4, "working"), (5, "stopped"), (6, "silent")])
def test_diagnose_names_the_stalled_rank_and_its_phase(job, source, step, state):
    command = [sys.executable, "-m", "rlpatch", "diagnose", "--json", job.folder / f"{source}-{step}"]
    crash = json.loads(subprocess.run(command, capture_output=True).stdout)["findings"][0]
    assert (crash["kind"], crash["cause"], crash["rank"], crash["phase"]) == ("crash", "hang", stalls.RANK, "backward")

    stalled, waiting, *others = crash["evidence"]["groups"]
    assert (stalled["state"], stalled["pid"]) == (state, int((job.folder / f"stalled-{step}").read_text()))
    assert any("stuck_in_python" in frame for frame in stalled["stack"]) == (state == "working")
    assert (waiting["ranks"], waiting["state"]) == ([0], "waiting")
    assert waiting["stack"]
    (driver,) = (group for group in others if group["role"] == "driver")
    assert driver["phase"] == by_trainer("update_actor", "policy_train")
