#!/usr/bin/env python3
"""Build the environments that the demo and the tests run in, from packages alone.

Usage: environments.py RELEASE[+EXTRA] COMMAND...

There is one full environment for each trainer. Each other release is a small overlay on
PYTHONPATH, so the whole matrix costs two installs of torch.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".envs"
TORCH = "2.13.0"
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"

# SkyRL's own extras pull in vLLM and CUDA. This is the part of them that its Megatron backend imports.
SKYRL_NEEDS = [
    *("ray[default]==2.57.0", "transformers==5.10.4", "peft==0.18.1", "skyrl-gym", "accelerate", "cloudpathlib"),
    *("datasets", "einops", "fastapi", "func_timeout", "httpx", "hydra-core", "jaxtyping", "loguru", "orjson"),
    *("pillow", "pybase64", "tensordict", "torchdata", "typer", "uvicorn", "wandb"),
]
VERL_NEEDS = [  # beyond SkyRL's
    *("mbridge==0.15.1", "TransferQueue==0.1.11", "tensordict==0.10.0"),
    *("cachetools", "codetiming", "msgspec", "nvtx", "pylatexenc", "pyvers", "pyzmq", "tensorboard", "absl-py"),
]
VLLM_NEEDS = [  # what its engine and its server import
    *("apache-tvm-ffi==0.1.11", "cbor2==6.4.0", "compressed-tensors==0.17.0", "fastapi==0.136.3", "httpcore2==2.18.4"),
    *("httpx2==2.18.4", "jiter==0.21.0", "jmespath==1.1.0", "llguidance==1.7.6", "llvmlite==0.47.0", "loguru==0.7.3"),
    *("model-hosting-container-standards==0.1.16", "numba==0.65.0", "openai==3.77.0", "openai-harmony==0.0.8"),
    *("partial-json-parser==0.2.1.1.post7", "prometheus-fastapi-instrumentator==8.1.1", "py-cpuinfo==9.0.0"),
    *("pybase64==1.6.0", "python-multipart==0.0.37", "truststore==0.10.5", "uvloop==0.24.0", "watchfiles==1.3.0"),
    *("xgrammar==0.2.8", "--only-binary=:all:"),
]
SGLANG_NEEDS = [
    *("apache-tvm-ffi==0.1.9", "compressed-tensors==0.17.0", "openai==2.6.1", "openai-harmony==0.0.4", "triton==3.7.1"),
    *(
        "torchvision==0.28.0",
        "xgrammar==0.2.0",
        "distro",
        "gguf",
        "interegular",
        "jiter",
        "loguru",
        "partial-json-parser",
    ),
    *("pybase64", "python-multipart", "sentencepiece", "setproctitle", "sniffio", "tiktoken", "uvloop", "watchfiles"),
    "--only-binary=:all:",
]
# The release of Transformer Engine that each trainer pins, or that its Docker image has.
TRANSFORMER_ENGINES = {
    "verl-0.5": "2.2.0",
    "verl-0.6": "2.8.0",
    "verl-0.7": "2.12.0",
    "verl-0.8": "2.15.0",
    "verl-0.9": "2.16.1",
    "skyrl-0.3": "2.11.0",
    "skyrl-0.4": "2.16.0",
    "skyrl-0.5": "2.19.0",
}
OVERLAYS = {
    "verl-0.8.0": ["verl==0.8.0"],
    "verl-0.7.1": ["verl==0.7.1"],
    "verl-0.6.1": ["verl==0.6.1", "megatron-core==0.14.0"],
    "verl-0.5.0": ["verl==0.5.0", "megatron-core==0.13.1"],
    "transformers-4": ["transformers==4.57.6", "huggingface_hub==0.36.0", "datasets==4.4.1"],
    "megatron-bridge": ["megatron-bridge==0.3.1"],
    "megatron-bridge-0.6": ["megatron-core==0.19.2", "megatron-bridge==0.6.2"],
    "megatron-bridge-0.5": ["megatron-core==0.18.2", "megatron-bridge==0.5.0"],
    "verl-0.9.0": ["verl==0.9.0", *VERL_NEEDS],
    "verl-0.9.1-alone": ["verl==0.9.1", *VERL_NEEDS],
    "skyrl-0.4.0": ["skyrl==0.4.0", "megatron-core==0.19.2", "megatron-bridge==0.6.2"],
    "skyrl-0.5.0": [
        *("skyrl==0.5.0", "megatron-core==0.21.0", "megatron-bridge==0.8.0"),
        *("transformers==5.21.1", "tokenizers==0.23.3", "zstandard"),
    ],
    "skyrl-0.3.0": ["skyrl==0.3.0", "megatron-core==0.18.2", "megatron-bridge==0.5.0"],
}
# Left out of the rest, because the trainers take other paths when they find these.
EXTRAS = {
    "triton": ["triton==3.7.1"],
    "vision": ["torchvision==0.28.0", "qwen-vl-utils==0.0.14"],
    # For SkyRL's asynchronous saves. Its wheel asks for a new glibc, which the part that saves does not need.
    "resiliency": ["--platform=manylinux_2_39_x86_64", "--only-binary=:all:", "nvidia-resiliency-ext==0.7.1"],
    # `+vllm` and `+sglang` choose by the release. The wheels' compiled parts for CUDA are never loaded.
    "vllm-for-verl-0.9.1": ["vllm==0.24.0", *VLLM_NEEDS],
    "vllm-for-skyrl-0.5.0": [
        *("vllm==0.33.0", "vllm-router==0.1.14", "blake3", "cachetools", "ijson", "msgspec", "pyzmq", "setproctitle"),
        "numpy<2.5",  # for its numba, which drafts need
        *VLLM_NEEDS,
    ],
    "sglang-for-verl-0.9.1": ["sglang==0.5.12", *SGLANG_NEEDS],
    "deepspeed": ["deepspeed==0.20.3", "hjson", "msgpack", "ninja", "py-cpuinfo"],
}
RELEASES = {
    "verl-0.9.1": ["megatron-bridge"],
    "verl-0.8.0": ["verl-0.8.0"],
    "verl-0.7.1": ["verl-0.7.1", "transformers-4"],
    "verl-0.6.1": ["verl-0.6.1", "transformers-4"],
    "verl-0.5.0": ["verl-0.5.0", "transformers-4"],
    "skyrl-0.5.0": ["skyrl-0.5.0"],
    "skyrl-0.4.0": ["skyrl-0.4.0"],
    "skyrl-0.3.0": ["skyrl-0.3.0"],
}
# verl's LoRA and its newer models need a Megatron-Bridge that needs Python 3.12, which SkyRL's environment has.
WITH_A_NEWER_BRIDGE = {
    "verl-0.9.1-bridge-0.6": ["verl-0.9.1-alone", "megatron-bridge-0.6"],
    "verl-0.9.0": ["verl-0.9.0", "megatron-bridge-0.6"],
    "verl-0.9.0-bridge-0.5": ["verl-0.9.0", "megatron-bridge-0.5"],
}
ENVIRONMENTS = RELEASES | WITH_A_NEWER_BRIDGE


def parts_of(wanted: str) -> list[str]:
    """Return the release and the extras of a name such as `verl-0.9.1+vllm`."""
    release, *extras = wanted.split("+")
    return [release, *(f"{name}-for-{release}" if name in ("vllm", "sglang") else name for name in extras)]


def prepare(wanted: str) -> dict[str, str]:
    """Build what is missing, and return the variables that select it."""
    release, *extras = parts_of(wanted)
    trainer = "skyrl" if release in WITH_A_NEWER_BRIDGE else release.partition("-")[0]
    recipe = (ROOT / "pyproject.toml").read_text().partition("[project.scripts]")[0] + repr((TORCH, SKYRL_NEEDS))
    base = _built(trainer, recipe, _build_verl if trainer == "verl" else _build_skyrl)
    overlays = [_overlay(base, name, (OVERLAYS | EXTRAS)[name]) for name in (*ENVIRONMENTS[release], *extras)]
    version = TRANSFORMER_ENGINES[".".join(release.split(".")[:2])]
    return {
        "REHEARSAL_PACKAGES": str(_overlay(base, f"transformer-engine-{version}", [f"transformer-engine=={version}"])),
        "PATH": os.pathsep.join((str(base / "bin"), os.environ["PATH"])),
        # The root comes first, since verl's wheels have a package named `tests` too.
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, *overlays))),
        "PYTHONDONTWRITEBYTECODE": "",  # packages are compiled as they are first used, which is far less than all
    }


def _built(name: str, recipe: str, build: Callable[[Path], None]) -> Path:
    """Return the folder, after building it if the recipe has changed or the last build was cut short."""
    folder, stamp = FOLDER / name, FOLDER / f"{name}.built"
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder.exists() and stamp.exists() and stamp.read_text() == f"{ROOT}\n{recipe}"):
            print(f"Building {folder} ...", file=sys.stderr, flush=True)
            stamp.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            stamp.write_text(f"{ROOT}\n{recipe}")
    return folder


def _overlay(base: Path, name: str, packages: list[str]) -> Path:
    return _built(name, repr(packages), lambda folder: _pip(base, "--no-deps", "--target", str(folder), *packages))


def _build_verl(folder: Path) -> None:
    make_venv_with_torch(folder, "3.11", "3.12", "3.10")
    _pip(folder, "--editable", f"{ROOT}[demo,test]")


def _build_skyrl(folder: Path) -> None:
    if shutil.which("micromamba"):
        packages = ("python=3.12", f"pytorch-cpu={TORCH}", "pip")
        _run("micromamba", "create", "-y", "-q", "-p", str(folder), "-c", "conda-forge", *packages)
    else:
        make_venv_with_torch(folder, "3.12")
    _pip(folder, "--editable", f"{ROOT}[test]", *SKYRL_NEEDS)


def make_venv_with_torch(folder: Path, *versions: str) -> None:
    """Create a virtual environment with torch, on the first of these Python versions that is installed."""
    _run(find_python(versions), "-m", "venv", str(folder))
    # A CPU build if one can be had: first from pip's own find-links, then from PyTorch. PyPI's is several GB.
    for source in (["--no-index"], ["--index-url", TORCH_CPU_INDEX, "--retries", "1"], []):
        command = [str(folder / "bin/python"), "-m", "pip", "install", "--no-deps", "--no-compile", *source]
        if subprocess.run([*command, f"torch=={TORCH}"], capture_output=True).returncode == 0:
            return
    sys.exit(f"Cannot install torch {TORCH} in {folder}.")


def find_python(versions: tuple[str, ...]) -> str:
    """Return the path of the first of these Python versions that can make a virtual environment, or exit."""
    for version in versions:
        pyenv = sorted(
            Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob(f"versions/{version}.*/bin/python")
        )
        for python in filter(None, (shutil.which(f"python{version}"), *map(str, pyenv))):
            if subprocess.run([python, "-c", "import venv, ensurepip"], capture_output=True).returncode == 0:
                return python
    sys.exit(f"This needs Python {' or '.join(versions)} with its venv module, and none was found.")


def _pip(environment: Path, *arguments: str) -> None:
    _run(str(environment / "bin/python"), "-m", "pip", "install", "--quiet", "--no-compile", *arguments)


def _run(*command: str) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout[-4000:]}\nFailed: {' '.join(command)}")


if __name__ == "__main__":
    release, *extras = parts_of(sys.argv[1]) if len(sys.argv) > 2 else [""]
    if release not in ENVIRONMENTS or set(extras) - set(EXTRAS):
        known = "|+".join(name.replace("-for-", " with ") for name in EXTRAS)
        sys.exit(f"Usage: environments.py {'|'.join(ENVIRONMENTS)}[+{known}] COMMAND...")
    os.environ.update(prepare(sys.argv[1]))
    os.execvp(sys.argv[2], sys.argv[2:])
