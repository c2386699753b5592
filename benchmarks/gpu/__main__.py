"""Run every check, and keep the figures in one file. Without a GPU they run small, on the rehearsal's CPU device."""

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
from pathlib import Path
from typing import Any

import rlpatch
from rlpatch.core.imports import after_import
from rlpatch.tools.rehearsal.cpu import cuda, megatron, memory

FULL_GIB = 75  # a smaller GPU gets shorter rows and fewer layers
PACKAGES = ("torch", "triton", "megatron-core", "liger-kernel")


def has_gpu() -> bool:
    """Asked in another process, since the CPU device must be in place before torch is imported."""
    return not subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode


def main(output: Path) -> int:
    os.environ |= {"TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    warnings.simplefilter("ignore")
    began, on_gpu = time.monotonic(), has_gpu()
    if not on_gpu:
        os.environ |= {memory.SIZE_VARIABLE: str(4 << 30), "OMP_NUM_THREADS": "1"}
        for module, adapt in (cuda.ADAPTERS | megatron.ADAPTERS).items():
            after_import(module, adapt)
    import torch

    from benchmarks.gpu import checks, model

    share = min(torch.cuda.mem_get_info()[1] / checks.GIB / FULL_GIB, 1)
    full = model.Size(max(int(12 * share), 2), 2048, 16, 151_936, int(256 * share), 8, 5)
    size = full if on_gpu else model.Size(2, 64, 4, 1024, 8, 4, 1)
    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    result: dict[str, Any] = {
        "ran_on_a_gpu": on_gpu,
        "device": torch.cuda.get_device_name(),
        "versions": {"rlpatch": rlpatch.__version__, "python": platform.python_version()}
        | {name: installed.get(name) for name in PACKAGES},
        "size": vars(size),
        "checks": {},
    }
    model.join_group()
    bench = checks.Bench(size, torch.bfloat16)
    for name, check in checks.CHECKS.items():
        try:
            figures = check(bench)
        except Exception:
            figures = {"passed": False, "error": traceback.format_exc()}
        gc.collect()
        result["checks"][name], result["seconds"] = figures, time.monotonic() - began
        output.write_text(json.dumps(result, indent=2) + "\n")  # a later check may kill the process
        print(name, json.dumps(json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.3g}"))))
    torch.distributed.destroy_process_group()
    failed = [name for name, check in result["checks"].items() if check["passed"] is False]
    where = f"on {result['device']}" if on_gpu else "small on the CPU. It has NOT run on a GPU"
    print(f"This ran {where}. Failed: {', '.join(failed) or 'none'}. The figures are in {output}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
