"""A whole GRPO job under Ray, through the trainer's own entry point, in processes of its own."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from rlpatch.core.errors import RlpatchError
from rlpatch.tools.rehearsal import loopback
from tests.harness import probe
from tests.harness.layout import Layout

METRICS_FILE = "metrics.jsonl"
REPEATS_VARIABLE = "_RLPATCH_EXPORTS_PER_SYNC"
METRIC_NAMES = {
    "verl": {"loss": "actor/pg_loss", "grad_norm": "actor/grad_norm", "reward": "critic/score/mean"},
    "skyrl": {"loss": "policy/policy_loss", "grad_norm": "policy/grad_norm", "reward": "reward/avg_raw_reward"},
}
TRAINING_TIMERS = (
    *(f"timing_s/{name}" for name in ("old_log_prob", "ref", "update_actor")),
    *(f"timing/{name}" for name in ("fwd_logprobs_values_reward", "train_critic_and_policy")),
)


class JobFailedError(RlpatchError):
    pass


@dataclass(frozen=True)
class DemoJob:
    trainer: str  # "verl" or "skyrl"
    folder: Path
    layout: Layout
    steps: int
    launcher: Sequence[str] = ()  # goes before `python`; see `under_rlpatch`
    exports_per_sync: int = 1
    driver: Sequence[str] = ()  # Python's arguments, to start another driver than the rehearsal's own
    width: int = 64  # of the model

    @property
    def log(self) -> Path:
        return self.folder / "job.log"

    def metrics(self) -> list[dict[str, float]]:
        """What the trainer has logged so far, one dict for each step."""
        file = self.folder / METRICS_FILE
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def series(self, figure: str) -> list[float]:
        return [step[METRIC_NAMES[self.trainer][figure]] for step in self.metrics()]

    def training_seconds(self) -> list[float]:
        """Of each step's log-prob passes and update."""
        return [sum(step.get(name, 0) for name in TRAINING_TIMERS) for step in self.metrics()]

    def readings(self) -> list[list[probe.HookCount]]:
        return probe.read(self.folder)

    def run(self, watch: Callable[[subprocess.Popen[bytes]], object] = lambda _: None, timeout_s: float = 1800) -> None:
        """Calls `watch` a few times a second."""
        environment = loopback.environment(self.folder) | {
            probe.FOLDER_VARIABLE: str(self.folder),
            REPEATS_VARIABLE: str(self.exports_per_sync),
            "PYTHONWARNINGS": "ignore",
        }
        sizes = {"steps": self.steps, "width": self.width}
        request = json.dumps({"folder": str(self.folder), "layout": asdict(self.layout), **sizes})
        command = [*self.launcher, sys.executable, *(self.driver or ("-m", "tests.harness", self.trainer, request))]
        deadline = time.monotonic() + timeout_s
        with self.log.open("ab") as log:
            driver = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, cwd=self.folder
            )
        family: set[psutil.Process] = set()
        try:
            while driver.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(psutil.Error):
                    family.update(psutil.Process(driver.pid).children(recursive=True))
                watch(driver)
                time.sleep(0.25)
            if driver.poll() is None:
                raise JobFailedError(f"the {self.trainer} job was stopped after {timeout_s:g} s; see {self.log}")
        finally:
            driver.kill()
            for process in family:  # Ray's processes can outlive a driver that was killed
                with contextlib.suppress(psutil.Error):
                    process.kill()
            driver.wait()
        if driver.returncode != 0:
            raise JobFailedError(f"the {self.trainer} job ended with status {driver.returncode}; see {self.log}")


def under_rlpatch(folder: Path, *options: str) -> list[str]:
    return [sys.executable, "-m", "rlpatch", "run", "--dir", str(folder), *options, "--"]


def keep_metrics(data: dict[str, object]) -> None:
    """Called from the trainer's own console logger, whose text differs between releases."""
    numbers = {key: float(value) for key, value in data.items() if hasattr(value, "__float__")}
    if probe.FOLDER_VARIABLE in os.environ and any(key.endswith("/step") and "timing" in key for key in numbers):
        with Path(os.environ[probe.FOLDER_VARIABLE], METRICS_FILE).open("a") as file:
            print(json.dumps(numbers), file=file)


def keep_metrics_of(logger: Any) -> None:
    log = logger.log

    def keep_then_log(self: object, data: dict[str, object], step: int) -> None:
        keep_metrics(data)
        log(self, data, step)

    logger.log = keep_then_log


def exports_per_sync() -> int:
    return int(os.environ.get(REPEATS_VARIABLE, 1))
