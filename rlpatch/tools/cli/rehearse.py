"""Train a launch on this machine's CPU, shrunk, stock and then patched, and compare the gradients and the metrics.

The file is read as `check` reads it, and the script is not run. The entry point and the reward that it names are.
Exits with 0 if they are equal, with 1 on a fault of rlpatch's, and otherwise with 2.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from rlpatch.core.errors import RlpatchError
from rlpatch.core.paths import user_path
from rlpatch.core.source import find_release
from rlpatch.telemetry.rows import new_run_name
from rlpatch.tools.cli import check
from rlpatch.tools.cli.diagnose import count
from rlpatch.trainers import TRAINERS

STATUS = {"equal": 0, "differs": 1, "patched_fails": 1, "stock_fails": 2}


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a script, config or log; - for standard input")
    parser.add_argument("--model", metavar="DIR", help="a folder with the model's config.json; weights are optional")
    parser.add_argument("--steps", type=count, default=2, metavar="N", help="training steps in each run (default: 2)")
    parser.add_argument("--bf16", action="store_true", help="train in bf16, where only large differences show")
    parser.add_argument("--dir", default="rlpatch-runs", metavar="D", help="where to make the rehearsal's folder")
    check.describe_script(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    from rlpatch.tools.rehearsal.launch.reading import read_command

    model = arguments.model and str(user_path(arguments.model).absolute())
    if model and not os.path.isfile(os.path.join(model, "config.json")):
        raise RlpatchError(f"--model takes a folder with a config.json, and {model} has none")
    variables, given = check.script_inputs(arguments)
    try:
        command = read_command(Path(arguments.file), variables, given or [])
    except RlpatchError as error:
        raise RlpatchError(f"{arguments.file}: {error}") from None
    release = find_release(next(each for each in TRAINERS if each.distribution == command.trainer))
    if release is None and not (command.root / command.trainer).is_dir():
        raise RlpatchError(f"this launch needs {command.trainer}, which is not installed: run rehearse where it is")
    folder = user_path(arguments.dir).resolve() / new_run_name().replace("run", "rehearsal", 1)
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise RlpatchError(f"cannot make {folder}: {error.strerror}") from None
    result = _rehearse(command, folder, arguments, model)
    (folder / "result.json").write_text(json.dumps(result, indent=2))
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        from rlpatch.tools.report.rehearsal import show_rehearsal

        show_rehearsal(result)
    is_faulty = any(each["state"] == "failed" for each in result["patches"].values())
    return 2 if result["corrects"] and not is_faulty else STATUS[result["verdict"]] or int(is_faulty)


def _rehearse(command: Any, folder: Path, arguments: argparse.Namespace, model: str | None) -> dict[str, Any]:
    from rlpatch.tools.rehearsal.launch import host, plan, result, runs
    from rlpatch.tools.report.rehearsal import progress

    options = {"steps": arguments.steps, "bf16": arguments.bf16, "model": model, "hub_cache": plan.hub_cache()}
    planned = plan.Plan(command.trainer, command.arguments, str(folder), **options)
    path = os.pathsep.join(filter(None, (str(command.root), command.variables.get("PYTHONPATH"))))
    with progress() as say:

        def advance(run: runs.Attempt) -> None:
            steps = {entry["step"].partition("-")[2] for entry in run.reported("gradients")}
            say(f"{run.plan.own.name}: {f'optimizer step {len(steps)}' if steps else 'starting the job'}")

        say(f"importing {command.trainer}")
        with host.start(command.trainer, folder / "server", command.variables | {"PYTHONPATH": path}) as server:
            return result.result_of(command, runs.run_both(server, command, planned, advance))
