"""Train a shrunk copy of a launch on this machine's CPU, stock and patched, and compare the gradients and metrics.

The script is only read, as `check` reads it. The Python entry point and the reward function that it names are run.
If the launch saves, the patched job is also restarted from its checkpoint, and compared with the unbroken run.
Exits with 0 if the two runs are equal, with 1 if rlpatch is at fault, and otherwise with 2.
"""

import argparse
import importlib.util
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlpatch.core.errors import RlpatchError
from rlpatch.core.paths import user_path
from rlpatch.core.source import find_release
from rlpatch.telemetry.rows import new_run_name
from rlpatch.tools.cli import check
from rlpatch.tools.cli.diagnose import count
from rlpatch.trainers import TRAINERS

if TYPE_CHECKING:
    from rlpatch.tools.rehearsal.launch.plan import Plan
    from rlpatch.tools.rehearsal.launch.reading import Command

STATUS = {"equal": 0, "differs": 1, "patched_fails": 1, "stock_fails": 2}
MOST_HEADROOM = 1000
# Each real rollout engine, and the environments of a clone that have it.
ENGINES = {"vllm": {"verl": "verl-0.9.1+vllm", "skyrl": "skyrl-0.5.0+vllm"}, "sglang": {"verl": "verl-0.9.1+sglang"}}


def headroom(text: str) -> float:
    """Return the value of `--headroom`, or raise the error that argparse shows."""
    if not 1 <= (times := float(text)) <= MOST_HEADROOM:
        raise argparse.ArgumentTypeError(f"{text} is not from 1, at which stock just fits, to {MOST_HEADROOM}")
    return times


def describe(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to its parser."""
    parser.add_argument("file", metavar="FILE", help="a script, config or log; - for standard input")
    parser.add_argument("--model", metavar="DIR", help="a folder with the model's config.json; weights are optional")
    parser.add_argument("--steps", type=count, default=2, metavar="N", help="training steps in each run (default: 2)")
    parser.add_argument("--bf16", action="store_true", help="train in bf16, where only large differences show")
    parser.add_argument(
        "--engine",
        choices=("transformers", *ENGINES),
        default="transformers",
        help="generate with a quick substitute (the default), or with the installed vLLM or SGLang",
    )
    parser.add_argument(
        "--headroom", type=headroom, metavar="X", help="give the patched run a device that holds X times stock's peak"
    )
    parser.add_argument("--dir", default="rlpatch-runs", metavar="D", help="where to make the rehearsal's folder")
    check.describe_script(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    """Rehearse the launch, print the result, and return the exit status."""
    from rlpatch.tools.rehearsal.launch import plan, reading

    model = arguments.model and str(user_path(arguments.model).absolute())
    if model and not os.path.isfile(os.path.join(model, "config.json")):
        raise RlpatchError(f"--model takes a folder with a config.json, and {model} has none")
    variables, script_arguments = check.script_inputs(arguments)
    try:
        command = reading.read_command(Path(arguments.file), variables, script_arguments or [])
    except RlpatchError as error:
        raise RlpatchError(f"{arguments.file}: {error}") from None
    release = find_release(next(upstream for upstream in TRAINERS if upstream.distribution == command.trainer))
    if release is None and not (command.root / command.trainer).is_dir():
        raise RlpatchError(f"this launch needs {command.trainer}, which is not installed: run rehearse where it is")
    _require_engine(command.trainer, arguments.engine)
    folder = make_folder(arguments.dir, "rehearsal")
    options = {"steps": arguments.steps, "bf16": arguments.bf16, "model": model, "hub_cache": plan.hub_cache()}
    options |= {"engine": arguments.engine, "headroom": arguments.headroom}
    result = rehearse(command, plan.Plan(command.trainer, command.arguments, str(folder), tries_resume=True, **options))
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        from rlpatch.tools.report.rehearsal import show_rehearsal

        show_rehearsal(result)
    return exit_status(result)


def _require_engine(trainer: str, engine: str) -> None:
    if engine in ENGINES and trainer not in ENGINES[engine]:
        raise RlpatchError(f"{trainer} does not generate with {engine}")
    if engine in ENGINES and not importlib.util.find_spec(engine):
        raise RlpatchError(
            f"--engine {engine} needs {engine}, which is not installed. Run it where your jobs run, or in a clone of "
            f"rlpatch as `scripts/environments.py {ENGINES[engine][trainer]} rlpatch rehearse ...`"
        )


def make_folder(parent: str, kind: str) -> Path:
    """Create and return a folder such as `PARENT/rehearsal-DATE-TIME-ID`."""
    folder = user_path(parent).resolve() / new_run_name().replace("run", kind, 1)
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise RlpatchError(f"cannot make {folder}: {error.strerror}") from None
    return folder


def rehearse(command: "Command", plan: "Plan") -> dict[str, Any]:
    """Train the command stock and patched, showing progress. Return the result, and save it as `result.json`."""
    from rlpatch.tools.rehearsal.launch import engine, host, resume, runs
    from rlpatch.tools.rehearsal.launch.result import result_of
    from rlpatch.tools.report.rehearsal import progress

    path = os.pathsep.join(filter(None, (str(command.root), command.variables.get("PYTHONPATH"))))
    with progress() as show:

        def show_step(run: runs.Attempt) -> None:
            steps = {entry["step"].partition("-")[2] for entry in run.reported("gradients")}
            show(f"{run.plan.own.name}: {f'optimizer step {len(steps)}' if steps else 'starting the job'}")

        show(f"importing {command.trainer}")
        variables = command.variables | {"PYTHONPATH": path}
        with (
            host.start(command.trainer, Path(plan.folder, "server"), variables, plan.engine) as server,
            runs.both_runs(server, command, plan, show_step) as attempts,
        ):
            result = result_of(command, attempts)
            if result["verdict"] == "equal":
                result["resume"] = resume.try_resume(server, command, attempts[-1], show_step)
            if plan.has_real_engine and not attempts[-1].error:
                result["engine"] = engine.check_engine(server, command, attempts[0], show_step)
    Path(plan.folder, "result.json").write_text(json.dumps(result, indent=2))
    return result


def exit_status(result: dict[str, Any]) -> int:
    """Return 0 if the runs were equal, 1 if rlpatch was at fault, and 2 if the stock trainer or a resume was."""
    from rlpatch.tools.report.rehearsal import engine_differs, engine_has_failed, failed_patches, resume_has_failed

    if failed_patches(result):
        return STATUS[result["verdict"]] or 1
    if engine_has_failed(result):
        return 2 if engine_differs(result, "stock") else 1
    return 2 if result["corrects"] or resume_has_failed(result) else STATUS[result["verdict"]]
