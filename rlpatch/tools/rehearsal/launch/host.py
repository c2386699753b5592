"""Start the fork server (see `server`), and give the command that owns it a handle on it."""

import contextlib
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from rlpatch.core.errors import RlpatchError
from rlpatch.tools.rehearsal import engines, loopback
from rlpatch.tools.rehearsal.cpu import transformer_engine
from rlpatch.tools.rehearsal.launch.plan import QUICK_ENGINE

# Where libraries would otherwise write, whatever the home folder is.
CACHES = (
    "HF_",
    "XDG_",
    "TORCH_HOME",
    "TRITON_",
    "TORCHINDUCTOR_",
    "TRANSFORMERS_CACHE",
    "WANDB_",
    "MLFLOW_",
    "VLLM_",
    "SGLANG_",
)


@dataclass(frozen=True)
class Host:
    """A running fork server."""

    folder: Path
    python: str  # runs its arguments as Python would, in a fork
    server: psutil.Process

    @contextlib.contextmanager
    def ending_its_forks(self) -> Iterator[Callable[[], None]]:
        """Kill the server's descendants when the block ends, and yield a function that takes note of them.

        Call that function now and then: Ray's processes outlive their parent, and then cannot be found.
        """
        descendants: set[psutil.Process] = set()

        def note() -> None:
            with contextlib.suppress(psutil.Error):
                descendants.update(self.server.children(recursive=True))

        try:
            yield note
        finally:
            note()
            for process in descendants:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def environment(folder: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a run in `folder`: this shell's variables, and the launch's `variables`.

    Those that would lead out of the folder or off the machine are left out.
    """
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    given = {name: value for name, value in {**os.environ, **variables}.items() if not name.startswith(CACHES)}
    paths = [*variables.get("PYTHONPATH", "").split(os.pathsep), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return loopback.environment(folder, given) | {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(os.path.abspath(path) for path in paths if path)),
        **dict.fromkeys(("TMPDIR", "RAY_TMPDIR"), str(folder / "tmp")),
        **dict.fromkeys(("HYDRA_FULL_ERROR", "SKYRL_DUMP_INFRA_LOG_TO_STDOUT", "HF_HUB_DISABLE_PROGRESS_BARS"), "1"),
        "RAY_enable_pipe_based_agent_to_parent_health_check": "1",  # an agent's parent is the server, not the raylet
        "RAY_worker_niceness": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "TOKENIZERS_PARALLELISM": "false",
        "TORCHDYNAMO_DISABLE": "1",
        "PYTHONWARNINGS": "ignore",
        **{name: value for engine in engines.REAL.values() for name, value in engine.VARIABLES.items()},
    }


@contextlib.contextmanager
def short_name(folder: Path) -> Iterator[str]:
    """Yield a short path for the folder, under /proc, which is valid until the block ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/{os.getpid()}/fd/{descriptor}"
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def start(trainer: str, folder: Path, variables: Mapping[str, str], engine: str = QUICK_ENGINE) -> Iterator[Host]:
    """Start a fork server that has the trainer imported, yield it once it listens, and kill it when the block ends."""
    transformer_engine.provide()
    folder.mkdir(mode=0o700, parents=True)  # whoever can reach the socket can run code
    with short_name(folder) as name, (folder / "server.log").open("wb") as log:
        command = [sys.executable, "-m", "rlpatch.tools.rehearsal.launch.server", trainer, engine, f"{name}/socket"]
        pipes = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        client = shlex.join([sys.executable, "-I", "-S", str(Path(__file__).with_name("client.py")), command[-1]])
        (folder / "python").write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        (folder / "python").chmod(0o700)
        server = subprocess.Popen(command, env=environment(folder, variables), cwd=folder, **pipes)  # type: ignore[call-overload]
        try:
            while not (folder / "socket").exists():
                if server.poll() is not None:
                    raise RlpatchError(f"{trainer} cannot be imported for a rehearsal; see {log.name}")
                time.sleep(0.1)
            yield Host(folder, f"{name}/python", psutil.Process(server.pid))
        finally:
            server.kill()
            server.communicate()
