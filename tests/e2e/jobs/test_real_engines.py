"""Whole jobs that generate with real vLLM or SGLang, through the trainer's own server, weight sync, sleep and wake."""

import importlib.util
import json

import pytest

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.shrink import sizes
from tests.e2e.jobs import matrix
from tests.support import RELEASE, TRAINER

ENGINE = next(filter(importlib.util.find_spec, ("vllm", "sglang")), None)
pytestmark = pytest.mark.skipif(not ENGINE, reason="it needs an environment with +vllm or +sglang")
DDP = f"++{matrix.ACTOR}.megatron.override_ddp_config" if TRAINER == "verl" else f"{matrix.POLICY}.ddp_config"
GATHERS_LATE = matrix.under(DDP, "overlap_grad_reduce=true", "overlap_param_gather=true")
SAMPLING = matrix.under("actor_rollout_ref.rollout.val_kwargs", "do_sample=True", "temperature=1.0")
VALIDATES = ["trainer.test_freq=2", *SAMPLING] if TRAINER == "verl" else []  # SkyRL does by default
TOLERANCE = 1e-4
GATHERS_ITSELF = TRAINER == "skyrl" and RELEASE.version.release >= (0, 5)


def rehearse(shell, *settings, status, **variables):
    launch = (*matrix.PLAIN_LAUNCH, *matrix.on_ranks(2), *matrix.EXPORTER, *settings)
    shell.write("train.sh", f"python3 {' '.join(launch)}\n")
    done = shell.rlpatch("rehearse", "train.sh", "--engine", ENGINE, status=status, timeout=900, **variables)
    (saved,) = shell.folder.glob("rlpatch-runs/*/result.json")
    return done.stdout, json.loads(saved.read_text())


def test_the_job_is_as_stock_and_the_engine_has_the_trainers_probabilities(shell):
    output, result = rehearse(shell, *VALIDATES, status=0)

    assert (result["verdict"], result["engine"]["verdict"]) == ("equal", "equal")
    for gaps in result["engine"]["gaps"].values():
        assert len(gaps) == 2
        assert max(gaps) < TOLERANCE
    assert "has the trainer's probabilities" in output
    (file,) = shell.folder.glob("rlpatch-runs/*/patched-alone/journal.jsonl")
    assert len(journal.read(file, "sleep")) >= 2
    status = json.loads(shell.rlpatch("status", "--json", file.parent).stdout)
    (replica,) = status["generation"]["replicas"]  # the two ranks hold one engine
    assert 2 <= replica["running_max"] <= replica["sample_limit"] == sizes.ENGINE_REQUESTS
    assert replica["decode_steps"] >= sizes.RESPONSE_TOKENS
    assert 0 < replica["cache_max"] < 1
    print(result["gap"], result["engine"]["gaps"])


@pytest.mark.slow
@pytest.mark.skipif(not GATHERS_ITSELF, reason="this release sends stale weights")
def test_overlap_param_gather_needs_no_repair_where_the_trainer_gathers_itself(shell):
    _, result = rehearse(shell, *GATHERS_LATE, status=0)
    assert max(gap for gaps in result["engine"]["gaps"].values() for gap in gaps) < TOLERANCE


@pytest.mark.slow
@pytest.mark.skipif(GATHERS_ITSELF, reason="this release has the repair")
@pytest.mark.parametrize("is_repaired", [False, True])
def test_overlap_param_gather_sends_stale_weights_unless_it_is_repaired(shell, is_repaired):
    output, result = rehearse(shell, *GATHERS_LATE, status=0 if is_repaired else 2, RLPATCH_OVERLAP=f"{is_repaired:d}")

    gaps = result["engine"]["gaps"]
    assert gaps["stock"][0] < TOLERANCE < gaps["stock"][1]
    assert (max(gaps["patched"]) < TOLERANCE) == is_repaired
    assert ("DOES NOT HAVE the trainer's" in output) != is_repaired
    print(gaps)
