"""`rlpatch.step()` in a loop of one's own, and Hugging Face's `Trainer`."""

import pytest
import torch

import rlpatch
from rlpatch.tools.rehearsal.task import Task
from tests.harness.loops import in_ranks
from tests.support import events, status, with_model

OFTEN = {"gc": {"every": 2}, "allocator": {"every": 2}}


def test_a_loop_of_ones_own_is_recorded_step_by_step(tmp_path):
    def loop(_):
        weight = torch.ones(3, requires_grad=True)
        for _step in range(4):
            with rlpatch.phase("mine"):
                weight.sum().backward()
            rlpatch.step()
        return {name: (outcome.state, outcome.calls) for name, outcome in rlpatch.status().items()}

    for patches in in_ranks(2, loop, OFTEN):
        assert [patches[name][0] for name in ("gc", "allocator", "timing")] == ["applied"] * 3
        assert patches["gc"][1] == 4
    report = status(tmp_path)
    assert report["steps"] == 4
    assert [(rank["rank"], rank["phases"]["mine"] > 0) for rank in with_model(report)] == [(0, True), (1, True)]


def test_step_without_apply_says_so_once(capsys):
    rlpatch.step()
    rlpatch.step()
    assert capsys.readouterr().err.count("step() does nothing until apply()") == 1


@pytest.fixture(scope="module")
def trainer_loop(tmp_path_factory):
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    task = Task(tmp_path_factory.mktemp("task")).write()
    samples = torch.randint(1, 257, (48, 12), generator=torch.Generator().manual_seed(0))

    class AlsoMarksSteps(TrainerCallback):
        def on_step_end(self, *_, **__):
            rlpatch.step()

    def loop(_, marks=False):
        settings = {"max_steps": 6, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        settings |= {"use_cpu": True, "logging_steps": 1, "disable_tqdm": True, "save_strategy": "no"}
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(task.model),
            TrainingArguments("out", **settings),
            train_dataset=[{"input_ids": sample, "labels": sample} for sample in samples],
            callbacks=[AlsoMarksSteps()] if marks else [],
        )
        trainer.train()
        return [(line["loss"], line["grad_norm"]) for line in trainer.state.log_history[:-1]]

    return loop


def test_the_hugging_face_trainer_needs_no_callback_and_learns_the_same(trainer_loop, tmp_path):
    stock = in_ranks(2, trainer_loop)
    assert in_ranks(2, trainer_loop, OFTEN) == stock
    assert len(stock[0]) == 6
    report = status(tmp_path)
    assert report["steps"] == 6
    assert [min(rank["phases"][name] for name in ("forward", "backward")) > 0 for rank in with_model(report)] == [
        True
    ] * 2
    assert sum(event["label"] == "scheduled" for event in events(tmp_path, "gc")) == 2 * 3
    assert events(tmp_path, "cleanup")


def test_a_step_that_is_marked_twice_counts_once(trainer_loop, tmp_path):
    in_ranks(1, lambda rank: trainer_loop(rank, marks=True), OFTEN)
    assert status(tmp_path)["steps"] == 6
    assert sum(event["label"] == "scheduled" for event in events(tmp_path, "gc")) == 3
