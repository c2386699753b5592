"""Several jobs of two real DP ranks each, with a core for each rank. They take turns, so a drift slows all alike."""

import argparse
import importlib
import itertools
import multiprocessing
import os
import re
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from statistics import median
from typing import Any

import rlpatch
from rlpatch.bootstrap.session import RUN_VARIABLE
from rlpatch.core import origins
from rlpatch.core.source import find_release
from rlpatch.patches import PATCHES
from rlpatch.planning import cost, steps
from rlpatch.telemetry.record import find_record, read_record
from rlpatch.telemetry.savings import Ledger
from rlpatch.tools.rehearsal import platform
from rlpatch.tools.rehearsal.cpu import flops, memory
from rlpatch.tools.rehearsal.ranks import fork_ranks, prepare_to_fork
from rlpatch.tools.rehearsal.task import GROUP_SIZE, Task
from rlpatch.trainers import SKYRL, VERL
from rlpatch.trainers.verl import presplit
from tests.harness.layout import Layout

RELEASE = find_release(SKYRL) or find_release(VERL)
TRAINER = RELEASE.upstream.distribution
UNEVEN = 1.3
Flags = dict[str, Any] | None  # None is stock: rlpatch is never applied


@dataclass(frozen=True)
class Measured:
    """Of the steps after warm-up."""

    seconds: list[float]  # of the log-prob passes and the update
    update_s: list[float]
    counts: Counter[str]  # over both ranks: see `_count`
    peak_mib: float
    estimated_s: dict[str, float]  # what rlpatch says that it saved


def faster(stock: Measured, patched: Measured) -> float:
    return median(before / after for before, after in zip(stock.seconds, patched.seconds, strict=True))


def only(*names: str) -> dict[str, bool]:
    return {patch.name: patch.name in (*names, "timing") for patch in PATCHES}


def setting(verl: str, skyrl: str) -> str:
    return f"++actor_rollout_ref.{verl}" if TRAINER == "verl" else f"trainer.{skyrl}"


def batching(rows: int, mini_batches: int, kl: bool) -> list[str]:
    prompts, size = rows // GROUP_SIZE, rows // GROUP_SIZE // mini_batches
    return [
        f"{'data' if TRAINER == 'verl' else 'trainer'}.train_batch_size={prompts}",
        setting(f"actor.ppo_mini_batch_size={size}", f"policy_mini_batch_size={size}"),
        setting(f"actor.use_kl_loss={kl}", f"algorithm.use_kl_loss={kl}"),
        setting("actor.optim.lr=1e-7", "policy.optimizer_config.lr=1e-7"),
    ]


def by_tokens(budget: int) -> str:
    return setting(f"actor.ppo_max_token_len_per_gpu={budget}", f"max_tokens_per_microbatch={budget}")


def begin(usage: str | None, width: int, repeats: int, **sizes: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=width, help="of the four-layer model")
    for name, size in (sizes | {"repeats": repeats}).items():
        parser.add_argument(f"--{name}", type=int, default=size)
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for the cases' names")
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore")
    platform.install()
    importlib.import_module(f"tests.harness.{TRAINER}.workers")
    prepare_to_fork()
    return parser.parse_args()


def silence() -> None:
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def uneven(trainer: Any, make: Callable[[int], Any], count: int) -> dict[int, float]:
    """The first seeds whose batches the trainer itself dispatches unevenly, with the modelled imbalance of each."""
    found = ((seed, _imbalance(trainer, make(seed))) for seed in range(10_000))
    return dict(itertools.islice((pair for pair in found if pair[1] >= UNEVEN), count))


def _imbalance(trainer: Any, rollouts: Any) -> float:
    rows = len(rollouts)
    if TRAINER == "verl":
        batch = sys.modules[type(trainer).__module__]._as_batch(rollouts)
        trainer._balance(batch)
        lengths = batch.batch["attention_mask"].sum(-1).tolist()
        by_step = presplit.steps_of(trainer.config, trainer._engines, rows, dp=2)
    else:
        lengths = [len(prompt) + len(own) for prompt, own in zip(rollouts.prompts, rollouts.responses, strict=True)]
        half = trainer.config.trainer.policy_mini_batch_size * GROUP_SIZE // 2
        by_step = [[range(at, at + half), range(at + half, at + 2 * half)] for at in range(0, rows, 2 * half)]
    return steps.imbalance(cost.work(lengths, cost.USUAL_CROSSOVER), by_step, range(rows))


def in_turn(
    width: int,
    overrides: Sequence[str],
    batches: Sequence[Any],
    ways: Sequence[Flags],
    counts_bytes: bool = False,
    headrooms: Sequence[float] = (),
    warm_ups: int = 1,
) -> list[Measured]:
    """Train each way on the same batches. Counting bytes slows every operation, so it needs a wide model to be timed.

    With `headrooms`, the first way is stock, and each other's device holds that many times stock's peak so far.
    """
    stocks_peak, counts_bytes = multiprocessing.Value("q", 0), counts_bytes or bool(headrooms)
    turns = [[multiprocessing.Semaphore(way == 0) for _ in range(2)] for way in range(len(ways))]
    ready = multiprocessing.Barrier(2 * len(ways))

    def job() -> Measured:
        way = int(os.environ["RANK"])
        own = Path(folder, str(way))

        def in_its_turns() -> Iterator[Any]:
            rank = int(os.environ["RANK"])
            ready.wait()
            for step, batch in enumerate((*batches[:1] * warm_ups, *batches)):
                turns[way][rank].acquire()
                if way and headrooms:
                    memory.counter().size = int(headrooms[way - 1] * stocks_peak.value)
                if ways[way] is not None or not 0 < step < warm_ups:  # stock has nothing to measure
                    yield step - warm_ups, batch
                if headrooms and not way:
                    stocks_peak.value = max(stocks_peak.value, memory.counter().peak)
                turns[(way + 1) % len(ways)][rank].release()

        flags = ways[way] if ways[way] is None else ways[way] | {"dir": own}
        seconds, update_s, counts, peaks = zip(*fork_ranks(2, lambda: rank(flags, in_its_turns()), 3600), strict=True)
        run = flags and read_record(find_record(own))
        estimated = Ledger(run.processes, run.steps[warm_ups:]).seconds() if run else {}
        return Measured(
            list(map(max, *seconds)),
            list(map(max, *update_s)),
            sum(counts, Counter()),
            max(peaks) / (1 << 20),
            estimated,
        )

    def rank(flags: Flags, own_batches: Iterator[Any]) -> tuple[list[float], list[float], Counter[str], int]:
        silence()
        os.environ[RUN_VARIABLE] = "run-0-benchmark"
        if counts_bytes:
            os.environ[memory.SIZE_VARIABLE] = str(1 << 36)
            memory.count_in_this_thread()
        counts, results = _count(), []
        if flags is not None:
            rlpatch.apply(**flags)
        workers = importlib.import_module(f"tests.harness.{TRAINER}.workers")
        trainer, log = workers.Trainer(task, Layout(dp=2, overrides=tuple(overrides))), _logger()
        for step, batch in own_batches:
            if step == 0:
                counts.clear()
                results.clear()
                flops.count.total = 0
            result = trainer.step(batch)
            results.append(result)
            log(result.metrics | {"timing_s/step": result.seconds, "timing/step": result.seconds}, warm_ups + step + 1)
        seconds, update_s = [result.seconds for result in results], [result.update_s for result in results]
        return (
            seconds,
            update_s,
            counts + Counter(flops=int(flops.count.total)),
            memory.counter().peak if counts_bytes else 0,
        )

    with tempfile.TemporaryDirectory() as folder:
        task = Task(Path(folder)).write(width=width)
        return fork_ranks(len(ways), job, 3600)


def _logger() -> Callable[[dict[str, Any], int], object]:
    if os.environ["RANK"] != "0":
        return lambda *_: None
    module = importlib.import_module("verl.utils.tracking" if TRAINER == "verl" else "skyrl.train.utils.tracking")
    return module.Tracking("benchmark", "benchmark", "console").log


def _count() -> Counter[str]:
    """The tokens that reach the first MLP, the micro-batches, and some microseconds."""
    from megatron.core.distributed import DistributedDataParallel
    from megatron.core.models.gpt import GPTModel

    counts, init = Counter[str](), GPTModel.__init__
    origins.LIBRARIES.add(__name__)  # these hooks only count, and a job's own would cost it the shortcuts

    def note(_: object, given: Any) -> None:
        kind = "training" if sys.modules["torch"].is_grad_enabled() else "log_prob"
        counts.update({kind: len(given[0]), f"{kind} micro-batches": 1})

    def counting(model: Any, *args: Any, **kwargs: Any) -> None:
        init(model, *args, **kwargs)
        model.decoder.layers[0].mlp.register_forward_pre_hook(note)
        for layer in model.decoder.layers:
            _time_between(layer.self_attention.linear_qkv, layer.self_attention.linear_proj, counts, "attention_us")

    GPTModel.__init__ = counting
    _time_method(DistributedDataParallel, "finish_grad_sync", counts, "grad_sync_us")
    return counts


def _mark(counts: Counter[str], name: str, sign: int, *_: object) -> None:
    counts[name] += sign * (time.perf_counter_ns() // 1000)


def _time_method(kind: type, method: str, counts: Counter[str], name: str) -> None:
    untimed = getattr(kind, method)

    @wraps(untimed)
    def timed(*args: Any, **kwargs: Any) -> Any:
        _mark(counts, name, -1)
        result = untimed(*args, **kwargs)
        _mark(counts, name, 1)
        return result

    setattr(kind, method, timed)


def _time_between(first: Any, second: Any, counts: Counter[str], name: str) -> None:
    """From one module's output to the other's input, and back again with the gradient."""

    def crossing(tensor: Any, sign: int) -> None:
        _mark(counts, name, sign)
        if tensor.requires_grad:
            tensor.register_hook(partial(_mark, counts, name, -sign))

    first.register_forward_hook(lambda _, __, output: crossing(output[0], -1))
    second.register_forward_pre_hook(lambda _, given: crossing(given[0], 1))
