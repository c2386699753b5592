"""Features that are on together: the patched job trains, with the stock job's gradients and no more memory."""

from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from rlpatch.tools.rehearsal.launch import host, runs
from rlpatch.tools.rehearsal.launch.plan import Plan
from rlpatch.tools.rehearsal.launch.reading import Command
from rlpatch.tools.rehearsal.launch.result import result_of
from tests.e2e.jobs import matrix
from tests.support import TRAINER, claimed

pytestmark = claimed("Pairwise matrix of features")
IN_CI = 1


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with host.start(TRAINER, tmp_path_factory.mktemp("matrix") / "server", {}) as started:
        yield started


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id="-".join(case), marks=pytest.mark.slow if index >= IN_CI else ())
        for index, case in enumerate(matrix.cases())
    ],
)
def test_the_patched_job_has_the_stock_jobs_gradients(server, tmp_path, case):
    if TRAINER == "verl" and "lora" in case and Version(version("megatron-bridge")) < Version("0.5"):
        pytest.skip("verl's LoRA needs a newer Megatron-Bridge: the session verl_lora runs it")
    command = Command(TRAINER, matrix.arguments(case), {}, Path.cwd())
    plan = Plan(TRAINER, command.arguments, str(tmp_path / "rehearsal"))
    both = runs.run_both(server, command, plan, lambda _: None)
    result = result_of(command, both)
    assert result["verdict"] == "equal", (result["error"], result["gap"], result["metrics"], result["log"])
    assert result["optimizer_steps"] == 4
    assert [name for name, outcome in result["patches"].items() if outcome["state"] == "failed"] == []
    peaks = result["peak_bytes"]
    acting = [name for name, outcome in result["patches"].items() if outcome["state"] == "applied"]
    print(f"gap {result['gap']:.1e}; peak x{peaks['patched'] / peaks['stock']:.4f};", *acting)
    assert peaks["patched"] <= peaks["stock"]
    assert (result["verify_peak_bytes"] or 0) <= 1.01 * peaks["stock"]  # its stock pass, and what the others cached
