"""Measure implementations of log-probs and entropy, for `rlpatch doctor` and the benchmarks."""

import importlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

VOCABULARY = 151_936  # Qwen's
CHECKED_ROWS = 16  # the last ones, where a 32-bit offset would overflow first
Score = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Result:
    """One implementation's time, extra memory and error."""

    seconds: float  # forward and backward; on a CPU, the process's own time
    extra: float  # the peak beyond the logits, in logits tensors
    error: float  # the worst log-prob or entropy, against float64

    def __str__(self) -> str:
        return f"{self.seconds * 1e3:,.1f} ms, {self.extra:.3f} extra logits, error {self.error:.1e}"


def unfused(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return log-probs and entropy from a full `log_softmax`, as the reference."""
    log_probs = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    return log_probs.gather(-1, labels[..., None])[..., 0], -(log_probs.exp() * log_probs).sum(-1)


def liger(logits: Tensor, labels: Tensor) -> tuple[Tensor, None]:
    """Return log-probs from Liger's cross-entropy kernel, which gives no entropy."""
    loss = importlib.import_module("liger_kernel.transformers").LigerCrossEntropyLoss(reduction="none")
    return -loss(logits[0], labels[0]), None


def measure(
    implementations: Mapping[str, Score], rows: int, dtype: torch.dtype, device: torch.device, repeats: int = 5
) -> dict[str, Result]:
    """Time forward and backward of each implementation on random logits, and measure its peak memory and error.

    The implementations take turns, so that a busy machine slows all alike.
    """
    generator = torch.Generator(device).manual_seed(0)
    source = torch.empty(1, rows, VOCABULARY, dtype=dtype, device=device).normal_(0, 3, generator=generator)
    labels, likely = torch.randint(VOCABULARY, (2, 1, rows), generator=generator, device=device)
    source.scatter_(-1, likely[..., None], 18).requires_grad_()  # a trained model favours one token
    exact = unfused(source.detach()[:, -CHECKED_ROWS:].double(), labels[:, -CHECKED_ROWS:])

    def run(compute: Score) -> tuple[float, float]:
        logits = source.clone()  # as a model's head would make them
        edge, began = torch.autograd.graph.get_gradient_edge(logits), _now(device)
        outputs = [output for output in compute(logits, labels) if output is not None]
        del logits
        torch.autograd.grad(sum(output.sum() for output in outputs), edge)
        seconds = _now(device) - began
        errors = (
            actual.detach().flatten()[-CHECKED_ROWS:] - expected[0]
            for actual, expected in zip(outputs, exact, strict=False)
        )
        return seconds, torch.cat(list(errors)).abs().max().item()

    errors = {name: run(compute)[1] for name, compute in implementations.items()}  # this also compiles them
    turns = [{name: run(compute)[0] for name, compute in implementations.items()} for _ in range(repeats)]
    return {
        name: Result(
            median(turn[name] for turn in turns), _peak(run, compute, device) / source.nbytes - 1, errors[name]
        )
        for name, compute in implementations.items()
    }


def _now(device: torch.device) -> float:
    if device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


def _peak(run: Callable[[Score], object], compute: Score, device: torch.device) -> int:
    """Return the bytes that one run allocates at its peak, by the allocator's own count."""
    if device.type != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run(compute)
        return int(torch.cuda.max_memory_allocated(device) - before)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run(compute)
    live = peak = 0
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            live += event.nbytes()
            peak = max(peak, live)
    return peak
