"""The time and memory of `rlpatch rehearse`, which must stay under 3 minutes and 12 GB for a dense launch.

Usage: rehearse.py [MODEL_FOLDER]

The launch is verl's, on two DP ranks, from an entry point that calls `rlpatch.apply()`. With a folder, such as a
download of HuggingFaceTB/SmolLM2-135M-Instruct, that model is trained as it is.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ENTRY_POINT = """
import rlpatch
from verl.trainer.main_ppo import main

if __name__ == "__main__":
    rlpatch.apply()
    main()
"""
WORKERS = (
    *("rollout.name=vllm", "rollout.n=4", "rollout.log_prob_micro_batch_size_per_gpu=4", "actor.use_dynamic_bsz=True"),
    *("actor.ppo_mini_batch_size=64", "actor.ppo_max_token_len_per_gpu=4096", "actor.megatron.vanilla_mbridge=True"),
)
DRIVER = "model_engine=megatron algorithm.adv_estimator=grpo data.train_batch_size=64 trainer.n_gpus_per_node=2"


def memory_of(process):
    """Pages that forks share are counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


def main(model):
    with tempfile.TemporaryDirectory() as folder:
        settings = " ".join(f"actor_rollout_ref.{setting}" for setting in (*WORKERS, f"model.path={model}"))
        Path(folder, "main.py").write_text(ENTRY_POINT)
        Path(folder, "train.sh").write_text(f"python3 main.py {DRIVER} {settings}\n")
        began, peak = time.monotonic(), 0
        command = [sys.executable, "-m", "rlpatch", "rehearse", "train.sh"]
        process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            peak = max(peak, memory_of(process))
            time.sleep(2)
        seconds = time.monotonic() - began
        result = json.loads(next(Path(folder).glob("rlpatch-runs/*/result.json")).read_text())
    is_real = "actor_rollout_ref.model.path" not in result["changed"]
    print(f"{result['verdict']}, gap {result['gap']}, {seconds:.0f} s, {peak / 1e9:.1f} GB; own model: {is_real}")
    print(*filter(None, (result["error"], *result["left_out"])), sep="\n")
    return result["verdict"] == "equal" and seconds < 180 and peak < 12e9


if __name__ == "__main__":
    raise SystemExit(not main(Path(sys.argv[1]).resolve() if sys.argv[1:] else "Qwen/Qwen3-8B"))
