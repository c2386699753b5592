"""Teach a pretrained model sums with GRPO on verl, generating through real vLLM, stock and then patched.

Usage: learning.py MODEL_FOLDER [--steps N]

The folder is a download of HuggingFaceTB/SmolLM2-135M-Instruct, and the environment is verl-0.9.1+vllm. Each job is a
rehearsal on one rank in fp32, on its own samples and without the bonus: four prompts with four responses each, and two
optimizer steps. A response earns 1 if its last number is the sum. Each job's mean reward over the last quarter of the
steps must be 0.2 above that of the first quarter. The phases' times are verl's own, as medians after the first step.
"""

import argparse
import itertools
import random
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from rlpatch.tools.rehearsal import task
from rlpatch.tools.rehearsal.launch import engine, host, runs
from rlpatch.tools.rehearsal.launch.plan import Plan
from rlpatch.tools.rehearsal.launch.reading import Command
from tests.e2e.jobs import matrix

REWARD = """
import re

def compute_score(solution_str, ground_truth, **_):
    return float(re.findall(r"\\d+", solution_str)[-1:] == [ground_truth])
"""
PHASES = ("gen", "old_log_prob", "update_actor", "update_weights", "step")
LEAST_RISE = 0.2


def problems():
    pairs = list(itertools.product(range(1, 6), repeat=2)) * 40
    random.Random(0).shuffle(pairs)
    for index, (left, right) in enumerate(pairs):
        turns = {"system": "Be brief.", "user": f"What is {left} + {right}?"}
        yield {
            "prompt": [{"role": role, "content": text} for role, text in turns.items()],
            "data_source": "sums",
            "reward_model": {"style": "rule", "ground_truth": str(left + right)},
            "extra_info": {"index": index},
        }


def launch(model, folder):
    task.write_parquet(folder / "sums.parquet", list(problems()))
    (folder / "reward.py").write_text(REWARD)
    files = (f"data.train_files={folder}/sums.parquet", f"reward.custom_reward_function.path={folder}/reward.py")
    workers = matrix.under("actor_rollout_ref", f"model.path={model}", "actor.megatron.vanilla_mbridge=True")
    return [*matrix.PLAIN_LAUNCH, *matrix.on_ranks(1), *files, *workers, "data.max_response_length=10"]


def report(run):
    """Print the run's figures, and return whether it has learned."""
    if run.error:
        sys.exit(f"{run.plan.own.name}: {run.error}\n{run.log.read_text(errors='replace')[-3000:]}")
    rewards = [entry["values"].get("critic/score/mean") for entry in run.reported("metrics")]
    rewards, quarter = [reward for reward in rewards if reward is not None], max(run.plan.steps // 4, 1)
    first, last, log = fmean(rewards[:quarter]), fmean(rewards[-quarter:]), run.log.read_text(errors="replace")
    seconds = {name: median(map(float, re.findall(rf"timing_s/{name}:([\d.e-]+)", log)[1:])) for name in PHASES}
    print(f"{'patched' if run.plan.patched else 'stock'}: the reward went from {first:.2f} to {last:.2f}")
    print("  each step:", *(f"{reward:.2f}" for reward in rewards))
    print("  seconds:", ", ".join(f"{name} {time:.2f}" for name, time in seconds.items()))
    print(f"  vLLM's probabilities were within {max(engine.gaps_in(run)):.1e} of the trainer's")
    return last - first >= LEAST_RISE


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--steps", type=int, default=12)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, host.start("verl", Path(scratch, "server"), {}, "vllm") as server:
        (root := Path(scratch, "inputs")).mkdir()
        command = Command("verl", launch(given.model.resolve(), root), {}, root)
        options = {"engine": "vllm", "is_alone": True, "has_bonus": False, "counts_memory": False}
        plan = Plan("verl", command.arguments, scratch, steps=given.steps, **options)
        learned = [report(runs.run(server, command, replace(plan, patched=on), lambda _: None)) for on in (False, True)]
    return int(not all(learned))


if __name__ == "__main__":
    sys.exit(main())
