"""A launch script becomes one command, without being run."""

import pytest

from rlpatch.tools.cli import main
from rlpatch.tools.rehearsal.launch.reading import read_command

SCRIPT = """#!/bin/bash
touch ran
export NCCL_DEBUG=WARN
STEPS=${STEPS:-3}
python3 -m verl.trainer.main_ppo \\
    trainer.total_epochs=$STEPS trainer.experiment_name="é $(date +%s)" \\
    trainer.nnodes=$(wc -l < hosts) "$@"
"""


@pytest.mark.parametrize(
    "saved", [SCRIPT.encode(), SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"), SCRIPT.encode("utf-16")]
)
def test_a_script_is_read_however_it_was_saved_and_never_run(tmp_path, saved):
    (tmp_path / "train.sh").write_bytes(saved)
    command = read_command(tmp_path / "train.sh", {"STEPS": "5"}, ["trainer.save_freq=2"])
    assert command.arguments == [
        *("-m", "verl.trainer.main_ppo", "trainer.total_epochs=5"),
        *("trainer.experiment_name=é unknown", "trainer.save_freq=2"),
    ]
    assert command.variables["NCCL_DEBUG"] == "WARN"
    assert any("trainer.nnodes=... is left out" in remark for remark in command.left_out)
    assert not (tmp_path / "ran").exists()


def test_the_users_entry_point_is_found_above_the_script(shell, monkeypatch):
    shell.write("project/ours/train.py", "")
    script = shell.write("project/scripts/go.sh", "python -m ours.train actor_rollout_ref.rollout.n=4\n")
    command = read_command(script, {}, [])
    assert (command.arguments[:2], command.root) == (["-m", "ours.train"], shell.folder / "project")


def test_an_entry_point_that_is_missing_is_named(shell):
    command = read_command(shell.write("go.sh", "python -m ours.train actor_rollout_ref.rollout.n=4\n"), {}, [])
    assert command.arguments[:2] == ["-m", "verl.trainer.main_ppo"]
    assert any("ours.train was not found" in remark for remark in command.left_out)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.sh"], "absent.sh"),
        (["other.sh"], "starts no verl or SkyRL training"),
        (["train.sh", "--model", "."], "has none"),
        (["train.sh", "--dir", "train.sh"], "cannot make"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing_behind(shell, capsys, arguments, cause):
    shell.write("other.sh", "echo hello\n")
    shell.write("train.sh", SCRIPT)
    assert main(["rehearse", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (shell.folder / "rlpatch-runs").exists()


def test_a_path_under_an_unknown_folder_is_found_above_the_script(shell):
    config = shell.write("project/config/ours.yaml", "").parent
    text = 'python -m verl.trainer.main_ppo --config-path="$(pwd)/config" data.train_files=$(pwd)/absent\n'
    command = read_command(shell.write("project/scripts/go.sh", text), {}, [])
    assert command.arguments[2:] == [f"--config-path={config}", "data.train_files=unknown/absent"]
    assert any(f"{config} is taken" in remark for remark in command.left_out)
