"""What `timing` costs, on a CPU.

    scripts/environments.py verl-0.9.1 python benchmarks/timing_cost.py

A difference of 0.5% between two runs is lost in noise. So the step's cost is counted instead: real
workers take a real step, and the time spent inside rlpatch's wrappers and thread is added up.

The wrappers' share grows with the number of micro-batches, and CUDA events will add to it.
"""

import os
import sys
import tempfile
import threading
import time
import timeit
import warnings
from pathlib import Path
from statistics import median

import rlpatch
from rlpatch.core.hook import Hook
from rlpatch.seams import LoggedStep
from rlpatch.settings import FLAGS
from rlpatch.telemetry import recorder
from rlpatch.telemetry.timeline import Activity
from rlpatch.tools.rehearsal import loopback, platform
from rlpatch.tools.rehearsal.ranks import fork_ranks
from rlpatch.tools.rehearsal.task import Task
from tests.harness.layout import Layout

STEPS = 15
SHORT_STEP_S = FLAGS["timing.short_step_s"].default
SPAN_TARGET, STEP_TARGET = 1 / 3, 0.005


def span_costs(folder: str) -> dict[str, float]:
    from verl.utils.profiler.performance import simple_timer

    rlpatch.apply(dir=folder)
    timeline = recorder.current().timeline
    names = {"simple_timer": simple_timer, "totals": {}, "phase": rlpatch.phase, "timeline": timeline}
    names["forward"] = Activity("forward")
    statements = {
        "verl's simple_timer": "with simple_timer('a', totals): pass",
        "rlpatch.phase": "with phase('a'): pass",
        "a built-in phase": "with timeline.span(forward): pass",
    }
    best = dict.fromkeys(statements, float("inf"))
    with timeline.span(Activity("train_other")):
        for _ in range(30):  # in turn, so that drift hits them alike
            for name, statement in statements.items():
                best[name] = min(best[name], timeit.timeit(statement, globals=names, number=20_000) / 20_000)
    return best


def count_time_in_wrappers() -> list[float]:
    """Time inside a wrapper but outside the function that it wraps. This counting is charged too."""
    spent, surround = [0.0], Hook._surround

    def counted(hook, function, args, kwargs):
        def paused(*args, **kwargs):
            spent[0] += time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                spent[0] -= time.perf_counter()

        spent[0] -= time.perf_counter()
        try:
            return surround(hook, paused, args, kwargs)
        finally:
            spent[0] += time.perf_counter()

    Hook._surround = counted
    return spent


def step_cost(task: Task) -> tuple[float, float, float, float]:
    from tests.harness.rollouts import make_rollouts
    from tests.harness.verl.workers import Trainer

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    in_wrappers = count_time_in_wrappers()
    os.environ["RLPATCH"] = "observe"
    rlpatch.apply(dir=task.folder)
    trainer = Trainer(task, Layout(pp=2))
    (thread,) = (thread for thread in threading.enumerate() if thread.name == "rlpatch-reporter")
    thread_clock = time.pthread_getcpuclockid(thread.ident)

    def totals() -> tuple[float, ...]:
        return time.perf_counter(), in_wrappers[0], time.clock_gettime(thread_clock), rlpatch.status()["timing"].calls

    costs = []
    for step in range(STEPS):
        before = totals()
        trainer.step(make_rollouts(step))
        trainer.sync_weights()
        costs.append([after - earlier for earlier, after in zip(before, totals(), strict=True)])
    return tuple(map(median, zip(*costs, strict=True)))


def driver_cost(folder: str, step_s: float) -> float:
    """What the end of a step costs the driver, with a real collector actor."""
    os.environ.update(loopback.environment(Path(folder)))
    import ray

    rlpatch.apply(dir=folder, timing={"wait_s": 60})
    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    metrics, waits = {f"metric/{number}": 0.1 * number for number in range(100)}, []
    for step in range(2 * STEPS):
        time.sleep(0.3)
        began = time.perf_counter()
        recorder.current().end_step(LoggedStep(step, step_s, 0.0, {"rollout": 0.5}, metrics, print), 60, SHORT_STEP_S)
        waits.append(time.perf_counter() - began)
    ray.shutdown()
    return median(waits[STEPS:])


def main() -> int:
    os.environ["OMP_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore")
    platform.install()
    with tempfile.TemporaryDirectory() as folder:
        (spans,) = fork_ranks(1, lambda: span_costs(folder))
        driver = {s: fork_ranks(1, lambda s=s: driver_cost(folder, s))[0] for s in (1.0, SHORT_STEP_S)}
        task = Task(Path(folder)).write()
        step, wrappers, thread, calls = max(fork_ranks(2, lambda: step_cost(task)), key=lambda costs: costs[1])
    theirs = spans.pop("verl's simple_timer")
    print(f"verl's simple_timer: {theirs * 1e6:.2f} us")
    for name, seconds in spans.items():
        print(f"{name}: {seconds * 1e6:.2f} us, {seconds / theirs:.2f} of it")
    print(f"a step of {step:.2f} s makes {calls:.0f} wrapped calls on the busier rank")
    print(f"wrappers {wrappers * 1e3:.2f} ms, reporting thread {thread * 1e3:.2f} ms")
    shares = {step_s: (wrappers + thread + cost) / step_s for step_s, cost in driver.items()}
    for step_s, share in shares.items():
        print(f"with the driver's {driver[step_s] * 1e3:.2f} ms: {share:.2%} of a step of {step_s:g} s")
    return int(max(spans.values()) / theirs > SPAN_TARGET or max(shares.values()) > STEP_TARGET)


if __name__ == "__main__":
    sys.exit(main())
