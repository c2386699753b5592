"""Find faults in a launch script or config, before it is queued, and say which patches will act.

Reads shell scripts, YAML, bare overrides and the config at the top of a log, and runs nothing in them.
With --log, it forecasts how much faster the passes and the whole step will be.
Exits with 1 if there is an error, and with 2 if a file cannot be used, or has no launch that can be followed.
"""

import argparse
import json
import shlex
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from rlpatch.config.model import read_model
from rlpatch.core.errors import RlpatchError
from rlpatch.core.messages import tell
from rlpatch.job import Job
from rlpatch.patches import PATCHES
from rlpatch.settings import check_flag, rule_names
from rlpatch.telemetry.rows import printable
from rlpatch.tools.cli.diagnose import amount

_PINNED = ("verl", "skyrl", "megatron-core", "megatron-bridge", "vllm")
NOT_FOLLOWED = "no verl, SkyRL or Megatron-LM launch in it could be followed, so no setting was checked"
_OTHER_NAMES = {"megatron": "megatron-core", "megatron-lm": "megatron-core"}


def describe(parser: argparse.ArgumentParser) -> None:
    """Add the options of `rlpatch check` to its parser."""

    def repeated(flag: str, metavar: str, text: str) -> None:
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{text}; may be repeated")

    parser.add_argument("files", nargs="+", metavar="FILE", help="a script, config or log; - for standard input")
    repeated("--trainer", "NAME==VERSION", f"the release that the job will run on, for {', '.join(_PINNED)}")
    repeated("--ignore", "RULE", "leave a rule out")
    describe_script(parser)
    parser.add_argument("--model", metavar="DIR", help="a folder with the model's config.json")
    parser.add_argument(
        "--gpu-memory", type=amount, metavar="GB", help="each GPU's memory, to tell whether the job fits"
    )
    parser.add_argument("--log", metavar="LOG", help="a log of this launch, from which to forecast the speed-up")
    parser.add_argument("--patched", action="store_true", help="the job will run with rlpatch applied")
    parser.add_argument("--json", action="store_true", help="print JSON")


def describe_script(parser: argparse.ArgumentParser) -> None:
    """Add `--env` and `--args`, which `rlpatch rehearse` has too."""
    text = "a variable that the script will be started with; may be repeated"
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help=text)
    parser.add_argument("--args", metavar="TEXT", help="the arguments that the script will be started with")


def script_inputs(arguments: argparse.Namespace) -> tuple[dict[str, str], list[str] | None]:
    """Return the script's variables from `--env`, and its arguments from `--args`, or None if it is not given."""
    return dict(map(_variable, arguments.env)), _split(arguments.args)


def run(arguments: argparse.Namespace) -> int:
    """Check each file, print the report, and return the exit status."""
    from rlpatch.tools.check import files, output
    from rlpatch.tools.check.readers.source import load

    pins, ignore = _pins(arguments.trainer), rule_names(",".join(arguments.ignore))
    variables, script_arguments = script_inputs(arguments)
    patches = frozenset(patch.name for patch in PATCHES if arguments.patched)
    model = None if arguments.model is None else read_model(arguments.model)
    if model and not model.config:
        raise RlpatchError(printable(f"--model takes a folder with a config.json, and {model.name} has no usable one"))
    if arguments.log is not None and len(arguments.files) > 1:
        raise RlpatchError("--log is the log of one launch, so give one FILE with it")
    if arguments.log == "-" == arguments.files[0]:
        raise RlpatchError("standard input can be read only once: give FILE or --log as a file")
    results, unusable, forecast = {}, False, None
    for name in arguments.files:
        try:
            source = load(Path(name), variables, script_arguments)
            results[name] = files.check_file(source, pins, ignore, patches, model, arguments.gpu_memory)
            if not results[name].verdicts:
                raise RlpatchError(NOT_FOLLOWED)
            if arguments.log is not None:
                forecast = _forecast([verdict.job for verdict in results[name].verdicts], arguments.log)
        except RlpatchError as error:
            tell(printable(f"error: {name}: {error}"))
            unusable = True
    if results and arguments.json:
        print(json.dumps(output.as_json(results) | {"forecast": forecast}, indent=2))
    elif text := "\n".join(map(printable, output.as_text(results, forecast))).rstrip():
        print(text)
    errors = any(finding.severity == "error" for checked in results.values() for finding in checked.findings)
    return 2 if unusable else int(errors)


def _forecast(jobs: list[Job], log: str) -> dict[str, Any]:
    """Return the forecast for the last of a file's verl or SkyRL launches."""
    from rlpatch.tools.check.speedup import forecast_speedup
    from rlpatch.tools.diagnose.readers.any_file import read_steps
    from rlpatch.tools.diagnose.usual_step import usual_step
    from rlpatch.tools.forecast.inputs import Logged

    def logged(samples_per_prompt: int, has_reference: bool) -> Logged:
        steps = read_steps(log, None)
        if (step := usual_step(steps, samples_per_prompt, has_reference=has_reference)) is None:
            raise RlpatchError(f"{steps.source} has no step in which verl or SkyRL timed its update, so no forecast")
        return step

    if not (launches := [job for job in jobs if job.entry_point]):
        raise RlpatchError("a forecast needs a launch of verl or SkyRL")
    return forecast_speedup(launches[-1], logged)


def _pins(texts: list[str]) -> dict[str, Version]:
    """Parse the values of `--trainer` into versions by package. A name without a version pins nothing."""
    pins: dict[str, Version] = {}
    for text in texts:
        name, equals, version = text.lower().partition("=")
        name = _OTHER_NAMES.get(name.strip(), name.strip())
        check_flag(name, _PINNED, "trainer")
        try:
            if equals:
                pins[name] = Version(version.lstrip("="))
        except InvalidVersion:
            raise RlpatchError(f"--trainer takes a name and a version, such as verl==0.9.1, not {text!r}") from None
    return pins


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise RlpatchError(f"--env takes NAME=VALUE, not {text!r}")
    return name, value


def _split(text: str | None) -> list[str] | None:
    try:
        return None if text is None else shlex.split(text)
    except ValueError as error:
        raise RlpatchError(f"--args cannot be split into words: {error}") from None
