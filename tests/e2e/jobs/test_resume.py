"""`rlpatch rehearse` restarts a job that saves, and compares it with the unbroken one."""

import json

import pytest

from tests.e2e.jobs import matrix
from tests.support import SAVES_ASYNC, TRAINER, claimed

pytestmark = [claimed("Pairwise matrix of features"), pytest.mark.slow]
only_verl = pytest.mark.skipif(TRAINER != "verl", reason="the launch is in verl's words")
WEIGHTS_ONLY = matrix.under(f"{matrix.ACTOR}.checkpoint", "save_contents=[model,extra]", "load_contents=[model,extra]")


def rehearse(shell, *settings, status, **variables):
    launch = (*matrix.PLAIN_LAUNCH, *matrix.on_ranks(2), *matrix.SAVES_EACH_STEP, *settings)
    shell.write("train.sh", f"python3 {' '.join(launch)}\n")
    done = shell.rlpatch("rehearse", "train.sh", "--bf16", status=status, timeout=900, RLPATCH_VERIFY="0", **variables)
    (saved,) = shell.folder.glob("rlpatch-runs/*/result.json")
    return done.stdout, json.loads(saved.read_text())


@pytest.mark.skipif(not SAVES_ASYNC, reason="SkyRL's asynchronous saves need the session async_saves")
def test_a_job_that_saves_asynchronously_resumes_and_its_last_save_is_named(shell):
    output, result = rehearse(shell, matrix.SAVES_ASYNC, status=0)

    resume = result["resume"]
    assert (resume["verdict"], resume["step"], resume["weights_gap"], resume["update_gap"]) == ("equal", 1, 0, 0)
    assert "The job resumes from its checkpoint of step 1" in output


@only_verl
def test_a_resume_that_loses_the_weights_is_caught(shell):
    output, result = rehearse(shell, *WEIGHTS_ONLY, status=2, RLPATCH_CHECKPOINT="0")

    assert (result["verdict"], result["resume"]["verdict"]) == ("equal", "differs")
    assert "THE JOB DOES NOT RESUME" in output


@only_verl
def test_a_launch_that_saves_no_optimizer_state_is_told_that_adam_starts_afresh(shell):
    output, result = rehearse(shell, *WEIGHTS_ONLY, status=0)

    assert result["resume"]["weights_gap"] == 0 < result["resume"]["update_gap"]
    assert "Adam starts afresh" in output
