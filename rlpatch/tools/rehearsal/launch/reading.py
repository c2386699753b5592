"""Turn a launch file into one Python command. It is read as `rlpatch check` reads it, with this shell's variables."""

import importlib.util
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlpatch.config.launch import HOLE, UNKNOWN, Form
from rlpatch.core.errors import RlpatchError
from rlpatch.job import Job
from rlpatch.tools.check.files import check_file
from rlpatch.tools.check.readers.source import load

ENTRY_POINTS = {"verl": "verl.trainer.main_ppo", "skyrl": "skyrl.train.entrypoints.main_base"}
UNKNOWN_PART = "unknown"
PLACEHOLDER = re.compile(r"<[\w -]+>")
PATH_OR_NAME_KEY = re.compile(r"(path|dir|files?|data|name|url)$")


@dataclass
class Command:
    """A launch's Python command, with the parts of the file that it does not reproduce in `left_out`."""

    trainer: str
    arguments: list[str]  # Python's
    variables: dict[str, str]
    root: Path  # the folder that it is started in
    left_out: list[str] = field(default_factory=list)


def read_command(file: Path, variables: Mapping[str, str], arguments: Sequence[str]) -> Command:
    """Return the file's last verl or SkyRL launch, given the script's variables and arguments."""
    checked = check_file(load(file, {**os.environ, **variables}, arguments), {})
    jobs = [verdict.job for verdict in checked.verdicts if verdict.job.launch.trainer in ENTRY_POINTS]
    if not jobs:
        raise RlpatchError("it starts no verl or SkyRL training that could be followed")
    launch = jobs[-1].launch
    exported = {
        name: str(setting.value) for name, setting in launch.environment.items() if setting.value is not UNKNOWN
    }
    changed = {name: value for name, value in exported.items() if os.environ.get(name) != value}
    remarks = [f"In the file, {remark}." for remark in checked.remarks]
    command = Command(str(launch.trainer), [], changed, Path.cwd(), remarks)
    if len(jobs) > 1:
        command.left_out.append(f"The file has {len(jobs)} launches. Only the last, at line {launch.line}, is run.")
    program = _program(launch.program or ("-m", ENTRY_POINTS[command.trainer]), file, command)
    words = launch.arguments if launch.arguments and launch.form is not Form.RESOLVED else _as_overrides(jobs[-1])
    command.arguments = [
        *program,
        *_runnable_arguments((_with_path_resolved(word, file, command) for word in words), command),
    ]
    unsure = [key for key, setting in launch.settings.items() if setting.value is UNKNOWN and not setting.text]
    if unsure := [key for key in unsure if not PATH_OR_NAME_KEY.search(key)]:
        command.left_out.append(f"Only running the script would settle {', '.join(unsure)}. Its first path is taken.")
    return command


def _program(program: Sequence[str], file: Path, command: Command) -> list[str]:
    """Return Python's arguments for the entry point, or for the trainer's own if that cannot be found.

    It is looked for in the working folder, then beside the file and above it. `command.root` becomes that folder.
    """
    name = program[-1].rpartition(HOLE)[2].lstrip("/") if HOLE in program[-1] else program[-1]
    is_module = program[0] == "-m"
    path = name.replace(".", "/") if is_module else name
    for folder in (Path.cwd(), *file.resolve().parents) if name.partition(".")[0] != command.trainer else ():
        if any(os.path.isfile(folder / f"{path}{end}") for end in ((".py", "/__main__.py") if is_module else ("",))):
            command.root = folder
            return [*program[:-1], name]
    on_path = (Path(entry, path) for entry in command.variables.get("PYTHONPATH", "").split(os.pathsep) if entry)
    top = name.partition(".")[0]
    if is_module and top and (importlib.util.find_spec(top) or any(entry.parent.is_dir() for entry in on_path)):
        return list(program)
    stock = ENTRY_POINTS[command.trainer]
    command.left_out.append(f"The entry point {name or 'of the launch'} was not found, so {stock} is run in its place.")
    return ["-m", stock]


def _with_path_resolved(word: str, file: Path, command: Command) -> str:
    """Return the argument with a path under an unknown folder, such as `$(pwd)`, replaced by one that exists."""
    key, _, value = word.partition("=")
    if PATH_OR_NAME_KEY.search(key) and value.startswith(HOLE) and (tail := value.rpartition(HOLE)[2].lstrip("/")):
        for folder in (Path.cwd(), *file.resolve().parents[:-1]):
            if os.path.exists(folder / tail):
                command.left_out.append(f"Only running the script would settle {key}. {folder / tail} is taken.")
                return f"{key}={folder / tail}"
    return word


def _runnable_arguments(words: Iterable[str], command: Command) -> Iterator[str]:
    """Yield the arguments that can be run. An unknown path or name gets a dummy value. Other unknowns are dropped."""
    for word in words:
        key, _, value = word.partition("=")
        if PATH_OR_NAME_KEY.search(key) and PLACEHOLDER.fullmatch(value):
            command.left_out.append(f"The argument {word} is a placeholder, which the real launch would stop on.")
            yield f"{key}={UNKNOWN_PART}"
        elif HOLE not in word or (HOLE not in key and PATH_OR_NAME_KEY.search(key)):
            yield word.replace(HOLE, UNKNOWN_PART)
        else:
            what = word.replace(HOLE, "...")
            command.left_out.append(f"The argument {what} is left out: give its variables with --env NAME=VALUE.")


def _as_overrides(job: Job) -> Iterator[str]:
    """Yield command-line overrides that reproduce a config file, or the config that a log starts with."""
    is_verl = job.launch.trainer == "verl"
    prefix = "++" if is_verl else ""
    if is_verl and job.model_engine == "megatron":
        yield "model_engine=megatron" if job.is_release(">=0.9") else "--config-name=ppo_megatron_trainer"
    for key, setting in job.launch.settings.items():
        if setting.value not in (UNKNOWN, job.defaults.get(key, UNKNOWN)) and key != "model_engine":
            yield f"{prefix}{key}={_override_text(setting.value)}"


def _override_text(value: object) -> str:
    """Return a value in the syntax of a Hydra override."""
    if isinstance(value, list):
        return f"[{','.join(map(_override_text, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}: {_override_text(item)}' for key, item in value.items())}}}"
    return json.dumps(value, ensure_ascii=False, default=lambda _: None)
