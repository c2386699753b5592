"""Rehearse the trainers of verl-project/verl-recipe on Megatron: their gradients, metrics and shortcuts.

    scripts/environments.py verl-0.6.1 python benchmarks/recipe_trainers.py CHECKOUT [PATTERN]

Their code is not edited. Most ship only a config for FSDP, so a copy of that is given Megatron's defaults.
`verify` is off, so that the other guards must hold alone.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.e2e.jobs import matrix
from tests.e2e.jobs.test_edited_trainers import LAUNCH, shortcuts_taken

ENTRY_POINTS = (
    *("dapo.main_dapo", "dapo.dapo_transfer_queue.main_dapo", "entropy.main_entropy", "flowrl.main_flowrl"),
    *("rep_exp.main_rep_exp", "prime.main_prime", "sppo.main_sppo", "spin.main_spin", "spo.spo_main_ppo"),
    *("gvpo.gvpo_main_ppo", "specRL.histoSpec.main_ppo", "partial_rollout.main_ppo", "reward_queue.main"),
    *("async_flow.grpo_main", "gkd.megatron.main_gkd"),
)


def prepare(checkout: Path, root: Path) -> None:
    shutil.copytree(checkout, root / "recipe", ignore=shutil.ignore_patterns(".git"))
    (root / "verl").symlink_to(importlib.util.find_spec("verl").submodule_search_locations[0])
    for config in root.glob("recipe/**/*.yaml") if matrix.IS_LEGACY else ():
        config.write_text(re.sub(r"- ppo_trainer\b", "- ppo_megatron_trainer", config.read_text()))


def rehearse(root: Path, module: str) -> dict:
    launch = [word for word in LAUNCH[2:] if not word.startswith("--config-name")]
    (root / "train.sh").write_text(f"python3 -m recipe.{module} {' '.join((*launch, *matrix.on_ranks(2)))}\n")
    command = [sys.executable, "-m", "rlpatch", "rehearse", "train.sh", "--json", "--steps=3"]
    done = subprocess.run(command, cwd=root, env=os.environ | {"RLPATCH_VERIFY": "0"}, capture_output=True, text=True)
    return json.loads(done.stdout) if done.stdout else {"verdict": "stock_fails", "error": done.stderr.strip()}


def main(checkout: str, pattern: str = "") -> int:
    are_sound = True
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(checkout), root := Path(folder))
        for module in filter(re.compile(pattern).search, ENTRY_POINTS):
            result = rehearse(root, module)
            if result["error"]:
                print(f"{module}: {result['verdict']}: {' '.join(result['error'].split())[:300]}", flush=True)
            else:
                kept = ", ".join(sorted(shortcuts_taken(result["patches"]))) or "nothing"
                print(f"{module}: {result['verdict']}, gap {result['gap']:.1e}, {result['metrics']}; keeps {kept}")
                print(f"    skip: {result['patches']['skip']['reason']}", flush=True)
            are_sound &= result["verdict"] in ("equal", "stock_fails")
    return int(not are_sound)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
