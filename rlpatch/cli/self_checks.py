"""Short checks of what rlpatch assumes about this machine's torch and GPU."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from rlpatch.patches import leaked_hooks
from rlpatch.telemetry.clocks import EventClock


@dataclass(frozen=True)
class Check:
    result: str  # passed, failed or skipped
    detail: str


def run_all(has_torch: bool) -> dict[str, Check]:
    checks = {"leaked hooks": _leaked_hooks, "CUDA event timer": _event_timer}
    return {name: _guarded(check) if has_torch else Check("skipped", "no torch") for name, check in checks.items()}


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


def _event_timer() -> Check:
    import torch

    if not torch.cuda.is_available():
        return Check("skipped", "no GPU")
    matrix = torch.ones(4096, 4096, device="cuda")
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
