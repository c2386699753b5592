"""The supplied recipes: launch scripts that run by themselves, with a header that says what each is for."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlpatch.settings import check_flag
from rlpatch.trainers.verl.job import ROLLOUT

FOLDER = Path(__file__).parent
_FIELD = re.compile(r"^# (\w+): +(.*(?:\n#  +.*)*)", re.MULTILINE)
# A function of that name comes before the builtin, so the script's last line prints its words and starts nothing.
_PRINT_COMMAND = r'exec() { printf "%s\0" "$@"; }; source "$0"'


@dataclass(frozen=True)
class Recipe:
    """A supplied launch script, with the fields of its header."""

    name: str
    file: Path
    summary: str
    trainer: str
    releases: tuple[str, ...]
    engines: tuple[str, ...]  # the default comes first
    hardware: str
    layout: str
    memory: str
    data: str  # the command that prepares it
    verified: str

    def settings(self) -> list[str]:
        """Return the script's overrides, as the trainer receives them."""
        return self.command()[3:]

    def command(self, overrides: Sequence[str] = (), engine: str | None = None) -> list[str]:
        """Return the script's launch command on this Python, with `overrides` last, where they win in both trainers."""
        printed = subprocess.run(
            ["bash", "-c", _PRINT_COMMAND, self.file],
            env={"HOME": os.path.expanduser("~"), "PATH": os.pathsep.join((*os.get_exec_path(), os.defpath))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
        )
        _, *words = os.fsdecode(printed.stdout).split("\0")[:-1]
        if engine is not None and engine != self.engines[0]:
            check_flag(engine, self.engines, f"engine for {self.name}:")
            words.append(f"{ROLLOUT}.name={engine}")  # only verl has a choice
        return [sys.executable, *words, *overrides]


def all_recipes() -> list[Recipe]:
    """Return the supplied recipes, sorted by name."""
    return [_read(file) for file in sorted(FOLDER.glob("*.sh"), key=lambda file: file.stem)]


def find_recipe(name: str) -> Recipe:
    """Return the recipe of this name, or raise an error that suggests the nearest one."""
    by_name = {recipe.name: recipe for recipe in all_recipes()}
    check_flag(name, by_name, "recipe")
    return by_name[name]


def _read(file: Path) -> Recipe:
    header = file.read_text().partition("\nset ")[0]
    fields = {name.lower(): re.sub(r"\n# +", " ", text) for name, text in _FIELD.findall(header)}
    trainer, _, releases = fields.pop("trainer").partition(" ")
    return Recipe(
        name=file.stem,
        file=file,
        summary=header.splitlines()[1].removeprefix("# "),
        trainer=trainer,
        releases=tuple(releases.split(", ")),
        engines=tuple(fields.pop("engines").split(", ")),
        **fields,
    )
