"""How fast `rlpatch diagnose` gets through a large log, in how much memory, and how its time grows with the steps.

    scripts/environments.py verl-0.9.1 python benchmarks/reading.py [MEGABYTES]

Times are the whole command's CPU time, with its start-up and its detectors.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rlpatch.tools.diagnose.readers.any_file import read_steps
from rlpatch.tools.diagnose.verdict import diagnose

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.unit.tools.diagnose.simulated import Simulated, record_rows, verl_log, write_record

MB_PER_S, MOST_MB, MOST_GROWTH = 50, 300, 13
# As many other metrics as verl 0.4 logs, which makes a line of 1.6 kB.
OTHER_METRICS = {f"critic/figure_{index}/mean": 0.1234567 for index in range(40)}
CHATTER = (
    "\x1b[36m(WorkerDict pid=25866)\x1b[0m INFO 05-20 10:11:12 [block_pool.py:264] Successfully reset prefix cache\n"
)


def verl(chatter_lines: int) -> Iterator[str]:
    rows = [verl_log([OTHER_METRICS | row]).partition(" - ")[2] for row in Simulated(steps=5000).metrics()][1:]
    for number, row in enumerate(itertools.cycle(rows), 1):
        yield f"{CHATTER * chatter_lines}\x1b[36m(TaskRunner pid=7)\x1b[0m step:{number} - {row}"


def megatron() -> Iterator[str]:
    for number in itertools.count(1):
        yield (
            f" [2026-06-30 21:40:55.941706] iteration {number:8}/ 9000000 | consumed samples: {256 * number:12} | "
            f"elapsed time per iteration (ms): {32000 + number * 7919 % 211:.1f} | learning rate: 1.000000E-04 | "
            "global batch size:   256 | lm loss: 3.268351E-02 | loss scale: 1.0 | grad norm: 0.202 | num zeros: 0 | "
            f"number of skipped iterations:   0 | number of nan iterations:   0 |\n{CHATTER * 10}"
        )


def measure(name: str, pieces: Iterator[str], file: Path, megabytes: int) -> bool:
    with file.open("w") as log:
        size = 0
        while size < megabytes * 1e6:
            size += log.write(next(pieces))
    command = subprocess.Popen([sys.executable, "-m", "rlpatch", "diagnose", "--json", file], stdout=subprocess.PIPE)
    steps = json.load(command.stdout)["timed_steps"]
    usage = os.wait4(command.pid, 0)[2]
    speed, memory = size / 1e6 / (usage.ru_utime + usage.ru_stime), usage.ru_maxrss * 1024 / 1e6
    print(f"{name:36} {size / 1e6:.0f} MB, {steps:7,} steps: {speed:.0f} MB/s, in {memory:.0f} MB", flush=True)
    return speed >= MB_PER_S and memory < MOST_MB


def growth(name: str, write, file: Path, steps: int) -> bool:
    seconds = []
    for count in (steps, 10 * steps):
        write(count)
        began = time.process_time()
        diagnose(read_steps(file))
        seconds.append(time.process_time() - began)
    print(f"{name:36} {steps:,} steps {seconds[0]:.2f} s, ten times as many x{seconds[1] / seconds[0]:.1f}")
    return seconds[1] / seconds[0] < MOST_GROWTH


def main(megabytes: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "log")
        met = [
            measure("verl, half of it other output", verl(15), file, megabytes),
            measure("verl, nothing but steps", verl(0), file, megabytes),
            measure("Megatron-LM, ten other lines a step", megatron(), file, megabytes),
            growth("verl log", lambda n: file.write_text(verl_log(Simulated(steps=n).metrics())), file, 10_000),
            growth("record of 8 ranks", lambda n: write_record(file, record_rows(n, ranks=8)), file, 500),
        ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 1000))
