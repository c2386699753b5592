"""Import the trainer once, then fork every Python process of a rehearsal from that, Ray's own included.

A job has a dozen processes or more, and each would spend many seconds and a gigabyte on the same imports.
Usage: python -m rlpatch.tools.rehearsal.launch.server TRAINER ENGINE SOCKET
"""

import atexit
import contextlib
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import traceback
from typing import NoReturn

from rlpatch.core.imports import after_import
from rlpatch.tools.rehearsal import engines, platform, ranks
from rlpatch.tools.rehearsal.cpu import flops
from rlpatch.tools.rehearsal.launch import gradients, guard, shortcuts

FIRST_JOB = "01000000"  # each run has a cluster of its own
IDS_FOR_A_FORK = 200
LATER_IMPORTS = (
    *("ray", "ray.dashboard.agent", "ray._private.runtime_env.agent.runtime_env_agent", "ray.dashboard.optional_deps"),
    *(f"ray.dashboard.modules.{name}.{name}_agent" for name in ("reporter", "job", "log", "event", "aggregator")),
    *("torch", "torch._dynamo", "torch.nested._internal.ops", "scipy.sparse.csgraph", "scipy.stats", "pydantic.v1"),
    *("datasets", "transformers.modeling_utils", "transformers.processing_utils", "megatron.core"),
    *(
        "megatron.bridge.training.utils.train_utils",
        "rlpatch.tools.rehearsal.launch.driver",
        "rlpatch.tools.check.running",
    ),
)


def main(trainer: str, engine: str, path: str) -> None:
    """Import the trainer on the CPU platform, then serve requests on the Unix socket at `path`."""
    # Ray 2.57 reads a worker's job, and the process that it must not outlive, only as it is imported.
    os.environ.update(RAY_JOB_ID=FIRST_JOB, RAY_RAYLET_PID=str(os.getpid()))
    ranks.share_cores()
    of_engine = engines.REAL[engine].LATER_IMPORTS if engine in engines.REAL else ()
    platform.install(engine)
    hooks = importlib.import_module(f"rlpatch.tools.rehearsal.{trainer}.hooks")
    for module, adapt in (*gradients.ADAPTERS.items(), *flops.ADAPTERS.items(), *hooks.ADAPTERS.items()):
        after_import(module, adapt)
    for module in (*LATER_IMPORTS, *hooks.LATER_IMPORTS, *of_engine):
        with contextlib.suppress(Exception):  # if the job needs it, the job will say what is wrong
            importlib.import_module(module)
    shortcuts.install()
    sys.dont_write_bytecode = True
    ranks.prepare_to_fork()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{path}.new")
        listener.listen(64)
        os.rename(f"{path}.new", path)
        _serve(listener)


def _serve(listener: socket.socket) -> None:
    """Fork a child for each client until standard input ends. A child dies with its client, which gets its status."""
    clients: dict[int, socket.socket] = {}
    while True:
        watch = select.poll()
        for stream in (sys.stdin, listener, *clients.values()):
            watch.register(stream, select.POLLIN if stream is listener else select.POLLHUP)
        ready = dict(watch.poll(50))
        for child, client in list(clients.items()):
            is_unwanted = client.fileno() in ready or sys.stdin.fileno() in ready
            if is_unwanted:
                os.kill(child, signal.SIGKILL)
            ended, status = os.waitpid(child, 0 if is_unwanted else os.WNOHANG)
            if ended:
                with clients.pop(child), contextlib.suppress(OSError):
                    client.sendall(b"%d" % (os.waitstatus_to_exitcode(status) % 256))
        if sys.stdin.fileno() in ready:
            return
        if listener.fileno() in ready:
            client = listener.accept()[0]
            if (child := os.fork()) == 0:
                for other in (listener, *clients.values()):
                    other.close()
                _run_for_client(client)
            clients[child] = client
            # Forks inherit Ray's generator, and two workers that start with the same random id crash.
            for _ in range(IDS_FOR_A_FORK):
                sys.modules["ray"].ObjectRef.from_random()


def _run_for_client(client: socket.socket) -> NoReturn:
    """In a fork, take on the client's streams, variables and folder, run its command, and exit."""
    status = 1
    try:
        with client, client.makefile("rb") as request:
            for stream, descriptor in enumerate(socket.recv_fds(client, 1, 3)[1]):
                os.dup2(descriptor, stream)
                os.close(descriptor)
            arguments, variables, folder = json.loads(request.readline())
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(variables)
        tempfile.tempdir = None
        arguments = _bypass_ray_launcher(arguments)
        sys.modules["ray"]._config.initialize("")  # Ray read its variables as it was imported
        run_python(arguments)
        status = 0
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else int(end.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        # What Python does at exit, short of freeing every object.
        with contextlib.suppress(BaseException):
            vars(threading)["_shutdown"]()
            atexit._run_exitfuncs()
            sys.stdout.flush()
        os._exit(status)


def _bypass_ray_launcher(arguments: list[str]) -> list[str]:
    """Do the work of Ray's `setup_worker.py`, which would start a new Python, and return the worker's arguments."""
    arguments = arguments[next(index for index, word in enumerate(arguments) if word not in ("-u", "-s", "-S")) :]
    if not arguments[0].endswith("setup_worker.py"):
        return arguments
    launcher_options = ("--serialized-runtime-env-context=", "--language=")
    for word in arguments:
        if word.startswith(launcher_options[0]):
            variables = json.loads(word.removeprefix(launcher_options[0])).get("env_vars") or {}
            os.environ.update({name: os.path.expandvars(value) for name, value in variables.items()})
    return [word for word in arguments[1:] if not word.startswith(launcher_options)]


def run_python(arguments: list[str]) -> None:
    """Run a script or `-m MODULE` in this process as Python would, under the guard."""
    guard.install()
    sys.path[:0] = [
        entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", *sys.path)
    ]
    importlib.invalidate_caches()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
