"""Check that `diagnose` reads what the installed trainer's own loggers write."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest

from rlpatch.tools.diagnose.readers.any_file import read_steps
from tests.support import RELEASE, TRAINER
from tests.unit.tools.diagnose.simulated import megatron_log

pytestmark = pytest.mark.usefixtures("workers")


@pytest.mark.skipif(TRAINER != "verl", reason="verl's loggers")
@pytest.mark.parametrize("backend", ["console", "file", "tensorboard"])
def test_verl(tmp_path, monkeypatch, capsys, backend):
    from verl.utils.tracking import Tracking

    if backend not in Tracking.supported_backend:
        pytest.skip(f"{RELEASE} has no {backend} logger")
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", "file")
    monkeypatch.setenv("TENSORBOARD_DIR", "tensorboard")
    logger = Tracking("project", "experiment", [backend])
    for step in (1, 2):
        logger.log({"timing_s/gen": np.float64(2.5), "timing_s/step": 4.0 * step, "perf/total_num_tokens": 640}, step)
    del logger
    (tmp_path / "console").write_text(capsys.readouterr().out)
    steps = read_steps(backend)
    assert (steps.seconds.tolist(), steps.phases["gen"].tolist()) == ([4, 8], [2.5, 2.5])
    assert steps.load.tolist() == [640, 640]


@pytest.mark.skipif(TRAINER != "skyrl", reason="SkyRL's loggers")
@pytest.mark.parametrize("form", ["timers", "console"])
def test_skyrl(monkeypatch, form):
    from loguru import logger
    from skyrl.train.utils.tracking import ConsoleLogger

    utils, now = importlib.import_module("skyrl.train.utils.utils"), [0.0]
    monkeypatch.setattr(utils, "time", SimpleNamespace(time=lambda: now[0]))
    sink = logger.add("log", colorize=True)
    for step in (1, 2):
        timings = {}
        with utils.Timer("step", timings):
            now[0] += 1
            with utils.Timer("train_critic_and_policy", timings), utils.Timer("policy_train", timings):
                now[0] += 3 * step
        if form == "console":
            ConsoleLogger().log({f"timing/{name}": seconds for name, seconds in timings.items()}, step)
    logger.remove(sink)
    steps = read_steps("log")
    assert (steps.format, steps.seconds.tolist()) == (f"skyrl-{form}", [4, 7])
    assert {name: seconds.tolist() for name, seconds in steps.phases.items()} == {"policy_train": [3, 6]}


@pytest.mark.parametrize("option", ["max", "minmax", "all"])
def test_megatron_timers(tmp_path, monkeypatch, option):
    import torch
    from megatron.core.timers import Timers

    timers, names = Timers(2, option), ["forward-compute", "backward-compute"]
    monkeypatch.setattr(timers, "_get_elapsed_time_all_ranks", lambda *_: torch.tensor([[0.25, 0.5], [0.25, 0.75]]))
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    (tmp_path / "log").write_text(megatron_log([1, 1], after=lambda _: timers.get_all_timers_string(names) + "\n"))
    steps = read_steps("log")
    assert [steps.phases[name].tolist() for name in names] == [[0.25, 0.25], [0.75, 0.75]]
    assert option != "all" or steps.ranks.working["backward-compute"].tolist() == [[0.5, 0.75]] * 2
