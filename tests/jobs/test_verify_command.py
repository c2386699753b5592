"""`rlpatch verify`, on a whole job under Ray."""

import json
import sys

from tests.support import TRAINER, claimed

pytestmark = claimed("Pairwise matrix of features")
SAVES = {"verl": "trainer.save_freq=1", "skyrl": "trainer.ckpt_interval=1"}[TRAINER]


def test_it_compares_one_step_saves_nothing_and_ends_the_job(shell):
    request = json.dumps({"folder": str(shell.folder), "layout": {"dp": 2, "overrides": [SAVES]}, "steps": 100})
    shell.write("train.sh", f"{sys.executable} -m rlpatch.rehearsal {TRAINER} '{request}'\nsleep 20; touch went-on\n")
    found = json.loads(shell.rlpatch("verify", "--json", "--", "bash", "train.sh", timeout=900).stdout)
    assert (found["verdict"], found["patches"]) == ("equal", [])
    assert found["gap"] < 1e-5 < min(found["stock_s"], found["patched_s"])
    assert not [*shell.folder.glob("checkpoints/**/*.*"), *shell.folder.glob("rlpatch-runs/*")]
    assert not (shell.folder / "went-on").exists()
