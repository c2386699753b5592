"""A file as one command that can be run: read as `rlpatch check` reads it, with this shell's variables."""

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
NAMES_SOMETHING = re.compile(r"(path|dir|files?|data|name|url)$")


@dataclass
class Command:
    trainer: str
    arguments: list[str]  # Python's
    variables: dict[str, str]
    root: Path  # the folder that it is started in
    left_out: list[str] = field(default_factory=list)


def read_command(file: Path, variables: Mapping[str, str], arguments: Sequence[str]) -> Command:
    checked = check_file(load(file, {**os.environ, **variables}, arguments), {})
    jobs = [verdict.job for verdict in checked.verdicts if verdict.job.launch.trainer in ENTRY_POINTS]
    if not jobs:
        raise RlpatchError("it starts no verl or SkyRL training that could be followed")
    launch = jobs[-1].launch
    exported = {name: str(each.value) for name, each in launch.environment.items() if each.value is not UNKNOWN}
    own = {name: value for name, value in exported.items() if os.environ.get(name) != value}
    command = Command(str(launch.trainer), [], own, Path.cwd(), [f"In the file, {each}." for each in checked.remarks])
    if len(jobs) > 1:
        command.left_out.append(f"The file has {len(jobs)} launches. Only the last, at line {launch.line}, is run.")
    program = _program(launch.program or ("-m", ENTRY_POINTS[command.trainer]), file, command)
    words = launch.arguments if launch.arguments and launch.form is not Form.RESOLVED else _as_overrides(jobs[-1])
    command.arguments = [*program, *_known((_located(word, file, command) for word in words), command)]
    unsure = [key for key, each in launch.settings.items() if each.value is UNKNOWN and not each.text]
    if unsure := [key for key in unsure if not NAMES_SOMETHING.search(key)]:
        command.left_out.append(f"Only running the script would settle {', '.join(unsure)}. Its first path is taken.")
    return command


def _program(program: Sequence[str], file: Path, command: Command) -> list[str]:
    """It is looked for here, then beside the file and above it, and the launch starts where it is found."""
    name = program[-1].rpartition(HOLE)[2].lstrip("/") if HOLE in program[-1] else program[-1]
    is_module = program[0] == "-m"
    path = name.replace(".", "/") if is_module else name
    for folder in (Path.cwd(), *file.resolve().parents) if name.partition(".")[0] != command.trainer else ():
        if any(os.path.isfile(folder / f"{path}{end}") for end in ((".py", "/__main__.py") if is_module else ("",))):
            command.root = folder
            return [*program[:-1], name]
    on_path = (Path(each, path) for each in command.variables.get("PYTHONPATH", "").split(os.pathsep) if each)
    top = name.partition(".")[0]
    if is_module and top and (importlib.util.find_spec(top) or any(each.parent.is_dir() for each in on_path)):
        return list(program)
    stock = ENTRY_POINTS[command.trainer]
    command.left_out.append(f"The entry point {name or 'of the launch'} was not found, so {stock} is run in its place.")
    return ["-m", stock]


def _located(word: str, file: Path, command: Command) -> str:
    """A path under an unknown folder, such as `$(pwd)`, is looked for where a program would be."""
    key, _, value = word.partition("=")
    if NAMES_SOMETHING.search(key) and value.startswith(HOLE) and (tail := value.rpartition(HOLE)[2].lstrip("/")):
        for folder in (Path.cwd(), *file.resolve().parents[:-1]):
            if os.path.exists(folder / tail):
                command.left_out.append(f"Only running the script would settle {key}. {folder / tail} is taken.")
                return f"{key}={folder / tail}"
    return word


def _known(words: Iterable[str], command: Command) -> Iterator[str]:
    for word in words:
        key, _, value = word.partition("=")
        if NAMES_SOMETHING.search(key) and PLACEHOLDER.fullmatch(value):
            command.left_out.append(f"The argument {word} is a placeholder, which the real launch would stop on.")
            yield f"{key}={UNKNOWN_PART}"
        elif HOLE not in word or (HOLE not in key and NAMES_SOMETHING.search(key)):
            yield word.replace(HOLE, UNKNOWN_PART)
        else:
            what = word.replace(HOLE, "...")
            command.left_out.append(f"The argument {what} is left out: give its variables with --env NAME=VALUE.")


def _as_overrides(job: Job) -> Iterator[str]:
    """For a config file, or the config that a log starts with."""
    is_verl = job.launch.trainer == "verl"
    if is_verl and job.model_engine == "megatron":
        yield "model_engine=megatron" if job.is_release(">=0.9") else "--config-name=ppo_megatron_trainer"
    for key, setting in job.launch.settings.items():
        if setting.value not in (UNKNOWN, job.defaults.get(key, UNKNOWN)) and key != "model_engine":
            yield f"{'++' * is_verl}{key}={_spelled(setting.value)}"


def _spelled(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}: {_spelled(each)}' for key, each in value.items())}}}"
    return json.dumps(value, ensure_ascii=False, default=lambda _: None)
