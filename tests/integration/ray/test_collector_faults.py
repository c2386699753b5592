"""verl's own logger ends each step here, so the driver's whole path to the collector is the real one."""

import re
import secrets
import signal
import sys

import psutil
import pytest

from tests.support import status
from tests.unit.tools.diagnose.simulated import GIB, record

SCRIPT = """
import os, resource, sys, time
import ray, rlpatch

@ray.remote
class Driver:
    def steps(self, first, last):
        from verl.utils.tracking import Tracking
        logger = Tracking("project", "experiment", ["console"])
        for step in range(first, last):
            with rlpatch.phase("reward"):
                time.sleep(0.1)
            logger.log({"timing_s/step": 0.1, "timing_s/gen": 0.05}, step)
        return last

def fill_disk(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))

rlpatch.apply(timing={"wait_s": 60, "short_step_s": 0})
ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=100 << 20)
driver = Driver.remote()
ray.get(driver.steps.remote(1, 4))
collector = ray.get_actor(f"rlpatch-collector-{ray.get_runtime_context().get_job_id()}")
if sys.argv[1] == "kill":
    os.kill(ray.get(collector.__ray_call__.remote(lambda _: os.getpid())), 9)
elif sys.argv[1] == "fill":
    ray.get(collector.__ray_call__.remote(fill_disk))
print("FINISHED", ray.get(driver.steps.remote(4, int(sys.argv[2]))))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "warning"), [("kill", "the collector is gone"), ("fill", "cannot write")])
def test_training_goes_on_with_one_warning(shell, fault, warning):
    done = shell.run(sys.executable, shell.write("train.py", SCRIPT), fault, 30)
    assert "FINISHED 30" in done.stdout
    (message,) = re.findall("rlpatch: warning: (.*)", done.stdout + done.stderr)
    assert message.startswith(warning)
    assert status(shell.folder)["steps"] == 3


@pytest.mark.slow
def test_sigkill_leaves_every_step_that_was_logged(shell):
    job = shell.start(sys.executable, shell.write("train.py", SCRIPT), "none", 10_000)
    logged = next(line for line in job.stdout if "step:12 " in line)
    for process in (*psutil.Process(job.pid).children(recursive=True), job):
        process.send_signal(signal.SIGKILL)
    job.wait()

    assert "rlpatch/reward_s/max" in logged
    report = status(shell.folder)
    assert report["steps"] == report["last_step"] >= 12


def test_a_job_ends_with_the_budgets_that_autotune_chose(shell):
    script = """
        import time
        import ray, rlpatch
        from rlpatch.telemetry.collector import Delivery

        def rank(name, number, overrides):
            patches = {"autotune": {"state": "applied", "overrides": overrides}}
            return {"kind": "process", "process": name, "rank": number, "position": {"dp": number}, "patches": patches}

        rlpatch.apply()
        ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
        collector = ray.get_actor(f"rlpatch-collector-{ray.get_runtime_context().get_job_id()}")
        rows = [rank("actor", 0, "actor=900"), rank("late", 1, "actor=900")]
        rows += [rank("actor", 0, "actor=512"), rank("ref", 0, "ref=64")]
        ray.get(collector.receive.remote(Delivery("here", time.time(), rows)))
    """
    assert shell.python(script).stderr.count("rlpatch: autotune: to keep its budgets, add actor=512 ref=64\n") == 1


WATCHED = """
    import json, os, re, socket, time, urllib.request
    import ray, rlpatch
    from rlpatch.telemetry.collector import Delivery

    def diagnose_without_pauses(_):
        from rlpatch.tools.diagnose import live
        live.IDLE_TIMES = 0

    def wait_for_diagnosis(_):
        import threading
        [thread.join() for thread in threading.enumerate() if thread.name == "rlpatch-diagnose"]

    rlpatch.apply()
    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    collector = ray.get_actor(f"rlpatch-collector-{ray.get_runtime_context().get_job_id()}")
    collector.__ray_call__.remote(diagnose_without_pauses)
    for line in open("rows").readlines()[1:]:
        collector.receive.remote(Delivery(socket.gethostname(), time.time(), [json.loads(line)]))
        last = collector.__ray_call__.remote(wait_for_diagnosis)
    ray.get(last)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.addheaders = [("Authorization", f"Bearer {os.environ['RAY_AUTH_TOKEN']}")]
    for _ in range(200):
        time.sleep(0.5)
        page = direct.open(f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}/metrics").read().decode()
        if re.search(r"rlpatch_step{.*} 45", page):
            break
    print(page)
"""


def test_the_actor_warns_the_driver_and_its_gauges_reach_prometheus(shell):
    shell.write("rows", record(45, ranks=2, change=lambda _, rank: rank == 1 and {"tokens": 8192}))
    done = shell.python(
        WATCHED, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(), RAY_metrics_report_interval_ms="1000"
    )
    assert (done.stdout + done.stderr).count("rlpatch: warning: straggler: Rank 1") == 1

    def gauge(name, *tags):
        lines = re.findall(rf"^ray_rlpatch_{name}{{(.*)}} (\S+)$", done.stdout, re.MULTILINE)
        (value,) = (float(value) for labels, value in lines if all(tag in labels for tag in (*tags, 'run="run-')))
        return value

    assert (gauge("step"), gauge("rank_tokens", 'rank="1"', 'role="actor"')) == (45, 8192)
    assert gauge("rank_memory_bytes", 'rank="0"', 'kind="host"') == 8 * GIB
    assert gauge("rank_wait_seconds", 'rank="0"') == pytest.approx(10, abs=1)
    assert gauge("phase_seconds", 'phase="backward"', 'stat="max"') == pytest.approx(11, abs=1)
