"""Short checks of what rlpatch assumes about this machine's torch and GPU."""

from __future__ import annotations

import functools
import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlpatch.ops import logprob_entropy
from rlpatch.patches import allocator
from rlpatch.patches.autograd_leak import leaked_hooks
from rlpatch.telemetry.clocks import EventClock
from rlpatch.telemetry.device import memory

if TYPE_CHECKING:
    import torch

MIB = 1 << 20


@dataclass(frozen=True)
class Check:
    """The result of one self-check, and what it measured."""

    result: str  # passed, failed or skipped
    detail: str


NO_GPU = Check("skipped", "no GPU")


def run_all(*, has_torch: bool) -> dict[str, Check]:
    """Run every self-check, and return the results by name. A check that raises has failed."""
    on_a_gpu = {
        "CUDA event timer": _event_timer,
        "logits kernel": _kernel,
        "allocator": _allocator,
        "logits benchmark": _benchmark,
    }
    if not has_torch:
        return dict.fromkeys(("leaked hooks", *on_a_gpu), Check("skipped", "no torch"))
    checks = {"leaked hooks": _leaked_hooks} | {
        name: functools.partial(_if_gpu, check) for name, check in on_a_gpu.items()
    }
    return {name: _guarded(check) for name, check in checks.items()}


def _if_gpu(check: Callable[[torch.device], Check]) -> Check:
    import torch

    if not torch.cuda.is_available():
        return NO_GPU
    return check(torch.device("cuda", torch.cuda.current_device()))


def _guarded(check: Callable[[], Check]) -> Check:
    try:
        return check()
    except Exception as error:
        return Check("failed", f"{type(error).__name__}: {error}")


def _leaked_hooks() -> Check:
    """Check that the autograd hooks which a broadcast leaves on a parameter can be removed and avoided."""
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
    detail = f"3 broadcasts of a parameter leaked {leaked} autograd hooks; with rlpatch's fix, {left} remain"
    return Check("failed" if left else "passed", detail)


def _event_timer(device: torch.device) -> Check:
    """Check that CUDA events and the host's clock agree on the time of 20 matrix products."""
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
    return Check(
        "passed" if agree else "failed",
        f"{by_events * 1e3:.1f} ms by CUDA events, {by_host * 1e3:.1f} ms by the host's clock",
    )


def _kernel(device: torch.device) -> Check:
    """Check the Triton kernel as a job does, and then on logits that a 32-bit offset cannot reach."""
    import torch

    from rlpatch.ops import backend, benchmark

    if importlib.util.find_spec("triton") is None:
        return Check("skipped", "Triton is not installed, so jobs use plain torch")
    if refusal := backend.refusal(device):
        return Check("failed", f"jobs will use plain torch: {refusal}")
    tokens = 2**31 // benchmark.VOCABULARY + 8
    if device.type == "cpu" or torch.cuda.mem_get_info(device)[0] < 3 * tokens * benchmark.VOCABULARY:
        return Check("passed", "it agrees with plain torch; too little memory is free to try more than 2^31 logits")
    logits = torch.zeros(tokens, benchmark.VOCABULARY, dtype=torch.bfloat16, device=device)
    last = logits[-4:].normal_(0, 3).clone()
    labels = torch.arange(tokens, device=device)
    got, expected = logprob_entropy(logits, labels), benchmark.unfused(last.double(), labels[-4:])
    error = torch.cat([values[-4:] - exact for values, exact in zip(got, expected, strict=True)]).abs().max().item()
    return Check("passed" if error < 1e-5 else "failed", f"it differs from fp64 by {error:.1e} on over 2^31 logits")


def _allocator(device: torch.device) -> Check:
    """Check that torch reports the peak that `autotune` reads, and releases the memory that `allocator` frees."""
    import torch

    size = 256 * MIB
    allocator.release()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    torch.empty(size, dtype=torch.uint8, device=device)
    seen, freed = memory()["device_peak"] - before, allocator.release()["device_freed"]
    detail = f"a {size // MIB} MiB tensor raised the peak by {seen // MIB} MiB; a cleanup freed {freed // MIB} MiB"
    return Check("passed" if min(seen, freed) >= size else "failed", detail)


def _benchmark(device: torch.device, tokens: int = 2048) -> Check:
    """Time the log-prob computation beside torch's, and check that it is exact and does not copy the logits."""
    import torch

    from rlpatch.ops import benchmark

    paths: dict[str, benchmark.Score] = {"rlpatch": logprob_entropy, "torch": benchmark.unfused}
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        paths["Liger (no entropy)"] = benchmark.liger
    try:
        results = benchmark.measure(paths, tokens, torch.bfloat16, device)
    except torch.OutOfMemoryError:
        return Check("skipped", "the GPU has too little free memory")
    figures = "; ".join(f"{name} {result}" for name, result in results.items())
    good = results["rlpatch"].extra <= 0.1 and results["rlpatch"].error <= 1e-5
    return Check(
        "passed" if good else "failed", f"{tokens:,} tokens x {benchmark.VOCABULARY:,} vocabulary in bf16: {figures}"
    )
