"""List, show or run the supplied recipes, or prepare their data.

`rlpatch recipe ACTION --help` gives each action's options.
"""

import argparse
import json
import shlex
import sys
from dataclasses import asdict

from rlpatch.core.errors import RlpatchError
from rlpatch.core.messages import tell
from rlpatch.core.paths import user_path
from rlpatch.core.source import find_release
from rlpatch.settings import check_flag
from rlpatch.tools.cli import launch
from rlpatch.tools.recipes import Recipe, all_recipes, data, find_recipe
from rlpatch.trainers import TRAINERS

Parser = argparse.ArgumentParser


def describe(parser: Parser) -> None:
    """Add the action, and the words that follow it, to the parser of `rlpatch recipe`."""
    parser.usage = "\n       ".join(f"{parser.prog} {usage}" for _, usage in ACTIONS.values())
    parser.add_argument("action", help=argparse.SUPPRESS, metavar="|".join(ACTIONS))
    parser.add_argument("words", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS).required = False
    parser.set_defaults(new_parser=type(parser))


def run(arguments: argparse.Namespace) -> int:
    """Carry out the action, and return the exit status."""
    # Each action parses its own words, because subparsers cannot mix options with any number of overrides.
    check_flag(arguments.action, ACTIONS, "action")
    act, usage = ACTIONS[arguments.action]
    prog = f"rlpatch recipe {arguments.action}"
    return act(arguments.new_parser(prog, f"rlpatch recipe {usage}", act.__doc__, allow_abbrev=False), arguments.words)


def _list(parser: Parser, words: list[str]) -> int:
    """List the recipes, with each one's trainer, engines and hardware."""
    parser.add_argument("--json", action="store_true", help="print every field of each recipe's header")
    recipes = all_recipes()
    if parser.parse_args(words).json:
        print(json.dumps([asdict(recipe) for recipe in recipes], indent=2, default=str))
        return 0
    width = max(len(recipe.name) for recipe in recipes)
    print("Start one with `rlpatch recipe run NAME`, or print its script with `rlpatch recipe show NAME`.\n")
    for recipe in recipes:
        print(f"{recipe.name:{width}}  {recipe.summary}")
        print(f"{'':{width}}  Needs {_written_for(recipe)}, {' or '.join(recipe.engines)}, and {recipe.hardware}.")
    return 0


def _show(parser: Parser, words: list[str]) -> int:
    """Print a recipe's launch script, to read or to save and edit."""
    parser.add_argument("name", metavar="NAME")
    sys.stdout.write(find_recipe(parser.parse_args(words).name).file.read_text())
    return 0


def _run(parser: Parser, words: list[str]) -> int:
    """Start a recipe as `rlpatch run` would. Overrides are in the trainer's own syntax, and beat the recipe's."""
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--engine", metavar="vllm|sglang", help="the rollout engine, where there is a choice")
    parser.add_argument("--dry-run", action="store_true", help="print the trainer's command, and start nothing")
    launch.describe_options(parser)
    end = words.index("--") if "--" in words else len(words)
    arguments, overrides = parser.parse_known_args(words[:end])
    for word in overrides:
        if word.startswith("-"):
            check_flag(word.partition("=")[0], parser._option_string_actions, "option (the trainer's own go after --)")
    recipe = find_recipe(arguments.name)
    command = recipe.command([*overrides, *words[end + 1 :]], arguments.engine)
    if arguments.dry_run:
        launch.settings_of(arguments)
        print(shlex.join(command[:3]), *map(shlex.quote, command[3:]), sep=" \\\n  ")
        return 0
    _check_trainer(recipe)
    _check_data(recipe, command)
    return launch.launch(command, arguments)


def _data(parser: Parser, words: list[str]) -> int:
    """Download a data set, and write it as both trainers read it."""
    parser.add_argument("name", metavar="|".join(data.DATA_SETS))
    parser.add_argument("--to", metavar="D", help="default: ~/data/rlpatch/NAME, where recipes look")
    parser.add_argument("--from", metavar="D", dest="copy", help="a copy of its Hugging Face repository")
    arguments = parser.parse_args(words)
    check_flag(arguments.name, data.DATA_SETS, "data set")
    folder = data.default_folder(arguments.name) if arguments.to is None else user_path(arguments.to)
    for line in data.prepare(arguments.name, folder, None if arguments.copy is None else user_path(arguments.copy)):
        print(line)
    return 0


def _written_for(recipe: Recipe) -> str:
    return f"{recipe.trainer} {' or '.join(recipe.releases)}"


def _check_trainer(recipe: Recipe) -> None:
    """Raise if the recipe's trainer is not installed, and warn if it is another release."""
    release = find_release(next(trainer for trainer in TRAINERS if trainer.distribution == recipe.trainer))
    if release is None:
        raise RlpatchError(f"{recipe.name} needs {_written_for(recipe)}, which is not installed in {sys.executable}")
    if release.version is None or release.version.base_version not in recipe.releases:
        tell(f"warning: {recipe.name} was written for {_written_for(recipe)}, and this is {release}")


def _check_data(recipe: Recipe, command: list[str]) -> None:
    """Warn of missing data files. It is no error, since the node that reads them may not be this one."""
    in_force = dict(word.lstrip("+").partition("=")[::2] for word in command).values()
    for file in data.files_in(data.default_folder(recipe.data.split()[-1])):
        if not file.exists() and any(str(file) in value for value in in_force):
            tell(f"warning: {file} is missing. To write it: {recipe.data}")


ACTIONS = {
    "list": (_list, "list [--json]"),
    "show": (_show, "show NAME"),
    "run": (_run, "run NAME [--engine E] [--dry-run] [options of `rlpatch run`] [--] [OVERRIDE...]"),
    "data": (_data, "data gsm8k|dapo-math [--to D] [--from D]"),
}
