"""Features that are on together: the patched job trains, with the stock job's gradients, within the memory it has."""

import shutil
from dataclasses import replace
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
NONE_TO_SPARE, AMPLE = 1.02, 4  # times stock's peak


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
    command = Command(TRAINER, [*matrix.arguments(case), *matrix.RECOMPUTES], {}, Path.cwd())
    plan = Plan(TRAINER, command.arguments, str(tmp_path / "rehearsal"), headroom=AMPLE)
    with runs.both_runs(server, command, plan, lambda _: None) as both:
        ample = checked(command, both)
        shutil.rmtree(both[1].plan.own)
        tight = replace(both[1].plan, device_bytes=int(NONE_TO_SPARE * both[0].peak_bytes))
        tight = checked(command, [both[0], runs.run(server, command, tight, lambda _: None)])
    stock = ample["peak_bytes"]["stock"]
    assert stock * AMPLE * 0.9 >= ample["peak_bytes"]["patched"]
    assert ample["flops"]["patched"][-1] < ample["flops"]["stock"][-1]
    assert tight["peak_bytes"]["patched"] <= stock
    assert (tight["verify_peak_bytes"] or 0) <= 1.01 * stock  # its stock pass, and what the others cached


def checked(command, both):
    result = result_of(command, both)
    assert result["verdict"] == "equal", (result["error"], result["gap"], result["metrics"], result["log"])
    assert result["optimizer_steps"] == 4
    assert [name for name, outcome in result["patches"].items() if outcome["state"] == "failed"] == []
    peak = result["peak_bytes"]["patched"] / result["peak_bytes"]["stock"]
    work = result["flops"]["patched"][-1] / result["flops"]["stock"][-1]
    print(f"gap {result['gap']:.1e}; peak x{peak:.3f}; FLOPs x{work:.2f}")
    return result
