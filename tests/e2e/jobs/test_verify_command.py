"""`rlpatch verify`, on a whole job under Ray."""

import json
import os
import sys

import pytest

from tests.support import NEWEST, TRAINER, claimed

pytestmark = claimed("Pairwise matrix of features")
SAVES = {"verl": "trainer.save_freq=1", "skyrl": "trainer.ckpt_interval=1"}[TRAINER]


def test_it_compares_one_step_saves_nothing_and_ends_the_job(shell):
    request = json.dumps({"folder": str(shell.folder), "layout": {"dp": 2, "overrides": [SAVES]}, "steps": 100})
    shell.write("train.sh", f"{sys.executable} -m tests.harness {TRAINER} '{request}'\nsleep 20; touch went-on\n")
    result = json.loads(shell.rlpatch("verify", "--json", "--", "bash", "train.sh", timeout=900).stdout)
    assert (result["verdict"], result["patches"]) == ("equal", [])
    assert result["gap"] < 1e-5 < min(result["stock_s"], result["patched_s"])
    assert not [*shell.folder.glob("checkpoints/**/*.*"), *shell.folder.glob("rlpatch-runs/*")]
    assert not (shell.folder / "went-on").exists()


OWN_UPDATE = """
    from verl.trainer.ppo.v1 import trainer_base, trainer_sync

    class Forked(trainer_sync.PPOTrainerSync):
        def _update_actor(self, batch, metrics):
            sizes = dict.fromkeys(("global_batch_size", "mini_batch_size"), len(batch.keys))
            batch.extra_info.update(sizes, temperature=1.0, calculate_entropy=False)
            self.actor_rollout_wg.update_actor(batch)
            return batch

    trainer_base.TRAINER_REGISTRY["sync"] = Forked
"""


@pytest.mark.slow
@pytest.mark.skipif(not NEWEST or TRAINER != "verl", reason="the subclass is in the newest verl's words")
def test_a_trainer_with_its_own_update_leaves_an_earlier_runs_files_alone(shell):
    earlier = [shell.write(name, '{"step": 7}\n') for name in ("logs/run.jsonl", "validation/0.jsonl")]
    shell.write("forked.py", OWN_UPDATE)
    settings = ["logger=[console,file,tensorboard]", "project_name=logs", "experiment_name=run", "save_freq=1"]
    settings += ["val_before_train=True", f"validation_data_dir={shell.folder}/validation"]
    overrides = [*(f"++trainer.{setting}" for setting in settings), "++data.val_max_samples=4"]
    request = json.dumps({"folder": str(shell.folder), "layout": {"overrides": overrides}, "steps": 2})
    shell.write("train.sh", f"{sys.executable} -m tests.harness verl '{request}' > train.log 2>&1\n")
    path = os.pathsep.join((str(shell.folder), shell.environment["PYTHONPATH"]))
    variables = {"VERL_USE_EXTERNAL_MODULES": "forked", "VERL_FILE_LOGGER_ROOT": str(shell.folder), "PYTHONPATH": path}

    done = shell.rlpatch("verify", "--json", "--", "bash", "train.sh", timeout=900, **variables)

    assert json.loads(done.stdout)["verdict"] == "equal"
    assert [file.read_text() for file in earlier] == ['{"step": 7}\n'] * 2
    assert not [*shell.folder.glob("checkpoints/**/*.*"), *shell.folder.rglob("events.out.*")]
