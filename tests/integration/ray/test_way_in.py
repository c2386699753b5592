"""Real Ray. Each script starts its own cluster, so each checks several things."""

import json
import os
import sys

import pytest

from rlpatch.tools.rehearsal.ranks import free_port
from tests.support import ROOT, status

COMMON = """
import json, os, sys, time
import ray, rlpatch

CLUSTER = dict(address="local", num_cpus=8, include_dashboard=False, object_store_memory=100 << 20)

def view():
    from rlpatch.bootstrap import session
    active = session.current()
    flags = active and active.in_job and active.settings.values
    variables = {"user": os.environ.get("USER_HOOK"), "var": os.environ.get("VAR")}
    return {"wait_s": flags and flags["timing.wait_s"], **variables}

def users_hook():
    os.environ["USER_HOOK"] = "ran"

@ray.remote
def task():
    with rlpatch.phase("in_task"):
        return view()

@ray.remote
class Actor:
    def view(self):
        return view()

    def nested(self):
        inner = Actor.options(runtime_env={"env_vars": {"RLPATCH_TIMING_WAIT_S": "1"}}).remote()
        return ray.get(inner.view.remote())

def print_views():
    actor = Actor.remote()
    print("VIEWS", json.dumps(ray.get([task.remote(), actor.view.remote(), actor.nested.remote()])))
"""
PATCHED = {"wait_s": 7.0, "user": "ran", "var": "kept"}


def views(output):
    return json.loads(output.partition("VIEWS ")[2].splitlines()[0])


@pytest.fixture
def shell(shell):
    shell.write("hooks.py", "import os\ndef users_hook():\n    os.environ['USER_HOOK'] = 'ran'")
    shell.environment["PYTHONPATH"] = os.pathsep.join((str(shell.folder), str(ROOT)))
    return shell


@pytest.mark.slow
@pytest.mark.parametrize(
    "hook", ["'hooks.users_hook'", pytest.param("users_hook", marks=pytest.mark.slow)], ids=["dotted", "callable"]
)
def test_tasks_and_nested_actors_get_the_drivers_flags_and_log_level_and_the_users_hook(shell, hook):
    script = f"""
import logging
logging.getLogger("rlpatch").setLevel(logging.WARNING)
rlpatch.apply(timing={{"wait_s": 7}})
config = ray.job_config.JobConfig(metadata={{"mine": "kept"}})
runtime_env = {{"worker_process_setup_hook": {hook}, "env_vars": {{"VAR": "kept"}}}}
ray.init(**CLUSTER, job_config=config, runtime_env=runtime_env)
assert ray._private.worker.global_worker.core_worker.get_job_config().metadata["mine"] == "kept"
rlpatch.apply(timing={{"wait_s": 7}})
print_views()
assert ray.get(ray.remote(lambda: logging.getLogger("rlpatch").level).remote()) == logging.WARNING
ray.shutdown()
"""
    done = shell.python(COMMON + script)
    assert views(done.stdout) == [PATCHED] * 3
    assert "warning: " not in done.stderr
    assert [list(rank["phases"]) for rank in status(shell.folder)["ranks"]] == [["in_task"]]


@pytest.mark.slow
def test_apply_after_ray_init_says_what_to_move(shell):
    script = """
ray.init(**CLUSTER)
assert ray.get(ray.remote(lambda: rlpatch.apply()["timing"].state).remote()) == "disabled"
try:
    ray.get(ray.remote(lambda: rlpatch.apply(strict=True)).remote())
    sys.exit(3)
except rlpatch.TooLateError as error:
    assert "does nothing inside a Ray worker" in str(error)
rlpatch.apply()
"""
    assert "TooLateError: apply() was called after ray.init()" in shell.python(COMMON + script, status=1).stderr


@pytest.mark.slow
def test_naming_the_hook_in_the_runtime_env_needs_no_apply(shell):
    script = """
variables = {"RLPATCH_TIMING_WAIT_S": "7", "RLPATCH_DIR": os.path.abspath("runs")}
ray.init(**CLUSTER, runtime_env={"worker_process_setup_hook": "rlpatch.setup_worker", "env_vars": variables})
assert ray.get(task.remote())["wait_s"] == 7
while not (os.path.isdir("runs") and "in_task" in "".join(open(f"runs/{f}").read() for f in os.listdir("runs"))):
    time.sleep(0.1)
"""
    shell.python(COMMON + script)
    assert [list(rank["phases"]) for rank in status(shell.folder / "runs")["ranks"]] == [["in_task"]]


@pytest.mark.slow
def test_ship_sends_the_same_version_and_a_probing_ray_init_leaves_no_extra_record(shell):
    script = """
rlpatch.apply(ship=True)
ray.init(**CLUSTER)
import gc
gc.callbacks.append(lambda phase, _: time.sleep(0.5 * (phase == "start")))
gc.collect()  # long enough to be recorded
gc.callbacks.pop()
ray.shutdown()
ray.init(**CLUSTER)
print(ray.get(ray.remote(lambda: sys.modules["rlpatch"].__file__).remote()))
assert ray.get(ray.remote(lambda: sys.modules["rlpatch"].__version__).remote()) == rlpatch.__version__
"""
    assert "py_modules_files" in shell.python(COMMON + script).stdout
    assert len(list((shell.folder / "rlpatch-runs").iterdir())) == 1


@pytest.mark.slow
def test_a_class_that_was_made_remote_before_apply_is_patched_in_its_actors(shell):
    shell.write(
        "worker.py",
        """
        import ray

        class Base:
            def work(self):
                return "stock"

        Remote = ray.remote(Base)

        @ray.remote
        class Decorated:
            def work(self):
                return "stock"
        """,
    )
    shell.write(
        "toy.py",
        """
        from rlpatch import seams
        from rlpatch.core import LivePatch, Patch, Site, Upstream
        from rlpatch.core.engine import Engine

        def install():
            patch = Patch("toy", wraps={seams.UPDATE: lambda call: f"patched {call.live.calls}"})
            sites = [Site("worker:Base.work"), Site("worker:Decorated.work")]
            upstream = Upstream("worker", "worker", {seams.UPDATE: sites})
            Engine([LivePatch(patch)], [upstream]).start()
        """,
    )
    script = """
import toy, worker
toy.install()
ray.init(**CLUSTER, runtime_env={"worker_process_setup_hook": "toy.install"})
worker.Base().work()
print(ray.get([actor.remote().work.remote() for actor in (worker.Remote, worker.Decorated)]))
"""
    assert shell.python(COMMON + script).stdout.endswith("['patched 1', 'patched 1']\n")


@pytest.mark.slow
def test_ranks_with_another_mode_or_version_stop_the_job(shell):
    script = """
@ray.remote
class Rank:
    def join(self, rank, store, version=None):
        import rlpatch.bootstrap.agreement, torch.distributed as dist
        if version:
            rlpatch.bootstrap.agreement.__version__ = version
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        dist.barrier()

rlpatch.apply()
ray.init(**CLUSTER)
for name, variables, version in (("mode", {"RLPATCH": "off"}, None), ("version", {}, "0.0.1")):
    ranks = [Rank.remote(), Rank.options(runtime_env={"env_vars": variables}).remote()]
    try:
        store = os.path.abspath(name)
        ray.get([ranks[0].join.remote(0, store), ranks[1].join.remote(1, store, version)], timeout=120)
    except rlpatch.DisagreementError as error:
        print("STOPPED", error.cause)
"""
    by_mode, by_version = (line for line in shell.python(COMMON + script).stdout.splitlines() if "STOPPED" in line)
    assert "timing=False" in by_mode
    assert "timing=True" in by_mode
    assert "has rlpatch 0.0.1, but the driver has" in by_version


@pytest.mark.slow
def test_strict_stops_a_job_whose_workers_never_get_the_hook(shell):
    script = """
import functools
connect, replacement = ray._private.worker.connect, []

@functools.wraps(connect)
def another_tools_connect(*args, job_config, **kwargs):
    for hook in replacement:
        job_config.set_runtime_env({"worker_process_setup_hook": hook})
    return connect(*args, job_config=job_config, **kwargs)

ray._private.worker.connect = another_tools_connect
rlpatch.apply(strict=True, timing=False)
ray.init(**CLUSTER)
print("STARTED")
ray.shutdown()
replacement.append("hooks.users_hook")
ray.init(**CLUSTER)
"""
    done = shell.python(COMMON + script, status=1)
    assert "STARTED" in done.stdout
    assert "forbids running unpatched, and Ray did not run rlpatch.setup_worker in its workers" in done.stderr


def test_strict_stops_a_job_whose_workers_cannot_import_rlpatch(shell):
    shell.write("broken/rlpatch.py", "raise ModuleNotFoundError('No module named rlpatch')")
    script = """
rlpatch.apply(strict=True)
ray.init(**CLUSTER, runtime_env={"env_vars": {"PYTHONPATH": os.path.abspath("broken")}})
"""
    errors = shell.python(COMMON + script, status=1).stderr
    assert "UnsupportedError: `strict` forbids running unpatched, and a Ray worker could not start" in errors


def test_strict_refuses_ray_client_unless_the_hook_is_named(shell):
    script = """
import ray, rlpatch
from ray.client_builder import ClientBuilder

def connect(self):
    print("CONNECTED")

ClientBuilder.connect = connect  # no server is needed to see what comes first
rlpatch.apply(strict=True)
ClientBuilder("127.0.0.1:10001").env({"worker_process_setup_hook": "rlpatch.setup_worker"}).connect()
ClientBuilder("127.0.0.1:10001").connect()
"""
    done = shell.python(script, status=1)
    assert done.stdout == "CONNECTED\n"
    assert "UnsupportedError: apply() cannot reach workers through ray://" in done.stderr


def test_an_unknown_ray_fails_clearly(shell):
    shell.write("ray/__init__.py", "")
    shell.write("ray/_private/worker.py", "def connect(node, config): pass")
    done = shell.python("import rlpatch; rlpatch.apply()", status=1)
    assert "cannot reach Ray's workers: ray._private.worker:connect does not take mode" in done.stderr


@pytest.fixture
def job_server(shell):
    port = free_port()
    source = f"""if True:
        import ray, signal, sys
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        dashboard = dict(dashboard_host="127.0.0.1", dashboard_port={port})
        print(ray.init("local", num_cpus=8, object_store_memory=100 << 20, **dashboard).address_info["gcs_address"])
        signal.pause()"""
    shell.environment["RAY_AUTH_MODE"] = "disabled"
    head = shell.start(sys.executable, "-c", source)
    yield f"http://127.0.0.1:{port}", head.stdout.readline().strip()
    head.terminate()
    head.communicate(timeout=60)


@pytest.mark.slow
def test_ray_job_submit(shell, job_server):
    url, cluster = job_server
    runtime_env = json.dumps({"worker_process_setup_hook": "hooks.users_hook", "env_vars": {"VAR": "kept"}})
    submit = ("ray", "job", "submit", "--address", url, "--runtime-env-json", runtime_env, "--", "python")
    # The address is given, because Ray hands a submitted job any cluster that runs on this machine.
    script = f"ray.init({cluster!r})\nprint_views()"
    applies = shell.write("applies.py", COMMON + "rlpatch.apply(timing={'wait_s': 7})\n" + script)
    unedited = shell.write("unedited.py", COMMON + script)

    assert views(shell.run(*submit, applies).stdout) == [PATCHED] * 3
    from_outside = views(shell.rlpatch("run", "--set", "timing.wait_s=7", "--", *submit, unedited).stdout)
    assert from_outside[:2] == [PATCHED] * 2
