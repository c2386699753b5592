"""The release's real workers, as forked ranks. The trainer is imported once, before any fork."""

import contextlib
import functools
import importlib
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

import rlpatch
from rlpatch.core import origins
from rlpatch.tools.rehearsal import platform
from rlpatch.tools.rehearsal.cpu import memory
from rlpatch.tools.rehearsal.ranks import fork_ranks, prepare_to_fork
from rlpatch.tools.rehearsal.task import Task
from tests.harness import probe
from tests.support import TRAINER, status


@dataclass
class RankResult:
    steps: list
    gradients: list  # for each optimizer step, this rank's shard as one vector
    weights: list  # what each weight sync exported
    hooks: list
    patches: dict
    extra: object


@dataclass
class Training:
    ranks: list
    folder: Path

    @property
    def losses(self):
        return [step.loss for step in self.ranks[0].steps]

    @property
    def report(self):
        return status(self.folder)


@pytest.fixture(scope="session")
def workers():
    platform.install()
    return importlib.import_module(f"tests.harness.{TRAINER}.workers")


def keep_gradients():
    """Return a list that gets this rank's gradients, as one vector, before each optimizer step."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook
    from torch.utils._python_dispatch import _disable_current_modes

    def keep(optimizer, *_):
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        local = [gradient.to_local() if hasattr(gradient, "to_local") else gradient for gradient in gradients]
        if local:
            with _disable_current_modes():  # the rehearsed device must not count the test's own copies
                kept.append(torch.cat([gradient.flatten().float() for gradient in local]))

    kept = []
    register_optimizer_step_pre_hook(keep)
    return kept


@pytest.fixture(scope="session")
def train(workers, tmp_path_factory):
    """Return a function that trains forked ranks on made-up batches, and returns a `Training`.

    `flags=None` is the stock trainer: rlpatch is never applied. `before` runs in each rank before that. `after` runs at
    the end, and its result is the rank's `extra`. `device` is the size of a rehearsed device, in bytes.
    """
    from tests.harness.rollouts import make_rollouts

    prepare_to_fork()

    @functools.cache
    def task(experts, vocabulary):
        return Task(tmp_path_factory.mktemp("task")).write(experts, vocabulary=vocabulary)

    def train(
        layout, flags=None, steps=2, experts=0, batches=None, before=None, after=None, vocabulary=320, device=None
    ):
        folder, model = tmp_path_factory.mktemp("training"), task(experts, vocabulary)

        if TRAINER == "verl":
            with contextlib.suppress(Exception):  # then the ranks raise it
                workers.composed(model, layout)

        def rank():
            os.environ[probe.FOLDER_VARIABLE] = str(folder)
            if device:
                os.environ[memory.SIZE_VARIABLE] = str(int(device))
                memory.count_in_this_thread()
            origins.LIBRARIES.add("tests")  # so that the tests' own counters and hooks are trusted; see `own_code`
            if before:
                before()
            if flags is not None:
                rlpatch.apply(**{"dir": folder} | flags)
            gradients, trainer = keep_gradients(), workers.Trainer(model, layout)
            results, weights = [], []
            for rollouts in batches or map(make_rollouts, range(steps)):
                results.append(trainer.step(rollouts))
                weights.append(trainer.sync_weights())
                if device:  # they would fill it
                    weights.clear()
            extra = after and after(trainer, folder)
            return RankResult(results, gradients, weights, [r.hooks for r in probe.readings], rlpatch.status(), extra)

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("_RLPATCH_RUN", "run-0-test")  # as under torchrun, the ranks share a record
            return Training(fork_ranks(layout.ranks, rank, 300 + 3 * len(batches or ())), folder)

    return train
