"""Diagnose real training logs that other people published.

The logs are not in the repository, so these tests skip unless PUBLIC_LOGS is the absolute path of a folder that holds
them. A missing file in that folder is a failure. The expected results are model-labelled.

    verl-megatron-pp2.log   diqiuzhuanzhuan/verldata, run_logs/qwen2-7b_math_megatron.log
    verl-fsdp.log           the same, run_logs/qwen2-7b_math.log
    verl-wandb-output.log   jianghoucheng/Agent_On_Policy_Distillation, wandb/
    megatron-2021.log       bigscience-workshop/bigscience, experiments/gpt2-meg-ds-3d/
"""

import os
from pathlib import Path

import pytest

FOLDER = os.environ.get("PUBLIC_LOGS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="the public logs are not in the repository: set PUBLIC_LOGS")


@pytest.mark.parametrize(
    ("name", "steps", "median", "verdict", "kinds"),
    [
        ("verl-megatron-pp2.log", 105, 211.151, "faults", ["creep"]),
        ("verl-fsdp.log", 210, 250.063, "healthy", ["outlier", "length_growth"]),
        ("verl-wandb-output.log", 215, 553.139, "healthy", ["length_growth"]),
        ("megatron-2021.log", 62, 126.667, "healthy", []),
    ],
)
def test_each_gets_its_verdict(diagnosed, name, steps, median, verdict, kinds):
    result = diagnosed(Path(FOLDER, name))
    assert (result["timed_steps"], result["median_step_s"]) == (steps, pytest.approx(median, abs=1e-3))
    assert (result["verdict"], [finding["kind"] for finding in result["findings"]], result["restarts"]) == (
        verdict,
        kinds,
        0,
    )


def test_the_creep_behind_falling_tokens(diagnosed):
    (creep,) = diagnosed(Path(FOLDER, "verl-megatron-pp2.log"))["findings"]
    assert (creep["phase"], creep["evidence"]["growth"]) == ("update_actor", pytest.approx(0.099, abs=0.005))
    assert abs(creep["evidence"]["forward_growth"]) < 0.01
