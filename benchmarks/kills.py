"""Kill a whole job that saves asynchronously, at seeded moments, and see where each restart goes on.

Usage: kills.py [KILLS] [--stock]

The job is a rehearsal in bf16 on two DP ranks, under Ray. It saves after every step and keeps one checkpoint. Each
kill comes a seeded time after the run has begun its first or second save, and stops all its processes at once. A
checkpoint is whole if each of its parts has Megatron's metadata, and the data loader's state is there.

SkyRL needs the environment skyrl-0.5.0+resiliency.
"""

import argparse
import contextlib
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil

from rlpatch.tools.rehearsal.launch import host, runs
from rlpatch.tools.rehearsal.launch.plan import Plan
from rlpatch.tools.rehearsal.launch.reading import Command
from tests.e2e.jobs import matrix
from tests.support import TRAINER

LONGEST_DELAY_S = 4  # about a step


class Killed(BaseException):
    pass


def saved_steps(folder):
    return sorted(int(path.name.rpartition("_")[2]) for path in folder.glob("global_step_*"))


def is_whole(checkpoint):
    parts = {shard.parent for shard in checkpoint.rglob("*.distcp")}
    return parts and all((part / ".metadata").exists() for part in parts) and (checkpoint / "data.pt").exists()


def kill_during(server, seed):
    """Return a progress function that waits for the seeded moment, and then stops the job."""
    chance = random.Random(seed)
    saves, delay_s = chance.choice((1, 2)), LONGEST_DELAY_S * chance.random() ** 2  # often while the save begins

    def watch(run):
        if len(run.reported("gradients")) and run.reported("metrics"):  # so it has said where it went on
            folder, deadline = run.plan.own / "checkpoints", time.monotonic() + runs.STALL_TIMEOUT_S
            wanted = folder / f"global_step_{int(run.reported('metrics')[0]['step']) + saves}"
            while not wanted.exists() and time.monotonic() < deadline:
                time.sleep(0.005)
            time.sleep(delay_s)
            for process in server.server.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.suspend()
            raise Killed

    return watch


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("kills", nargs="?", type=int, default=20)
    parser.add_argument("--stock", action="store_true")
    given = parser.parse_args()
    arguments = [*matrix.PLAIN_LAUNCH, *matrix.on_ranks(2), *matrix.SAVES_EACH_STEP, matrix.SAVES_ASYNC]
    command = Command(TRAINER, arguments, {"RLPATCH_VERIFY": "0"}, Path.cwd())
    newest_whole, right, unfinished = 0, 0, 0
    with tempfile.TemporaryDirectory() as scratch, host.start(TRAINER, Path(scratch, "server"), {}) as server:
        options = {"steps": 5 * given.kills + 5, "bf16": True, "counts_memory": False}
        plan = Plan(TRAINER, arguments, scratch, patched=not given.stock, **options)
        folder = plan.own / "checkpoints"
        for seed in range(given.kills + 1):
            (plan.own / "journal.jsonl").unlink(missing_ok=True)
            try:
                print(f"The job ended: {runs.run(server, command, plan, kill_during(server, seed)).error}")
                break
            except Killed:
                began_at = int(runs.Attempt(plan).reported("metrics")[0]["step"])
            if seed:
                right += 0 < newest_whole == began_at - 1
                print(f"restart {seed}: the newest whole checkpoint was {newest_whole}; it began at step {began_at}")
            steps = saved_steps(folder)
            newest_whole = max((step for step in steps if is_whole(folder / f"global_step_{step}")), default=0)
            unfinished += seed < given.kills and steps[-1] > newest_whole
    print(f"{right} of {given.kills} restarts went on from the newest whole checkpoint")
    print(f"{unfinished} kills came while a save was unfinished")
    return int(right < given.kills)


if __name__ == "__main__":
    sys.exit(main())
