"""Run a whole GRPO job under Ray, through the trainer's own entry point, in processes of its own."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from rlpatch.core.errors import RlpatchError
from rlpatch.tools.rehearsal import loopback
from tests.harness import probe
from tests.harness.instruments import METRICS_FILE
from tests.harness.layout import Layout

METRIC_NAMES = {
    "verl": {"loss": "actor/pg_loss", "grad_norm": "actor/grad_norm", "reward": "critic/score/mean"},
    "skyrl": {"loss": "policy/policy_loss", "grad_norm": "policy/grad_norm", "reward": "reward/avg_raw_reward"},
}


class JobFailedError(RlpatchError):
    """The job exited with an error, or ran out of time."""


@dataclass(frozen=True)
class DemoJob:
    """A GRPO job on the toy task, which keeps its log, its metrics and the probe's readings in `folder`."""

    trainer: str  # "verl" or "skyrl"
    folder: Path
    layout: Layout
    steps: int
    launcher: Sequence[str] = ()  # goes before `python`; see `under_rlpatch`
    driver: Sequence[str] = ()  # Python's arguments, to start another driver than the harness's own

    @property
    def log(self) -> Path:
        """Return the file that holds the job's output."""
        return self.folder / "job.log"

    def metrics(self) -> list[dict[str, float]]:
        """Return what the trainer has logged so far, as one dict for each step."""
        file = self.folder / METRICS_FILE
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def series(self, figure: str) -> list[float]:
        """Return each step's "loss", "grad_norm" or "reward"."""
        return [step[METRIC_NAMES[self.trainer][figure]] for step in self.metrics()]

    def readings(self) -> list[list[probe.HookCount]]:
        """Return each rank's probe readings, one for each optimizer step."""
        return probe.read(self.folder)

    def run(self, watch: Callable[[subprocess.Popen[bytes]], object] = lambda _: None, timeout_s: float = 1800) -> None:
        """Run the job to its end, calling `watch` with the driver process a few times a second."""
        environment = loopback.environment(self.folder) | {
            probe.FOLDER_VARIABLE: str(self.folder),
            "PYTHONWARNINGS": "ignore",
        }
        request = json.dumps({"folder": str(self.folder), "layout": asdict(self.layout), "steps": self.steps})
        command = [*self.launcher, sys.executable, *(self.driver or ("-m", "tests.harness", self.trainer, request))]
        deadline = time.monotonic() + timeout_s
        with self.log.open("ab") as log:
            driver = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, cwd=self.folder
            )
        descendants: set[psutil.Process] = set()
        try:
            while driver.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(psutil.Error):
                    descendants.update(psutil.Process(driver.pid).children(recursive=True))
                watch(driver)
                time.sleep(0.25)
            if driver.poll() is None:
                raise JobFailedError(f"the {self.trainer} job was stopped after {timeout_s:g} s; see {self.log}")
        finally:
            driver.kill()
            for process in descendants:  # Ray's processes can outlive a driver that was killed
                with contextlib.suppress(psutil.Error):
                    process.kill()
            driver.wait()
        if driver.returncode != 0:
            raise JobFailedError(f"the {self.trainer} job ended with status {driver.returncode}; see {self.log}")


def under_rlpatch(folder: Path, *options: str) -> list[str]:
    """Return the words that put a command under `rlpatch run`, with its record in `folder`."""
    return [sys.executable, "-m", "rlpatch", "run", "--dir", str(folder), *options, "--"]
