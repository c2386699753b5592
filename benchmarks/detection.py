"""How often the detectors find planted creeps and stalls, and how often they accuse a healthy run.

    scripts/environments.py verl-0.9.1 python benchmarks/detection.py [RUNS]

Each run is simulated, written as a verl log and read back. Its noise, the noise's autocorrelation and the growth of its
responses are drawn from the ranges below.

A creep adds 10% to the update over 100 steps. A stall adds 10% to 50% of a step, every 3 to 50 steps, and counts only
if its period is found. Seven public verl logs had noise of 0.6% to 1.7%.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from rlpatch.tools.diagnose.readers.any_file import read_steps
from rlpatch.tools.diagnose.verdict import diagnose

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.unit.tools.diagnose.simulated import Simulated, verl_log

NOISE, AUTOCORRELATION, LENGTHS = (0.01, 0.03), (0.0, 0.6), (1.0, 2.5)
FOUND, FALSE_ALARMS = 0.95, 0.01


def draw(kind: str, seed: int, noise: tuple[float, float], memory: tuple[float, float]) -> Simulated:
    random = np.random.default_rng([seed, len(kind)])
    run = Simulated(
        int(random.integers(1 << 30)), 100, *(random.uniform(*bounds) for bounds in (noise, memory, LENGTHS))
    )
    if kind == "creep":
        run.creep = 0.10
    elif kind == "periodic_stall":
        run.period, run.stall = int(random.integers(3, 51)), random.uniform(0.1, 0.5)
        run.steps = max(5 * run.period, 40) + int(random.integers(run.period))
    return run


def rates(kind: str, runs: int, file: Path, noise=NOISE, memory=AUTOCORRELATION) -> Counter:
    outcomes = Counter()
    for seed in range(runs):
        run = draw(kind, seed, noise, memory)
        file.write_text(verl_log(run.metrics()))
        diagnosis = diagnose(read_steps(file))
        right = [
            finding for finding in diagnosis.findings if finding.kind == kind and finding.period == (run.period or None)
        ]
        # A stall that comes with every validation or checkpoint is reported, but is not called a fault.
        outcomes[("found" if right[0].fault else "noted") if right else diagnosis.verdict] += 1 / runs
    print(f"  {kind:15}", ", ".join(f"{name} {share:.1%}" for name, share in outcomes.most_common()))
    return outcomes


def main(runs: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "log")
        print(f"{runs} runs of each kind, with noise {NOISE} and autocorrelation {AUTOCORRELATION}")
        creep, stall, healthy = (rates(kind, runs, file) for kind in ("creep", "periodic_stall", "healthy"))
        for noise, memory in ((0.03, 0.6), (0.05, 0.8)):
            print(f"{runs // 5} of each, all with noise {noise} and autocorrelation {memory}")
            for kind in ("creep", "periodic_stall", "healthy"):
                rates(kind, runs // 5, file, (noise, noise), (memory, memory))
    return int(min(creep["found"], stall["found"]) < FOUND or healthy["faults"] > FALSE_ALARMS)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 1000))
