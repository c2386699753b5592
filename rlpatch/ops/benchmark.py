"""Time, memory and error of ways to get log-probs and entropy. `rlpatch doctor` and the benchmarks share it."""

import importlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor

VOCABULARY = 151_936  # Qwen's
CHECKED_ROWS = 16
Score = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Result:
    seconds: float  # forward and backward; on a CPU, the process's own time
    extra: float  # the peak beyond the logits, in logits tensors
    error: float  # the worst log-prob or entropy, against float64

    def __str__(self) -> str:
        return f"{self.seconds * 1e3:,.1f} ms, {self.extra:.3f} extra logits, error {self.error:.1e}"


def unfused(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    every = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    return every.gather(-1, labels[..., None])[..., 0], -(every.exp() * every).sum(-1)


def liger(logits: Tensor, labels: Tensor) -> tuple[Tensor, None]:
    """It has no entropy."""
    loss = importlib.import_module("liger_kernel.transformers").LigerCrossEntropyLoss(reduction="none")
    return -loss(logits[0], labels[0]), None


def measure(paths: Mapping[str, Score], rows: int, dtype: Any, device: Any, repeats: int = 5) -> dict[str, Result]:
    """The paths take turns, so that a busy machine slows all alike."""
    generator = torch.Generator(device).manual_seed(0)
    source = torch.empty(1, rows, VOCABULARY, dtype=dtype, device=device).normal_(0, 3, generator=generator)
    labels, likely = torch.randint(VOCABULARY, (2, 1, rows), generator=generator, device=device)
    source.scatter_(-1, likely[..., None], 18).requires_grad_()  # a trained model favours one token
    exact = unfused(source.detach()[:, :CHECKED_ROWS].double(), labels[:, :CHECKED_ROWS])

    def run(score: Score) -> tuple[float, float]:
        logits = source.clone()  # as a model's head would make them
        edge, began = torch.autograd.graph.get_gradient_edge(logits), _now(device)
        outputs = [each for each in score(logits, labels) if each is not None]
        del logits
        torch.autograd.grad(sum(each.sum() for each in outputs), edge)
        seconds = _now(device) - began
        errors = (got.detach().flatten()[:CHECKED_ROWS] - want[0] for got, want in zip(outputs, exact, strict=False))
        return seconds, torch.cat(list(errors)).abs().max().item()

    errors = {name: run(score)[1] for name, score in paths.items()}  # this also compiles them
    turns = [{name: run(score)[0] for name, score in paths.items()} for _ in range(repeats)]
    return {
        name: Result(median(turn[name] for turn in turns), _peak(run, score, device) / source.nbytes - 1, errors[name])
        for name, score in paths.items()
    }


def _now(device: Any) -> float:
    if device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


def _peak(run: Callable[[Score], object], score: Score, device: Any) -> int:
    """Bytes, by the allocator's own count."""
    if device.type != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run(score)
        return int(torch.cuda.max_memory_allocated(device) - before)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run(score)
    live = peak = 0
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        live += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, live)
    return peak
