"""One collector actor under many ranks at one step a second, and their report in a browser.

    scripts/environments.py verl-0.9.1 python benchmarks/collector.py [RANKS] [STEPS]

Ray, the actor, its gauges and its detectors are real. The ranks are simulated in one process: each has the queue and
the link of a real rank, and reports three calls and two events a step. One of them is slow.
"""

import json
import os
import socket
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import psutil

from rlpatch.telemetry.collector import Delivery
from rlpatch.telemetry.links import RayLink
from rlpatch.telemetry.reporter import MOST_QUEUED
from rlpatch.telemetry.rows import Destination
from rlpatch.tools.cli import main as command
from rlpatch.tools.diagnose.live import Watcher
from rlpatch.tools.diagnose.readers.any_file import read_steps
from rlpatch.tools.diagnose.verdict import diagnose
from rlpatch.tools.rehearsal import loopback

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.unit.tools.diagnose.browser import opened
from tests.unit.tools.diagnose.simulated import GIB, process_row, rank_rows

SLOW_RANK, MOST_BEHIND_S = 7, 5
HOST = socket.gethostname()
MEMORY = {"host": 8 * GIB, "device_allocated": 20 * GIB, "device_peak": 60 * GIB, "device_reserved": 64 * GIB}
PASS = {"kind": "event", "name": "pass", "label": "train", "figures": {"peak": 60 * GIB, "largest": 0, "tokens": 4096}}


class Rank:
    """Sends as a rank's reporter does: one message at a time, with all that has queued up. A thread for each rank
    would measure this process's GIL instead of the collector."""

    def __init__(self, link: RayLink) -> None:
        self.link, self.queue, self.reply, self.rows = link, deque(maxlen=MOST_QUEUED), None, 0

    def report(self, *rows: dict) -> None:
        self.queue.extend(rows)
        self.rows += len(rows)

    def is_done(self) -> bool:
        if self.reply and not self.reply.done():
            return False
        rows, self.reply = [self.queue.popleft() for _ in range(len(self.queue))], None
        if rows:
            self.reply = self.link.send(Delivery(HOST, time.time(), rows))
        return not rows


def send_until(moment: float, ranks: list[Rank]) -> None:
    while not all([rank.is_done() for rank in ranks]) and time.time() < moment:  # noqa: C419 (each must be asked)
        time.sleep(0.05)


def run_job(destination: Destination, count: int, steps: int) -> tuple[int, bool]:
    """Returns how many rows were reported, and whether the collector kept up."""
    import ray

    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    link = RayLink(destination, Watcher)
    link.open()
    actor = psutil.Process(ray.get(link._actor.__ray_call__.remote(lambda _: os.getpid())))
    *ranks, driver = everyone = [Rank(link) for _ in range(count + 1)]
    driver.report({"kind": "process", "process": "driver", "role": "driver"})
    for number, rank in enumerate(ranks):
        rank.report(process_row(number, count))
    send_until(time.time() + 60, everyone)
    start, cpu, own = time.time(), sum(actor.cpu_times()[:2]), time.process_time()
    for step in range(steps):
        began = start + step
        work = (0.8 if number == SLOW_RANK else 0.6 + number * step % 7 / 500 for number in range(count))
        calls = [rank_rows(f"r{number}", began, seconds, 0.8, memory=MEMORY) for number, seconds in enumerate(work)]
        for call, due in enumerate((0.2, 0.6, 0.8, 1.0)):
            if time.time() < began + due or call == 0:
                send_until(began + due, everyone)
            time.sleep(max(began + due - time.time(), 0))
            for rank, rows in zip(ranks, calls, strict=True) if call < 3 else ():
                row = next(rows)
                rank.report(row, *[PASS | {key: row[key] for key in ("process", "began", "ended")}] * (call < 2))
        span = {"began": began, "ended": began + 1, "seconds": 1}
        driver.report({"kind": "step", "process": "driver", "step": step + 1, **span})
    send_until(time.time() + 120, everyone)
    behind, cpu = time.time() - start - steps, sum(actor.cpu_times()[:2]) - cpu
    print(f"{count:,} ranks, {steps} steps: the record was whole {behind:.1f} s after the last")
    print(f"The collector used {cpu / steps:.2f} s of CPU a step, and {actor.memory_info().rss / 1e6:.0f} MB")
    print(f"Simulating the ranks used {(time.process_time() - own) / steps:.2f} s of CPU a step")
    link.close()
    ray.shutdown()
    return sum(rank.rows for rank in everyone), behind < MOST_BEHIND_S


def main(ranks: int = 1024, steps: int = 60) -> int:
    with tempfile.TemporaryDirectory() as folder:
        home, environment = dict(os.environ), loopback.environment(Path(folder))
        os.environ.clear()
        os.environ.update(environment)
        destination = Destination(folder, "run-1-benchmark", {})
        sent, kept_up = run_job(destination, ranks, steps)
        os.environ.update(home)
        written = destination.path.read_bytes().count(b"\n") - 1
        print(f"{sent:,} rows reported, {written:,} written")
        found = [(finding.kind, finding.rank) for finding in diagnose(read_steps(destination.path)).findings]
        print(f"Findings: {json.dumps(found)}")
        page, began = Path(folder, "report.html"), time.process_time()
        command(["report", str(destination.path), "-o", str(page)])
        print(f"The report took {time.process_time() - began:.1f} s of CPU, and has {page.stat().st_size / 1e6:.1f} MB")
        began = time.perf_counter()
        with opened(page) as browser:
            rows = browser.evaluate("[...document.querySelectorAll('.plot')].find(p => p.data[0].z).data[0].z.length")
            print(f"Chromium drew it in {time.perf_counter() - began:.1f} s, with {rows:,} ranks in the heat map")
    return int(written != sent or not kept_up or rows != ranks or found != [("straggler", SLOW_RANK)])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
