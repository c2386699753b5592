"""One collector actor under many ranks at one step a second, and their report in a browser.

    scripts/environments.py verl-0.9.1 python benchmarks/collector.py [RANKS] [STEPS]

Ray, the actor, its gauges and its detectors are real. The ranks are simulated in one process: each has the queue, the
thread and the link of a real rank, and sends three calls and two events a step. One of them is slow.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

from rlpatch.cli import main as command
from rlpatch.diagnose.live import Watcher
from rlpatch.diagnose.readers.any_file import read_steps
from rlpatch.diagnose.verdict import diagnose
from rlpatch.rehearsal import loopback
from rlpatch.telemetry.links import RayLink
from rlpatch.telemetry.reporter import Reporter
from rlpatch.telemetry.rows import Destination

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.diagnose.browser import opened
from tests.diagnose.simulated import GIB, process_row, rank_rows

SLOW_RANK = 7
MEMORY = {"host": 8 * GIB, "device_allocated": 20 * GIB, "device_peak": 60 * GIB, "device_reserved": 64 * GIB}
PASS = {"kind": "event", "name": "pass", "label": "train", "figures": {"peak": 60 * GIB, "largest": 0, "tokens": 4096}}


def run_job(destination: Destination, ranks: int, steps: int) -> tuple[int, int]:
    """Returns how many rows were sent, and how many of those were dropped."""
    import ray

    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    link = RayLink(destination, Watcher)
    link.open()
    actor = psutil.Process(ray.get(link._actor.__ray_call__.remote(lambda _: os.getpid())))
    driver, *reporters = everyone = [Reporter(link, lambda *_: [], speaks=False) for _ in range(ranks + 1)]
    driver.send({"kind": "process", "process": "driver", "role": "driver"})
    for rank, reporter in enumerate(reporters):
        reporter.send(process_row(rank, ranks))
    time.sleep(3)
    sent, start, cpu = ranks + 1, time.time(), sum(actor.cpu_times()[:2])
    for step in range(steps):
        began = start + step
        calls = [
            list(
                rank_rows(
                    f"r{rank}", began, 0.8 if rank == SLOW_RANK else 0.6 + rank * step % 7 / 500, 0.8, memory=MEMORY
                )
            )
            for rank in range(ranks)
        ]
        for call, due in enumerate((0.2, 0.6, 0.8)):
            time.sleep(max(began + due - time.time(), 0))
            for reporter, rows in zip(reporters, calls, strict=True):
                event = [PASS | {key: rows[call][key] for key in ("process", "began", "ended")}] * (call < 2)
                reporter.send(rows[call], *event)
                sent += 1 + len(event)
        time.sleep(max(began + 1 - time.time(), 0))
        driver.send(
            {"kind": "step", "process": "driver", "step": step + 1, "began": began, "ended": began + 1, "seconds": 1}
        )
    sending = time.time() - start
    while destination.path.read_bytes().count(b"\n") <= sent + steps and time.time() < start + sending + 60:
        time.sleep(0.5)
    cpu = sum(actor.cpu_times()[:2]) - cpu
    print(f"{ranks:,} ranks sent {steps} steps in {sending:.1f} s; the record was whole at {time.time() - start:.1f} s")
    print(f"The collector used {cpu / steps:.2f} s of CPU a step, and {actor.memory_info().rss / 1e6:.0f} MB")
    link.close()
    ray.shutdown()
    return sent + steps, sum(reporter.dropped for reporter in everyone)


def main(ranks: int = 1024, steps: int = 60) -> int:
    with tempfile.TemporaryDirectory() as folder:
        home, environment = dict(os.environ), loopback.environment(Path(folder))
        os.environ.clear()
        os.environ.update(environment)
        destination = Destination(folder, "run-1-benchmark", {})
        sent, dropped = run_job(destination, ranks, steps)
        os.environ.update(home)
        written = destination.path.read_bytes().count(b"\n") - 1
        print(f"{sent:,} rows sent, {written:,} written, {dropped} dropped")
        found = [(each.kind, each.rank) for each in diagnose(read_steps(destination.path)).findings]
        print(f"Findings: {json.dumps(found)}")
        page, began = Path(folder, "report.html"), time.process_time()
        command(["report", str(destination.path), "-o", str(page)])
        print(f"The report took {time.process_time() - began:.1f} s of CPU, and has {page.stat().st_size / 1e6:.1f} MB")
        began = time.perf_counter()
        with opened(page) as browser:
            rows = browser.evaluate("[...document.querySelectorAll('.plot')].find(p => p.data[0].z).data[0].z.length")
            print(f"Chromium drew it in {time.perf_counter() - began:.1f} s, with {rows:,} ranks in the heat map")
    return int(written != sent or dropped > 0 or rows != ranks or found != [("straggler", SLOW_RANK)])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
