"""Short checks of what rlpatch assumes about this machine's torch and GPU."""

import functools
import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlpatch.ops import logprob_entropy
from rlpatch.patches import allocator
from rlpatch.patches.autograd_leak import leaked_hooks
from rlpatch.telemetry.clocks import EventClock
from rlpatch.telemetry.device import memory

MIB = 1 << 20


@dataclass(frozen=True)
class Check:
    result: str  # passed, failed or skipped
    detail: str


def run_all(has_torch: bool) -> dict[str, Check]:
    on_a_gpu = {
        "CUDA event timer": _event_timer,
        "logits kernel": _kernel,
        "allocator": _allocator,
        "logits benchmark": _benchmark,
    }
    if not has_torch:
        return dict.fromkeys(("leaked hooks", *on_a_gpu), Check("skipped", "no torch"))
    checks = {"leaked hooks": _leaked_hooks} | {
        name: functools.partial(_if_gpu, each) for name, each in on_a_gpu.items()
    }
    return {name: _guarded(check) for name, check in checks.items()}


def _if_gpu(check: Callable[[Any], Check]) -> Check:
    import torch

    if not torch.cuda.is_available():
        return Check("skipped", "no GPU")
    return check(torch.device("cuda", torch.cuda.current_device()))


def _guarded(check: Callable[[], Check]) -> Check:
    try:
        return check()
    except Exception as error:
        return Check("failed", f"{type(error).__name__}: {error}")


def _leaked_hooks() -> Check:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parameter = torch.nn.Parameter(torch.ones(2))
        for _ in range(3):
            dist.broadcast(parameter, 0)
        leaked = leaked_hooks.remove([parameter])
        dist.broadcast(parameter.detach(), 0)
        left = leaked_hooks.count(parameter)
    finally:
        dist.destroy_process_group()
    detail = f"3 unguarded broadcasts left {leaked} hooks; {left} remain after removal and a guarded one"
    return Check("failed" if left else "passed", detail)


def _event_timer(device: Any) -> Check:
    import torch

    matrix = torch.ones(4096, 4096, device=device)
    matrix @ matrix
    torch.cuda.synchronize()
    began = time.perf_counter()
    clock = EventClock("busy", torch.cuda, [])
    for _ in range(20):
        matrix @ matrix
    clock.switch("idle")
    torch.cuda.synchronize()
    by_host = time.perf_counter() - began
    by_events = clock.finish()["busy"]
    agree = abs(by_events - by_host) < 0.2 * by_host
    return Check("passed" if agree else "failed", f"{by_events * 1e3:.1f} ms by events, {by_host * 1e3:.1f} ms by host")


def _kernel(device: Any) -> Check:
    """The check that a job makes, and then rows past the reach of a 32-bit offset."""
    import torch

    from rlpatch.ops import backend, benchmark

    if importlib.util.find_spec("triton") is None:
        return Check("skipped", "Triton is not installed, so jobs use plain torch")
    if refusal := backend.refusal(device):
        return Check("failed", f"jobs will use plain torch: {refusal}")
    rows = 2**31 // benchmark.VOCABULARY + 8
    if device.type == "cpu" or torch.cuda.mem_get_info(device)[0] < 3 * rows * benchmark.VOCABULARY:
        return Check("passed", "it agrees with plain torch; there is no room to try more than 2^31 logits")
    logits = torch.zeros(rows, benchmark.VOCABULARY, dtype=torch.bfloat16, device=device)
    last = logits[-4:].normal_(0, 3).clone()
    labels = torch.arange(rows, device=device)
    got, expected = logprob_entropy(logits, labels), benchmark.unfused(last.double(), labels[-4:])
    error = torch.cat([each[-4:] - exact for each, exact in zip(got, expected, strict=True)]).abs().max().item()
    return Check("passed" if error < 1e-5 else "failed", f"error {error:.1e} past 2^31 logits")


def _allocator(device: Any) -> Check:
    """What `autotune` measures, and what `allocator` returns."""
    import torch

    size = 256 * MIB
    allocator.release()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    torch.empty(size, dtype=torch.uint8, device=device)
    seen, freed = memory()["device_peak"] - before, allocator.release()["device_freed"]
    detail = f"a tensor of {size // MIB} MiB raised the peak by {seen // MIB}, and a cleanup returned {freed // MIB}"
    return Check("passed" if min(seen, freed) >= size else "failed", detail)


def _benchmark(device: Any, rows: int = 2048) -> Check:
    import torch

    from rlpatch.ops import benchmark

    paths: dict[str, benchmark.Score] = {"rlpatch": logprob_entropy, "torch": benchmark.unfused}
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        paths["Liger (no entropy)"] = benchmark.liger
    try:
        results = benchmark.measure(paths, rows, torch.bfloat16, device)
    except torch.OutOfMemoryError:
        return Check("skipped", "the GPU has too little free memory")
    figures = "; ".join(f"{name} {result}" for name, result in results.items())
    good = results["rlpatch"].extra <= 0.1 and results["rlpatch"].error <= 1e-5
    return Check("passed" if good else "failed", f"{rows:,} x {benchmark.VOCABULARY:,} in bf16: {figures}")
