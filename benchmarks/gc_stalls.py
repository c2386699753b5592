"""A Hugging Face `Trainer` that makes cyclic garbage, on two CPU ranks with DeepSpeed ZeRO-3, stock beside patched.

    scripts/environments.py verl-0.9.1+deepspeed python benchmarks/gc_stalls.py [STEPS]

Pauses are CPU time of the training thread, so other processes on the core do not count.

The two ranks make 2,000 and 3,000 cycles in each of 400 steps. The run ends before the first deep collection, which
takes as long as a stock pause.
"""

import gc
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import rlpatch
from rlpatch.tools.rehearsal.ranks import fork_ranks
from rlpatch.tools.rehearsal.task import Task

CYCLES_PER_STEP = 2_000  # on the first rank; the second makes half as many again
STALL_S = 0.1
TARGET = 10
ZERO_3 = {"zero_optimization": {"stage": 3}, "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}


class Cycle:
    def __init__(self) -> None:
        self.itself = self


def train(task: Task, steps: int, patched: bool) -> dict:
    import deepspeed
    import torch
    from accelerate import PartialState
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo does without this C++ extension
    PartialState(backend="gloo")  # left to itself, accelerate finds no backend for DeepSpeed on a CPU
    marks = []

    class MakesGarbage(TrainerCallback):
        def on_step_begin(self, *_, **__):
            # Like a batch's metadata, each lot lives for a step, and so reaches the oldest generation.
            self.lot = [Cycle() for _ in range(CYCLES_PER_STEP * (2 + int(os.environ["RANK"])) // 2)]

    if patched:
        rlpatch.apply(dir=task.folder)
    settings = {"max_steps": steps, "per_device_train_batch_size": 1, "logging_steps": 1, "save_strategy": "no"}
    settings["accelerator_config"] = {"use_configured_state": True}
    arguments = TrainingArguments(task.folder / "out", disable_tqdm=True, deepspeed=ZERO_3, **settings)
    rows = torch.randint(1, 257, (64, 16), generator=torch.Generator().manual_seed(0))
    model = AutoModelForCausalLM.from_pretrained(task.model, num_hidden_layers=1, layer_types=["full_attention"])
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[MakesGarbage()])
    gc.collect()  # the first one in a fork also pays for copying the heap
    gc.callbacks.append(lambda *_: marks.append((time.thread_time(), trainer.state.global_step + 1)))
    trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == 3
    pauses = [(stop[0] - start[0], start[1]) for start, stop in zip(marks[::2], marks[1::2], strict=True)]
    losses = [line["loss"] for line in trainer.state.log_history[:-1]]
    return {"pauses": [(seconds, step) for seconds, step in pauses if step > 1], "losses": losses}


def main(steps: int) -> int:
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu", ACCELERATE_USE_DEEPSPEED="true")
    warnings.simplefilter("ignore")
    import deepspeed  # noqa: F401
    from transformers import Trainer  # noqa: F401

    worst, losses = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        task = Task(Path(folder)).write()
        for name in ("stock", "patched"):
            ranks = fork_ranks(2, lambda name=name: train(task, steps, name == "patched"), timeout_s=3600)
            worst[name], losses[name] = max(max(rank["pauses"])[0] for rank in ranks), ranks[0]["losses"]
            stalls = [[step for seconds, step in rank["pauses"] if seconds > STALL_S] for rank in ranks]
            print(f"{name:8} worst pause {worst[name] * 1e3:.0f} ms; steps with a stall, by rank: {stalls}")
    equal = losses["stock"] == losses["patched"]
    print(f"{worst['stock'] / worst['patched']:.0f} times shorter; the losses {'are equal' if equal else 'DIFFER'}")
    return int(worst["stock"] < TARGET * worst["patched"] or not equal)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 400))
