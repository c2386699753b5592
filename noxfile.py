"""The version matrix. `scripts/test` runs the tags `ranks` and `rest` side by side. `all` is a tag too."""

import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / "scripts"))
import environments

nox.options.default_venv_backend = "none"
nox.options.envdir = ".envs/nox"
nox.options.tags = ["ranks", "rest"]

WITHOUT_A_TRAINER = ["tests/unit", "tests/integration/ray", "--ignore=tests/unit/ops/kernel"]
ENGINE_TESTS = ["tests/e2e/jobs/test_real_engines.py", "tests/e2e/jobs/test_generation.py"]
NEWEST = ["verl-0.9.1", "skyrl-0.5.0"]
LEGACY = "verl-0.7.1"  # stands for all releases with the legacy workers
WHOLE_JOBS = [*NEWEST, "verl-0.8.0", "verl-0.7.1", "skyrl-0.4.0", "skyrl-0.3.0"]
# Each benchmark's environment, and arguments that make it small. Targets are judged only where there are none.
BENCHMARKS = {
    "check_examples": ("verl-0.9.1", "rlpatch/tools/recipes"),
    "collector": ("verl-0.9.1", "16", "25"),
    "creep": ("verl-0.9.1", "25"),
    "detection": ("verl-0.9.1", "20"),
    "engine_cost": ("verl-0.9.1+vllm",),
    "forecast": ("verl-0.9.1", "--width=64", "--launches=1"),
    "flat_memory": ("verl-0.9.1",),
    "free_memory": ("verl-0.9.1", "--width=64", "--repeats=1"),
    "gc_stalls": ("verl-0.9.1+deepspeed", "40"),
    "gc_time": ("verl-0.7.1",),
    "kills": ("verl-0.9.1", "2"),
    "less_work": ("verl-0.9.1", "--width=64", "--repeats=1"),
    "logits": ("verl-0.9.1", "32"),
    "memory_estimate": ("verl-0.9.1",),
    "planner_time": ("verl-0.9.1", "8"),
    "planning": ("verl-0.9.1",),
    "planted_faults": ("verl-0.9.1",),
    "reading": ("verl-0.9.1", "20"),
    "repacking": ("verl-0.7.1", "--width=64", "--repeats=1"),
    "rehearse": ("verl-0.9.1",),
    "slow_link": ("verl-0.9.1", "--width=64", "--repeats=1"),
    "timing_cost": ("verl-0.9.1",),
    "tuning": ("verl-0.9.1+vllm", "limit"),
    "update_time": ("verl-0.9.1",),
    "whole_step": ("verl-0.9.1",),
}
WITHOUT_ITS_VERDICT = """
import contextlib, runpy, sys
sys.argv.pop(0)
sys.path.insert(0, "benchmarks")  # as Python does for a script, and runpy does not
with contextlib.suppress(SystemExit):
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def releases(names):
    return nox.parametrize("release", list(names), ids=list(names))


def python(session, release, *arguments):
    variables = (f"{name}={value}" for name, value in environments.prepare(release).items())
    session.run("env", *variables, "python", *arguments, log=False)


def pytest(session, release, *arguments):
    python(session, release, "-m", "pytest", "-q", *arguments, *session.posargs)


@nox.session(venv_backend="venv", reuse_venv=True, tags=["all"])
def lint(session):
    """ruff, mypy and import-linter."""
    session.install("--editable", ".[lint]", silent=True)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")


@nox.session(tags=["all", "rest"])
def unit(session):
    """Everything that needs torch or Ray but no trainer."""
    pytest(session, NEWEST[0], *WITHOUT_A_TRAINER, "-m", "not slow")


@nox.session(tags=["all"])
def slow_unit(session):
    """Tests that each start a Ray cluster of their own."""
    pytest(session, NEWEST[0], *WITHOUT_A_TRAINER, "-m", "slow")


@nox.session(venv_backend="venv", tags=["all"])
def lowest(session):
    """The oldest Python, with every dependency at its lower bound, on tests that need no torch."""
    session.install("uv", silent=True)
    folder = Path(session.virtualenv.location, "lowest")
    session.run(environments.find_python(("3.10",)), "-m", "venv", "--without-pip", str(folder), external=True)
    install = ("uv", "pip", "install", "--python", str(folder), "--resolution", "lowest-direct")
    wheels = ("--only-binary", ":all:", "--no-binary", "rlpatch,antlr4-python3-runtime")  # Hydra's has no wheel
    session.run(*install, *wheels, "--editable", ".", "pytest>=8", "hypothesis>=6.100", "playwright>=1.66", silent=True)
    parts = ("e2e/lowest", "unit/tools/check", "unit/tools/diagnose", "unit/tools/recipes/test_command.py")
    parts += ("unit/telemetry/test_record.py", "unit/telemetry/test_reporter.py")
    tests = (*(f"tests/{part}" for part in parts), "-k", "not tensorboard", "--disable-warnings")
    session.run(str(folder / "bin/python"), "-m", "pytest", "-q", *tests, *session.posargs, external=True)


@nox.session(tags=["all"])
def kernel(session):
    """The Triton kernels, interpreted on the CPU and compiled for an H100."""
    pytest(session, f"{NEWEST[0]}+triton", "tests/unit/ops/kernel")


@nox.session(tags=["all"])
@releases(environments.RELEASES)
def workers(session, release):
    """A release's source, and its real workers as forked ranks."""
    pytest(session, release, "tests/integration/workers", "-m", "not slow")


@nox.session(tags=["ranks"])
@releases(NEWEST[::-1])  # the other lane builds verl's environment meanwhile
def main_workers(session, release):
    """`workers`, on the newest releases."""
    pytest(session, release, "tests/integration/workers", "-m", "not slow")


@nox.session(tags=["ranks"])
def legacy_workers(session):
    """The patched functions against the release's source, and its workers trained stock and patched."""
    pytest(
        session,
        LEGACY,
        "tests/integration/workers/test_sites.py",
        "tests/integration/workers/test_training.py",
        "-m",
        "not slow",
    )


@nox.session(tags=["rest"])
@releases(NEWEST)
def job(session, release):
    """Whole jobs under Ray, rehearsed stock and patched."""
    pytest(session, release, "tests/e2e/jobs", "-m", "not slow")


@nox.session(tags=["rest"])
@releases([f"{NEWEST[1]}+vllm", f"{NEWEST[0]}+sglang"])
def real_engine(session, release):
    """One whole job on each real rollout engine, and drafts on vLLM."""
    pytest(session, release, *ENGINE_TESTS, "-m", "not slow")


@nox.session(tags=["all"])
@releases([*(f"{release}+vllm" for release in NEWEST), f"{NEWEST[0]}+sglang"])
def real_engines(session, release):
    """Whole jobs that generate with real vLLM or SGLang, also from stale weights, and `tune`."""
    pytest(session, release, *ENGINE_TESTS)


@nox.session(tags=["all"])
@releases(environments.RELEASES)
def slow_workers(session, release):
    """Checkpoints, MoE, more layouts, and changed copies of the trainer."""
    pytest(session, release, "tests/integration/workers", "-m", "slow")


@nox.session(tags=["all"])
@releases(WHOLE_JOBS)
def all_jobs(session, release):
    """Whole jobs, stock beside patched, and with faults injected."""
    pytest(session, release, "tests/e2e/jobs")


@nox.session(tags=["all"])
def async_saves(session):
    """SkyRL's asynchronous saves, which need nvidia-resiliency-ext."""
    tests = ("tests/integration/workers/test_checkpoint.py", "tests/e2e/jobs/test_resume.py")
    for file in tests:
        pytest(session, "skyrl-0.5.0+resiliency", file, "-k", "asynchronous")


@nox.session(tags=["all"])
def verl_lora(session):
    """The matrix's cases that need a newer Megatron-Bridge."""
    pytest(session, f"{NEWEST[0]}-bridge-0.6", "tests/e2e/jobs/test_matrix.py", "-k", "lora")


@nox.session(tags=["all"])
def newer_models(session):
    """Whole jobs with images, MTP and router replay, and what goes wrong in them without rlpatch's care."""
    pytest(session, "verl-0.9.0+vision", "tests/e2e/jobs/test_forced_shortcuts.py")


@nox.session(tags=["all"])
def install(session):
    """The demo from a wheel and from a git URL, outside the checkout."""
    pytest(session, NEWEST[0], "tests/e2e/install/test_install.py")


@nox.session(tags=["all", "rest"])
def gpu_bundle(session):
    """`scripts/gpu`, small on the CPU, from its bundle."""
    pytest(session, "skyrl-0.5.0", "tests/e2e/install/test_gpu_bundle.py")  # this environment has Python 3.12


@nox.session(tags=["all"])
@nox.parametrize("name", list(BENCHMARKS), ids=list(BENCHMARKS))
def benchmark(session, name):
    """So that none goes stale."""
    release, *small = BENCHMARKS[name]
    runner = ("-c", WITHOUT_ITS_VERDICT) if small else ()
    python(session, release, *runner, f"benchmarks/{name}.py", *small)


@nox.session(tags=["all"])
def timed(session):
    """Faults planted in real training, which `diagnose` must find by the clock."""
    pytest(session, NEWEST[0], "benchmarks/timed")
