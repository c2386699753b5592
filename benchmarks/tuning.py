"""`rlpatch tune` on whole jobs with real vLLM: one with a cramped cache, one with a low limit, and a well-set one.

    scripts/environments.py verl-0.9.1+vllm python benchmarks/tuning.py
    scripts/environments.py skyrl-0.5.0+vllm python benchmarks/tuning.py

Each job is a rehearsal on one rank: 16 samples of up to 24 tokens from a small random model. The rehearsed cache
follows `gpu_memory_utilization`. For a faulty launch, the winner must change the faulty setting and at least halve the
sequential decode steps, which the engine counts. For the well-set one, nothing may win. An argument picks cases.

A trial has eight steps, since these generate for under a second and so are noisy. Run it on an idle machine.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from tests.e2e.jobs import matrix
from tests.harness import forked_job
from tests.support import RELEASE, TRAINER

CASES = {"cramped cache": "gpu_memory_utilization=0.03", "low limit": "max_num_seqs=2", "well set": None}


def decode_steps(result, overrides):
    return fmean(trial["decode_steps"] for trial in result["trials"] if trial["overrides"] == overrides)


def main():
    missed, pattern = False, re.compile("".join(sys.argv[1:]))
    with tempfile.TemporaryDirectory() as folder, forked_job.commands(TRAINER, Path(folder)) as command_for:
        for name, fault in CASES.items():
            if not pattern.search(name):
                continue
            command = command_for(matrix.with_engine(*filter(None, [fault])))
            tuning = [sys.executable, "-m", "rlpatch", "tune", "--json", "--steps=8", "--", *command]
            result = json.loads(subprocess.run(tuning, stdout=subprocess.PIPE, check=True).stdout)
            before, after = decode_steps(result, []), decode_steps(result, result["best"])
            print(
                f"{RELEASE}, {name}: {len(result['trials'])} trials, {before:.0f} decode steps to {after:.0f}, "
                f"generation x{result['speedup']:.2f}, with {' '.join(result['best']) or 'no change'}",
                flush=True,
            )
            if fault:
                missed |= fault.partition("=")[0] not in " ".join(result["best"]) or after > before / 2
            else:
                missed |= bool(result["best"])
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
