"""Run every check, and keep the figures in one file. Without a GPU they run small, on the rehearsal's CPU device."""

import functools
import gc
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rlpatch
from benchmarks.gpu import tuning
from rlpatch.tools.rehearsal import platform as cpu_platform
from rlpatch.tools.rehearsal.cpu import memory

FULL_GIB = 75  # a smaller GPU gets shorter rows and fewer layers
PACKAGES = ("torch", "triton", "megatron-core", "liger-kernel", "transformer-engine")


def has_gpu() -> bool:
    """Asked in another process, since the CPU device must be in place before torch is imported."""
    return not subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode


def attempt(name: str, check: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Run a check, print its figures, and return them. An error fails only that check."""
    try:
        figures = check()
    except Exception:
        figures = {"passed": False, "error": traceback.format_exc()}
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.3g}"))
    print(name, json.dumps(rounded), flush=True)
    return figures


def main(output: Path) -> int:
    began, on_gpu = time.monotonic(), has_gpu()
    tuned = attempt("tune", lambda: tuning.tune(on_gpu=on_gpu))
    os.environ |= {"TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ |= {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0", "NVIDIA_TF32_OVERRIDE": "0"}
    warnings.simplefilter("ignore")
    if not on_gpu:
        os.environ |= {memory.SIZE_VARIABLE: str(4 << 30), "OMP_NUM_THREADS": "1"}
        cpu_platform.install()
    import torch

    torch.set_float32_matmul_precision("highest")  # NVIDIA's containers turn TF32 on

    from benchmarks.gpu import checks, model

    share = min(torch.cuda.mem_get_info()[1] / checks.GIB / FULL_GIB, 1)
    full = model.Size(max(int(12 * share), 2), 2048, 16, 151_936, int(256 * share), 8, 5)
    size = full if on_gpu else model.Size(2, 64, 4, 1024, 8, 4, 1)
    found = reversed(list(importlib.metadata.distributions()))  # the first on the path is the one in use
    installed = {package.name.replace("_", "-"): package.version for package in found}
    result: dict[str, Any] = {
        "ran_on_a_gpu": on_gpu,
        "device": torch.cuda.get_device_name(),
        "versions": {"rlpatch": rlpatch.__version__, "python": platform.python_version()}
        | {name: installed.get(name) for name in PACKAGES},
        "layers": "Transformer Engine's" if model.uses_transformer_engine(torch.bfloat16) else "Megatron's",
        "size": vars(size),
        "checks": {"tune": tuned},
    }
    model.join_group()
    bench = checks.Bench(size, torch.bfloat16)
    for name, check in checks.CHECKS.items():
        figures = attempt(name, functools.partial(check, bench))
        gc.collect()
        result["checks"][name], result["seconds"] = figures, time.monotonic() - began
        output.write_text(json.dumps(result, indent=2) + "\n")  # a later check may kill the process
    torch.distributed.destroy_process_group()
    failed = [name for name, check in result["checks"].items() if check["passed"] is False]
    where = f"on {result['device']}" if on_gpu else "small on the CPU. It has NOT run on a GPU"
    print(f"This ran {where}. Failed: {', '.join(failed) or 'none'}. The figures are in {output}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
